package proxier

import (
	"fmt"
	"slices"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
)

// publish tells the view, the workers and the metrics of changes that are in the kernel.
func (p *Proxier) publish(changes []ruleset.Change, full bool) {
	l := &p.loop
	before := p.View.Host().Settings
	problems := p.View.publish(changes, l.planner, l.in.addresses, p.kernel.Generation())
	commit := &workers.Commit{
		Changes: changes, Settings: l.planner.facts.Settings, Addresses: l.in.addresses, Generation: p.kernel.Generation(), Full: full,
	}
	for _, w := range p.workers {
		w.Apply(commit)
	}

	for _, c := range problems {
		p.metrics.ProblemsChanged(c.name, c.before, c.after)
		for _, problem := range c.after {
			if !slices.Contains(c.before, problem) {
				p.Warn(c.name, problem)
			}
		}
	}
	settings, totals := l.planner.Settings(), p.View.Installed().Totals
	p.metrics.Services.Set(float64(totals.Services))
	p.metrics.Endpoints.Set(float64(totals.Endpoints))
	for _, family := range model.FamiliesIn(settings.Families) {
		p.metrics.SetNoLocalEndpoints(family, totals.noLocalInternal[family], totals.noLocalExternal[family])
	}

	if none := settings.WithoutNodePorts(); len(none) > 0 && !slices.Equal(none, before.WithoutNodePorts()) {
		// A Family is a byte, so klog would print the slice as raw bytes.
		klog.InfoS("These IP families have no NodePorts, because nodePortAddresses gives them no address",
			"families", fmt.Sprintf("%v", none))
	}
	if log := klog.V(2); log.Enabled() {
		for _, c := range changes {
			if c.New != nil && hasEndpoints(c.Old) && !hasEndpoints(c.New) {
				log.InfoS("Service has lost its last endpoint", "service", c.Name)
			}
		}
	}
}

func hasEndpoints(p *ruleset.ServiceRules) bool {
	return p != nil && slices.ContainsFunc(p.Plan.Ports, func(port plan.Port) bool { return port.HasEndpoints })
}
