package conntrack

import (
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
)

// Apply implements [workers.Worker]. It asks for the scans that a commit calls for.
func (w *Worker) Apply(c *workers.Commit) {
	for _, change := range c.Changes {
		change.Routes(w.routeChanged)
	}
	w.Retire(c.Replaced...)
	if c.Full || c.Settings != w.last.Settings || !slices.Equal(c.Addresses, w.last.Addresses) {
		w.retireNodePortAddresses(c)
		for _, family := range model.FamiliesIn(c.Settings.Families) {
			for _, protocol := range model.Protocols {
				w.Scan(family, protocol)
			}
		}
	}
	w.last = workers.Commit{Settings: c.Settings, Addresses: c.Addresses}
}

func (w *Worker) routeChanged(f model.Frontend, before, after *ruleset.Route) {
	if f.IsNodePort() {
		ruleset.UpdateRoutes(w.nodePorts, f, before, after)
	}
	if after == nil {
		w.Retire(f)
	} else if before == nil || makesStale(before.Port.Serving, after.Port.Serving) {
		w.Scan(f.Family(), f.Protocol)
	}
}

// makesStale reports whether a change of serving endpoints can leave flows with
// the wrong one, or with none.
func makesStale(before, after []netip.AddrPort) bool {
	return len(before) == 0 && len(after) > 0 || slices.ContainsFunc(before, func(target netip.AddrPort) bool {
		_, stays := slices.BinarySearchFunc(after, target, netip.AddrPort.Compare)
		return !stays
	})
}

// retireNodePortAddresses handles the addresses on which NodePorts no longer answer.
func (w *Worker) retireNodePortAddresses(c *workers.Commit) {
	for _, addr := range w.last.Addresses {
		if !w.last.Settings.AnswersNodePorts(addr) || slices.Contains(c.Addresses, addr) && c.Settings.AnswersNodePorts(addr) {
			continue
		}
		for f := range w.nodePorts {
			if f.Family() == model.FamilyOf(addr) {
				w.Retire(model.Frontend{Addr: addr, Port: f.Port, Protocol: f.Protocol})
			}
		}
	}
}
