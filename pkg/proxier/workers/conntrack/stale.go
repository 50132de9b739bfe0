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
	to := model.FrontendAt(f.Destination, f.Protocol)
	translated := f.Target != f.Destination
	rules := services.Match(to)
	if rules == nil {
		frontends := services.Host().Frontends(to)
		return translated && slices.ContainsFunc(frontends[:], retired)
	}
	if i, serving := rules.Port.Serving.Index(f.Target); serving {
		// An association outlasts a short outage, but a busy UDP client would
		// stay with a dead node for good.
		return rules.Port.Serving[i].SetAside && (f.Protocol == model.UDP || f.State == conntrack.Unanswered)
	}
	// An untranslated flow to a NodePort may belong to a socket on the host.
	return translated || !rules.IsNodePort() || len(rules.Port.Serving) > 0
}
