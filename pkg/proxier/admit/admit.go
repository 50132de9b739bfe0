// Package admit decides which plan a Service gets when the kernel will not take
// its own. It does no I/O.
//
// A refused Service steps down one rung at a time, and the others go on:
//
//  1. If its source ranges were refused, its load balancer addresses close.
//  2. It loses affinity, source hashing and counters.
//  3. It keeps the rules that it had.
//  4. It has no rules.
//
// Limits of size are not met here: package plan keeps every plan within them.
package admit

import (
	"maps"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// Reasons of the problems of a Service that does not get the rules it asks for.
const (
	ReasonRefused = "KernelRefused"
	ReasonNoHash  = "SourceHashUnsupported"
)

// Admission puts plans into a [ruleset.State]. It is for one goroutine.
type Admission struct {
	*ruleset.State
	degraded map[model.Name]*degradation
}

// degradation is the state of a Service that has a lesser plan than its own.
type degradation struct {
	own     *plan.Plan
	problem model.Problem
	// Each rung is tried once.
	closed, reverted bool
}

// New returns an admission with no Services.
func New() *Admission {
	return &Admission{State: ruleset.NewState(), degraded: map[model.Name]*degradation{}}
}

// Propose gives a Service its own plan, as far as the kernel has the modules
// for it. A nil plan removes the Service.
func (a *Admission) Propose(name model.Name, own *plan.Plan) {
	delete(a.degraded, name)
	if own != nil && a.Settings().NoHash && (own.Hashed || own.Service.Affinity > 0) {
		own = own.WithoutHashing(model.Problem{
			Reason: ReasonNoHash, Message: "this kernel lacks nft_hash, so each connection's endpoint is chosen at random",
		})
	}
	a.Put(name, own)
}

// Refuse steps down the Service that the kernel refused. It reports false if
// that Service has no rules to give up.
func (a *Admission) Refuse(r *rule.Refusal) bool {
	current := a.Wanted(r.Service)
	if current == nil || len(current.Ports) == 0 {
		return false
	}
	d := a.degraded[r.Service]
	if d == nil {
		d = &degradation{own: current}
		a.degraded[r.Service] = d
	}
	next, consequence := d.stepDown(current, a.Installed(r.Service), r.Set)
	d.problem = model.Problem{Reason: ReasonRefused, Message: "the kernel refused to " + r.Err.Error() + "; " + consequence}
	a.Put(r.Service, next)
	return true
}

func (d *degradation) stepDown(
	current *plan.Plan, installed *ruleset.ServiceRules, refused *rule.Set,
) (next *plan.Plan, consequence string) {
	const closed = "its load balancer addresses admit nobody"
	switch {
	case refused == ruleset.Allowed && !d.closed:
		d.closed = true
		return current.Closed(), closed
	case !current.IsPlain():
		return current.Plain(), "it is served without affinity, source hashing and counters"
	}

	// Old rules never hold on to an address that the Service has given up, nor
	// admit a client whom it now keeps out.
	now := d.own.Service
	if installed != nil && !d.reverted {
		next = installed.Plan.Within(now)
	}
	if next == nil || len(next.Ports) == 0 {
		return d.own.WithoutRules(), "it has no rules"
	}
	d.reverted = true
	const kept = "its last good rules keep serving"
	if then := next.Service; now.Restricted && (!then.Restricted || !slices.Equal(then.SourceRanges, now.SourceRanges)) {
		return next.Closed(), kept + ", but " + closed
	}
	return next, kept
}

// Degraded lists the Services that have a lesser plan than their own.
func (a *Admission) Degraded() []model.Name {
	return slices.SortedFunc(maps.Keys(a.degraded), model.Name.Compare)
}

// Retry proposes a Service's own plan again, if it is degraded.
func (a *Admission) Retry(name model.Name) {
	if d := a.degraded[name]; d != nil {
		a.Propose(name, d.own)
	}
}

// Problems lists all that is wrong with a Service after a step.
func (a *Admission) Problems(c ruleset.Change) []model.Problem {
	if d := a.degraded[c.Name]; d != nil {
		return append(slices.Clip(c.New.Problems()), d.problem)
	}
	return c.New.Problems()
}
