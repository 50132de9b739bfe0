// Package firewall lets Service traffic through a host firewall in iptables.
package firewall

import (
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/xtables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
)

// Worker implements [workers.Worker].
type Worker struct {
	*xtables.Acceptor
	settings *ruleset.Settings
	checks   map[model.Name]ruleset.HealthCheck
}

// New returns a worker that writes nothing before the first commit.
func New() *Worker {
	return &Worker{Acceptor: xtables.NewAcceptor(), checks: map[model.Name]ruleset.HealthCheck{}}
}

// Apply implements [workers.Worker].
func (w *Worker) Apply(c *workers.Commit) {
	changed := c.Settings != w.settings
	w.settings = c.Settings
	for _, change := range c.Changes {
		check, old := change.New.HealthCheck(), w.checks[change.Name]
		changed = changed || check.Port != old.Port || check.Families != old.Families
		w.checks[change.Name] = check
		if check.Port == 0 {
			delete(w.checks, change.Name)
		}
	}
	if changed {
		w.Set(w.accept())
	}
	if c.Full {
		w.Recheck() // the monitor is muted during a load
	}
}

func (w *Worker) accept() (a xtables.Accept) {
	if !w.settings.IPTablesChains {
		return a
	}
	a.Families, a.Mark = w.settings.Families, w.settings.Mark()
	for _, check := range w.checks {
		for _, family := range model.FamiliesIn(check.Families) {
			a.HealthPorts[family] = append(a.HealthPorts[family], check.Port)
		}
	}
	return a
}
