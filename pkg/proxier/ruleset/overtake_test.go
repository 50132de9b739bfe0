package ruleset

import (
	"net/netip"
	"testing"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// passEvery is how often [race] lets others pass, as the loop does.
const passEvery = 80_000

// race writes steps as the loop does, to no kernel. Its clock is the number of elements written.
type race struct {
	*State
	now int
	// arrive puts the changes that have come meanwhile.
	arrive   func()
	finished map[model.Name]int
}

func newRace() *race {
	return &race{State: newState(), arrive: func() {}, finished: map[model.Name]int{}}
}

func (r *race) put(plans ...*plan.Plan) {
	for _, p := range plans {
		r.Put(p.Service.Name, p)
	}
}

// putAtFirstPass has changes arrive in the middle of a large step.
func (r *race) putAtFirstPass(plans ...*plan.Plan) {
	r.arrive = func() {
		r.put(plans...)
		r.arrive = func() {}
	}
}

func (r *race) run(t *testing.T) {
	for r.Behind() {
		if err := r.commit(r.PrepareTurn()); err != nil {
			t.Fatal(err)
		}
	}
}

func (r *race) commit(step *Step) error {
	sinceLastPass := 0
	for d := range step.Deltas() {
		r.now += d.Elements()
		sinceLastPass += d.Elements()
		if sinceLastPass < passEvery || !step.CanBeOvertaken() {
			continue
		}
		sinceLastPass = 0
		if err := step.LetPass(func() { r.arrive() }, r.commit); err != nil {
			return err
		}
	}
	step.Finish()
	for _, c := range step.Changes {
		r.finished[c.Name] = r.now
	}
	return nil
}

// wantFinished checks that a Service's last change was in the kernel by a time, give or take a few parts.
func (r *race) wantFinished(t *testing.T, n, by int) {
	t.Helper()
	if at, done := r.finished[service(n).Name]; !done || at > by+8*partSize {
		t.Errorf("Service %d was finished after %d elements, want %d at most", n, at, by)
	}
}

// sized returns a plan of about that many thousand elements.
func sized(n, thousands int) *plan.Plan { return wideSticky(n, thousands, span(0, 1000)) }

func TestALargeChangeOvertakesALargerOneAndIsOvertakenItself(t *testing.T) {
	r := newRace()
	r.put(sized(1, 600))
	r.arrive = func() {
		r.put(sized(2, 200))
		r.putAtFirstPass(sized(3, 1))
	}
	r.run(t)
	r.wantFinished(t, 3, 2*passEvery+1000)
	r.wantFinished(t, 2, passEvery+202_000)
}

func TestAChangeThatIsNearlyDoneIsNotOvertakenByALargerRest(t *testing.T) {
	r := newRace()
	r.put(sized(1, 200))
	r.putAtFirstPass(sized(2, 150))
	r.run(t)
	r.wantFinished(t, 1, 200_000)
}

func TestABacklogOfSmallChangesOvertakesAllAtOnce(t *testing.T) {
	r := newRace()
	r.put(sized(1, 600))
	var backlog []*plan.Plan
	for n := 2; n < 202; n++ {
		backlog = append(backlog, planOf(service(n), "n", span(0, 1000)...))
	}
	r.putAtFirstPass(backlog...)
	r.run(t)
	for n := 2; n < 202; n++ {
		r.wantFinished(t, n, passEvery+200_000)
	}
}

func TestAStreamOfOvertakersSharesTheTimeWithAChange(t *testing.T) {
	r := newRace()
	r.put(sized(1, 900))
	next := 2
	r.arrive = func() {
		if next < 50 {
			r.put(sized(next, 50), sized(next+1, 50))
			next += 2
		}
	}
	r.run(t)
	r.wantFinished(t, 1, 2*900_000+maxLead)
	r.wantFinished(t, 10, r.finished[service(1).Name]/2)
}

func TestTheOvertakersOfOvertakersCountTowardsTheirShare(t *testing.T) {
	r := newRace()
	r.put(sized(1, 900))
	next := 2
	r.arrive = func() {
		if _, done := r.finished[service(1).Name]; done {
			return
		}
		if r.open.overtakes == nil {
			r.put(sized(next, 300))
		} else {
			r.put(sized(next, 50), sized(next+1, 50))
		}
		next += 2
	}
	r.run(t)
	r.wantFinished(t, 1, 2*900_000+maxLead)
}

func TestATrickleOfTinyChangesDoesNotKeepAPassGoing(t *testing.T) {
	r := newRace()
	r.put(sized(1, 100), sized(2, 200))
	arrivals := 0
	r.arrive = func() {
		arrivals++
		r.put(planOf(service(3), "n", arrivals))
	}
	r.run(t)
	if arrivals != 3 {
		t.Errorf("changes were taken %d times, want once in each of three passes", arrivals)
	}
}

func TestAddressesThatPassBetweenServicesTieOnlyThose(t *testing.T) {
	withAddress := func(n, thousands int, addr netip.Addr) *plan.Plan {
		in := wideStickyInput(n, thousands, span(0, 1000))
		in.Service.LoadBalancerIPs = []netip.Addr{addr}
		return plan.Build(in)
	}
	r := newRace()
	r.put(withAddress(1, 200, ip(203, 0, 1)), withAddress(3, 1, ip(203, 0, 2)))
	r.run(t)

	r.now = 0
	r.put(sized(1, 200), withAddress(2, 200, ip(203, 0, 1)), sized(3, 1), withAddress(4, 1, ip(203, 0, 2)), sized(5, 1))
	r.run(t)
	r.wantFinished(t, 4, 5000)
	r.wantFinished(t, 5, 5000)
	at := func(n int) int { return r.finished[service(n).Name] }
	if at(1) != at(2) || at(3) != at(4) {
		t.Errorf("an address was given up and taken in different steps: %v", r.finished)
	}
}

func TestASignDoesNotTieSmallChangesToAHugeOne(t *testing.T) {
	r := newRace()
	r.Prepare().Finish()
	hearing := *r.Settings()
	hearing.Hears[Reply] = true
	r.Configure(&hearing)
	r.put(sized(1, 200), sized(2, 1))

	step, heard := r.PrepareTurn(), false
	for d := range step.Deltas() {
		heard = heard || writesTo(d.PutChains, Answered)
	}
	if len(step.Changes) != 1 || !heard {
		t.Errorf("the turn has %d Services, and the sign's rule: %v", len(step.Changes), heard)
	}
}

func writesTo(chains []chainChange, set *rule.Set) bool {
	for _, c := range chains {
		for _, r := range c.Object.Rules {
			for _, statement := range r {
				if w, ok := statement.(rule.Write); ok && w.Set == set {
					return true
				}
			}
		}
	}
	return false
}
