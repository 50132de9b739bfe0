package proxier

import (
	"cmp"
	"fmt"
	"net/netip"
	"reflect"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// Reasons of the problems of a Service that does not get the rules it asks for.
const (
	ReasonRefused   = "KernelRefused"
	ReasonOverLimit = "OverLimit"
	ReasonNoHash    = "SourceHashUnsupported"
)

// planner decides which plan each Service gets: its own or, if that cannot be
// had, the best that can. It does no I/O.
type planner struct {
	state   *ruleset.State
	facts   Facts
	canHash func() bool

	total, capacity size
	setbacks        map[model.Name]*setback
}

// setback is the state of a Service that has a lesser plan than its own.
type setback struct {
	own     *plan.Plan
	problem model.Problem
	// Each way to fall back is tried once.
	closed, reverted bool
}

func newPlanner(canHash func() bool) *planner {
	return &planner{state: ruleset.NewState(), canHash: canHash, capacity: capacity, setbacks: map[model.Name]*setback{}}
}

// absorb plans what has changed. It reports false if the tracker is not ready.
func (p *planner) absorb(t *Tracker, o options.Proxy, host Host) ([]trigger, bool) {
	changed, triggers, ok := t.take(func(node *model.Node, serviceCIDRs []netip.Prefix) bool {
		return p.learn(gatherFacts(o, host, node, serviceCIDRs))
	})
	// Deletions make room, and then the older Services get it.
	slices.SortFunc(changed, func(a, b named) int {
		return cmp.Or(cmp.Compare(created(a.Service), created(b.Service)), a.name.Compare(b.name))
	})
	for _, c := range changed {
		if c.Service == nil {
			delete(p.setbacks, c.name)
			p.put(c.name, nil)
		} else {
			p.propose(plan.Build(c.Service, c.Slices, p.facts.Node))
		}
	}
	return triggers, ok
}

func created(svc *model.Service) int64 {
	if svc == nil {
		return -1 << 63
	}
	return svc.Created
}

// learn takes new facts, and reports whether plans depend on what changed.
func (p *planner) learn(facts Facts) bool {
	if reflect.DeepEqual(facts.Settings, p.facts.Settings) {
		facts.Settings = p.facts.Settings
	}
	replan := facts.Node != p.facts.Node
	p.facts = facts
	p.state.Configure(facts.Settings)
	return replan
}

// propose gives a Service its own plan, if that is within the limits.
func (p *planner) propose(own *plan.Plan) {
	name := own.Service.Name
	delete(p.setbacks, name)
	if own.Hashed && !p.canHash() {
		own = own.Unhashed(model.Problem{Reason: ReasonNoHash, Message: "this kernel lacks nft_hash, so endpoints are chosen at random"})
	}
	if affinityMaps(own) > mostAffinityMaps {
		own = own.Unstuck(model.Problem{Reason: ReasonOverLimit, Message: fmt.Sprintf(
			"its ports would need too many affinity maps, and the limit is %d; it is served without affinity", mostAffinityMaps)})
	}
	limit := p.limit(own)
	if limit == "" {
		p.put(name, own)
		return
	}
	s := &setback{own: own}
	p.setbacks[name] = s
	if closed := own.Closed(); p.limit(closed) == "" {
		// Only the source ranges are too many, so its other addresses stay current.
		p.put(name, s.close(closed, ReasonOverLimit, limit))
	} else {
		p.put(name, p.lastGood(s, ReasonOverLimit, limit))
	}
}

// limit names the limit that a plan is past, or returns "".
func (p *planner) limit(next *plan.Plan) string {
	total := p.total.replace(p.state.Wanted(next.Service.Name), next)
	return cmp.Or(ownLimit(next), total.beyond(p.capacity, "all Services together"))
}

// ownLimit names a limit that a plan is past whatever the other Services do.
func ownLimit(p *plan.Plan) string { return cmp.Or(p.Oversized, sizeOf(p).beyond(share, "it")) }

// close notes that the Service gets the closed plan, and returns it.
func (s *setback) close(closed *plan.Plan, reason, cause string) *plan.Plan {
	s.closed = true
	s.problem = model.Problem{Reason: reason, Message: cause + "; its load balancer addresses admit nobody"}
	return closed
}

// refuse steps down to a lesser plan for the Service that the kernel refused.
// It reports false if there is none left.
func (p *planner) refuse(r *rule.Refusal) bool {
	current := p.state.Wanted(r.Service)
	if current == nil || len(current.Ports) == 0 {
		return false
	}
	s := p.setbacks[r.Service]
	if s == nil {
		s = &setback{own: current}
		p.setbacks[r.Service] = s
	}
	cause := "the kernel refused to " + r.Err.Error()
	switch {
	case r.Set != nil && r.Set.Intervals() && !s.closed:
		p.put(r.Service, s.close(current.Closed(), ReasonRefused, cause))
	case !current.IsPlain():
		s.problem = model.Problem{Reason: ReasonRefused, Message: cause + "; it is served without affinity, source hashing and counters"}
		p.put(r.Service, current.Plain())
	default:
		p.put(r.Service, p.lastGood(s, ReasonRefused, cause))
	}
	return true
}

// lastGood returns the plan that is serving, or failing that one with no rules.
// Old rules never admit a client whom the Service now keeps out, nor hold on to
// an address that it has given up.
func (p *planner) lastGood(s *setback, reason, cause string) *plan.Plan {
	now := s.own.Service
	var kept *plan.Plan
	if installed := p.state.Installed(now.Name); installed != nil && !s.reverted {
		kept = installed.Plan.Within(now)
	}
	if kept == nil || len(kept.Ports) == 0 {
		s.problem = model.Problem{Reason: reason, Message: cause + "; it has no rules"}
		return s.own.Bare()
	}
	s.reverted = true
	s.problem = model.Problem{Reason: reason, Message: cause + "; its last good rules keep serving"}
	if then := kept.Service; now.Restricted && (!then.Restricted || !slices.Equal(then.SourceRanges, now.SourceRanges)) {
		s.problem.Message += ", but its load balancer addresses admit nobody"
		return kept.Closed()
	}
	return kept
}

func (p *planner) put(name model.Name, next *plan.Plan) {
	p.total = p.total.replace(p.state.Wanted(name), next)
	p.state.Put(name, next)
}

// retriable lists the plans that may succeed with no change to their Service.
func (p *planner) retriable() (plans []*plan.Plan) {
	for _, s := range p.setbacks {
		if ownLimit(s.own) == "" {
			plans = append(plans, s.own)
		}
	}
	return plans
}

// problems lists all that is wrong with a Service after a step.
func (p *planner) problems(c ruleset.Change) []model.Problem {
	if s := p.setbacks[c.Name]; s != nil {
		return append(slices.Clip(c.New.Problems()), s.problem)
	}
	return c.New.Problems()
}
