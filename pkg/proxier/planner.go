package proxier

import (
	"net/netip"
	"reflect"
	"time"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// planner turns the tracker's changes into plans. It does no I/O.
type planner struct {
	*ruleset.State
	facts     Facts
	hears     [ruleset.Signs]bool
	outages   *model.Outages
	storedIDs ruleset.StoredIDs // until the first plans are made
	ramps     plan.Ramps
}

func newPlanner() *planner { return &planner{State: ruleset.NewState()} }

// absorb takes the changed Services from the tracker, and plans them. It reports false, and plans nothing, while the
// tracker awaits a first list or is in the middle of a batch.
func (p *planner) absorb(t *Tracker, o options.Proxy, host HostFeatures, now time.Time) ([]trigger, bool) {
	triggers, ok := p.planChanges(t, now, func(node *model.Node, serviceCIDRs []netip.Prefix) bool {
		return p.learn(GatherFacts(o, host, node, serviceCIDRs))
	})
	if ok && p.storedIDs != nil {
		p.AdoptIDs(p.storedIDs)
		p.storedIDs = nil
	}
	return triggers, ok
}

// absorbServices is like absorb, but leaves news of the Node and the ServiceCIDRs to the next sync. The settings so
// stay as they are, which a step that is half written relies on.
func (p *planner) absorbServices(t *Tracker, now time.Time) []trigger {
	triggers, _ := p.planChanges(t, now, func(*model.Node, []netip.Prefix) bool { return false })
	return triggers
}

// planChanges plans the Services that the tracker has as changed. The tracker first shows the Node and the
// ServiceCIDRs to replanAll, which may take new settings from them, and reports whether all Services are affected.
func (p *planner) planChanges(t *Tracker, now time.Time, replanAll func(*model.Node, []netip.Prefix) bool) ([]trigger, bool) {
	t.replan(p.ramps.Due(now))
	changed, triggers, ok := t.take(replanAll)
	for _, c := range changed {
		observed := plan.Observed{Outages: p.outages, Warming: p.ramps.Observe(c.name, c.Service, c.Slices, now)}
		if c.Service == nil {
			p.Put(c.name, nil)
		} else {
			p.Put(c.name, plan.Build(plan.Input{Service: c.Service, Slices: c.Slices, Node: p.facts.Node, Observed: observed}))
		}
	}
	return triggers, ok
}

// learn takes new facts, and reports whether every Service must be planned again.
func (p *planner) learn(facts Facts) bool {
	// Keep the old pointer for equal settings, so that a change can be detected by comparing pointers.
	if reflect.DeepEqual(facts.Settings, p.facts.Settings) {
		facts.Settings = p.facts.Settings
	}
	// Hears is set only in the rules' copy of the settings. It changes each time that a worker starts or stops
	// checking a node or a pod. If the workers saw that as new settings, each would check all of its state again.
	if facts.Settings != p.facts.Settings || p.hears != p.Settings().Hears {
		forRules := *facts.Settings
		forRules.Hears = p.hears
		p.Configure(&forRules)
	}
	replan := facts.Node != p.facts.Node
	p.facts = facts
	return replan
}
