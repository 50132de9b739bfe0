package proxier

import (
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// Packets meet new rules a moment before the view shows them. So a worker catches up with the commits that are under
// way before it ends a connection that the view does not account for.

// commit is the writing of one step.
type commit struct {
	// over is closed once the view and the workers have been told of the step, or it has failed.
	over chan struct{}
	// long is closed when the step turns out to be one that others overtake. From then on, upcoming holds the rules
	// that it is writing.
	long     chan struct{}
	upcoming ruleset.RulesByFrontend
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

// commitIsLong tells [View.CatchUpOn] not to wait for the commit that is under way, which has these changes.
func (v *View) commitIsLong(changes []ruleset.Change) {
	c := v.committing.Load()
	if c.upcoming != nil {
		return
	}
	c.upcoming = ruleset.RulesByFrontend{}
	for _, change := range changes {
		change.Frontends(c.upcoming.Update)
	}
	close(c.long)
}

// CatchUp waits until the view shows every commit that has begun. With a huge Service, that can take seconds.
func (v *View) CatchUp() {
	for c := v.committing.Load(); c != nil; c = c.overtakes {
		<-c.over
	}
}

// CatchUpOn is like [View.CatchUp] for one destination, but stops waiting for a commit once that is known to be long.
// If such a commit is writing rules for the destination, it returns those. Packets meet a mix of them and the view's.
func (v *View) CatchUpOn(to model.Frontend) (upcoming *ruleset.FrontendRules) {
	for c := v.committing.Load(); c != nil && upcoming == nil; c = c.overtakes {
		select {
		case <-c.over:
		case <-c.long:
			upcoming = v.Host().Match(c.upcoming, to)
		}
	}
	return upcoming
}
