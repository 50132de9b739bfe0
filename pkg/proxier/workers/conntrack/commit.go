package conntrack

import (
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
)

// Apply implements [workers.Worker]. It asks for the scans that a commit calls for.
func (w *Worker) Apply(c *workers.Commit) {
	for _, change := range c.Changes {
		change.Frontends(w.frontendChanged)
	}
	w.nodePorts.FollowNodePorts(c.Changes)
	if c.Full || c.Settings != w.last.Settings || !slices.Equal(c.Addresses, w.last.Addresses) {
		w.retireNodePortAddresses(c)
		for _, family := range model.FamiliesIn(c.Settings.Families) {
			w.Rescan(family)
		}
	}
	w.last = workers.Commit{Settings: c.Settings, Addresses: c.Addresses}
}

func (w *Worker) frontendChanged(f model.Frontend, before, after *ruleset.FrontendRules) {
	s := w.scanners[scope{f.Family(), f.Protocol}]
	switch {
	case after == nil:
		s.requestFor(departed(before.Port.Serving, nil), f)
	case before == nil || len(before.Port.Serving) == 0 && len(after.Port.Serving) > 0:
		// A client that sent before there was an endpoint has a conntrack entry without DNAT.
		s.request()
	default:
		gone := departed(before.Port.Serving, after.Port.Serving)
		s.requestFor(gone)
		// An endpoint's node has just been found dead, so clients are waiting. Skip the pause between scans, which
		// is long if the table is large.
		if len(gone) > 0 && sumOutages(after.Port.Serving) > sumOutages(before.Port.Serving) {
			s.runner.Hurry()
		}
	}
}

func sumOutages(backends plan.Backends) (stages int) {
	for _, b := range backends {
		stages += int(b.Outage)
	}
	return stages
}

// departed lists the endpoints whose flows a change may make stale: those that have left, and those whose node has
// reached a later stage of an outage.
func departed(before, after plan.Backends) (addrs []netip.Addr) {
	for i, j := range before.Match(after) {
		if j < 0 || after[j].Outage > before[i].Outage {
			addrs = append(addrs, before[i].Addr)
		}
	}
	return addrs
}

// retireNodePortAddresses retires the NodePorts at each address that has stopped serving them, because the host
// has lost the address or nodePortAddresses has changed.
func (w *Worker) retireNodePortAddresses(c *workers.Commit) {
	for _, addr := range w.last.Addresses {
		answered := w.last.Settings.AnswersNodePorts(addr)
		answers := slices.Contains(c.Addresses, addr) && c.Settings.AnswersNodePorts(addr)
		if !answered || answers {
			continue
		}
		for f := range w.nodePorts {
			if f.Family() == model.FamilyOf(addr) {
				w.Retire(model.Frontend{Addr: addr, Port: f.Port, Protocol: f.Protocol})
			}
		}
	}
}
