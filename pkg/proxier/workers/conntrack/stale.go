package conntrack

import (
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// Services describes the rules that are in the kernel now. It is asked about
// each flow, from several goroutines and while the sync loop runs.
type Services interface {
	// Match returns the frontend that a destination is translated by, or nil.
	Match(model.Frontend) *ruleset.FrontendRules
	Host() ruleset.Host
	// CatchUpOn waits until the answers about a destination cover every commit that has begun, except for a huge
	// Service's. If one of those is writing rules for the destination, it returns them.
	CatchUpOn(model.Frontend) (upcoming *ruleset.FrontendRules)
}

// stale reports whether a flow must go, as the package comment defines that. retired reports whether
// a frontend that the rules lack was ours until lately.
func stale(f flow, services Services, retired func(model.Frontend) bool) bool {
	if f.Expiring && f.Timeout <= answerGrace {
		return false // kernelTable.Delete made this entry, to let late DNS answers through
	}
	to := model.FrontendAt(f.Destination, f.Protocol)
	if rules := services.Match(to); rules != nil {
		return staleUnder(rules, f)
	}
	// No Service has this address. Other programs make DNAT entries too, as for hostPorts, and those must stay.
	frontends := services.Host().Frontends(to)
	return f.Target != f.Destination && slices.ContainsFunc(frontends[:], retired)
}

// staleUnder judges a flow by the rules of its frontend.
func staleUnder(rules *ruleset.FrontendRules, f flow) bool {
	if i, serving := rules.Port.Serving.Index(f.Target); serving {
		outage := rules.Port.Serving[i].Outage
		return outage != model.NoOutage && leaves(f, outage, rules.Affinity() > 0)
	}
	// The target is not an endpoint of the Service. One such flow is spared: without DNAT, and to a NodePort that
	// has no endpoints, it may belong to a socket of the host that happens to have that port.
	return f.Target != f.Destination || !rules.IsNodePort() || len(rules.Port.Serving) > 0
}

// leaves reports whether a flow must be moved off an endpoint whose node has stopped answering.
func leaves(f flow, outage model.Outage, sticky bool) bool {
	switch {
	case outage == model.ShortOutage && sticky:
		return false
	case f.Protocol != model.UDP:
		return f.State == conntrack.Unanswered
	}
	// A UDP client that keeps sending would stay with a dead node for good. But it may have a session that only
	// this endpoint knows, so it is moved only once the outage is long. DNS has no sessions, and moves at once.
	return outage == model.LongOutage || f.Destination.Port() == ruleset.DNSPort
}
