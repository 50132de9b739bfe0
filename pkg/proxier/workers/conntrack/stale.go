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
	// CatchUp waits until the answers cover every commit that has begun.
	CatchUp()
}

// stale reports whether the rules would no longer send a flow where it goes.
// retired reports whether a frontend that is unknown now used to be ours.
func stale(f flow, services Services, retired func(model.Frontend) bool) bool {
	if f.Expiring && f.Timeout <= answerGrace {
		return false // kernelTable.Delete made this entry, to let late DNS answers through
	}
	to := model.FrontendAt(f.Destination, f.Protocol)
	translated := f.Target != f.Destination
	rules := services.Match(to)
	if rules == nil {
		frontends := services.Host().Frontends(to)
		return translated && slices.ContainsFunc(frontends[:], retired)
	}
	if i, serving := rules.Port.Serving.Index(f.Target); serving {
		outage := rules.Port.Serving[i].Outage
		return outage != model.NoOutage && leaves(f, outage, rules.Affinity() > 0)
	}
	// An untranslated flow to a NodePort may belong to a socket on the host.
	return translated || !rules.IsNodePort() || len(rules.Port.Serving) > 0
}

// leaves reports whether a flow is to leave an endpoint whose node has an outage.
func leaves(f flow, outage model.Outage, sticky bool) bool {
	switch {
	case outage == model.ShortOutage && sticky:
		return false
	case f.Protocol != model.UDP:
		return f.State == conntrack.Unanswered
	}
	// A busy UDP client would stay with a dead node for good. But it may have a
	// session that only this endpoint knows, unless it is a resolver.
	return outage == model.LongOutage || f.Destination.Port() == ruleset.DNSPort
}
