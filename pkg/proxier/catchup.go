package proxier

import (
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// Packets meet new rules a moment before the view shows them. So a worker catches up with the commits that are under
// way before it ends a connection that the view does not account for.

// commit is the writing of one step.
type commit struct {
	// over is closed once the view and the workers have been told of the step, or it has failed.
	over chan struct{}
	// long is closed when the step turns out to be one that others overtake. From then on, frontends holds those of its
	// Services.
	long      chan struct{}
	frontends sets.Set[model.Frontend]
	// overtakes is the commit that waits for this one, if any.
	overtakes *commit
}

// beginCommit must be called before anything is written.
func (v *View) beginCommit() (end func()) {
	c := &commit{over: make(chan struct{}), long: make(chan struct{}), overtakes: v.committing.Load()}
	v.committing.Store(c)
	return func() {
		v.committing.Store(c.overtakes)
		close(c.over)
	}
}

// commitIsLong tells [View.TryCatchUp] not to wait for the commit that is under way, which has these changes.
func (v *View) commitIsLong(changes []ruleset.Change) {
	c := v.committing.Load()
	if c.frontends != nil {
		return
	}
	c.frontends = sets.New[model.Frontend]()
	for _, change := range changes {
		change.Frontends(func(f model.Frontend, _, _ *ruleset.FrontendRules) { c.frontends.Insert(f) })
	}
	close(c.long)
}

// CatchUp waits until the view shows every commit that has begun. With a huge Service, that can take seconds.
func (v *View) CatchUp() {
	for c := v.committing.Load(); c != nil; c = c.overtakes {
		<-c.over
	}
}

// TryCatchUp is like [View.CatchUp] for the rules of one destination, and never waits for a long commit. It reports
// false if such a commit may be changing those rules.
func (v *View) TryCatchUp(to model.Frontend) bool {
	for c := v.committing.Load(); c != nil; c = c.overtakes {
		select {
		case <-c.over:
		case <-c.long:
			if candidates := v.Host().Frontends(to); c.frontends.HasAny(candidates[:]...) {
				return false
			}
		}
	}
	return true
}
