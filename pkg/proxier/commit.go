package proxier

import (
	"errors"
	"fmt"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// defaultPassEvery is the number of elements that one step writes before other Services' changes may overtake it. The
// kernel takes them in about a quarter of a second. An ordinary turn has fewer.
const defaultPassEvery = 80_000

// commitAndPublish writes the planned changes to the kernel, and then tells the view and the workers. It reports
// whether it loaded all rules anew.
func (p *Proxier) commitAndPublish() (full bool, err error) {
	l := &p.loop
	defer p.View.beginCommit()()
	// A load takes all changes, and so do new settings, which may have changed every plan. Any other update takes only
	// a turn's worth, so that one huge change does not delay the rest.
	prepare := l.planner.Prepare
	if l.state == inSync && l.planner.facts.Settings == p.View.Host().Settings {
		prepare = l.planner.PrepareTurn
	}
	step := prepare()
	full, err = p.write(step)
	if err != nil {
		return full, err
	}
	step.Finish()
	p.publish(step.Changes, full)
	err = p.retireOldRules()
	if full {
		p.inheritAffinity(step)
		l.table = l.planner.Settings().Table()
	}
	return full, err
}

// write commits a step as a difference if it can, and otherwise loads everything.
func (p *Proxier) write(step *ruleset.Step) (full bool, err error) {
	l := &p.loop
	if l.state == inSync && !step.NeedsLoad() {
		err = p.update(step)
		switch {
		case errors.Is(err, nft.ErrOutOfSync):
			klog.ErrorS(err, "An update failed, so all rules are written anew")
			l.state = outOfSync
		case !errors.Is(err, nft.ErrTooLarge):
			return false, err
		}
	}

	err = p.load(step)
	if err == nil {
		l.state = inSync
	} else if errors.Is(err, nft.ErrOutOfSync) {
		l.state = outOfSync
	}
	return true, err
}

// update writes a step, which may take several transactions. If the kernel refuses one, update undoes the earlier
// ones. If it cannot, the error is [nft.ErrOutOfSync].
//
// In the middle of a large step it lets smaller ones pass, which are updates of their own. Those that were finished
// stay if the large step is undone.
func (p *Proxier) update(step *ruleset.Step) (err error) {
	done, elements, sinceLastPass := 0, 0, 0
	for d := range step.Deltas() {
		err = p.kernel.Update(d)
		if err != nil {
			break
		}
		done++
		elements += d.Elements()
		sinceLastPass += d.Elements()
		if sinceLastPass >= p.loop.passEvery && step.CanBeOvertaken() {
			sinceLastPass = 0
			err = p.letOthersPass(step)
			if err != nil {
				break
			}
		}
	}
	if err == nil {
		p.metrics.ElementsWritten.Add(float64(elements))
		return nil
	}
	if errors.Is(err, nft.ErrOutOfSync) {
		return err
	}
	for _, inverse := range step.Undo(done) {
		if undoErr := p.kernel.Update(inverse); undoErr != nil {
			return fmt.Errorf("%w: after %w: %w", nft.ErrOutOfSync, err, undoErr)
		}
	}
	return err
}

// letOthersPass commits the smaller changes that wait behind a large step, which is half written.
func (p *Proxier) letOthersPass(large *ruleset.Step) error {
	p.View.commitIsLong(large.Changes)
	absorb := func() {
		p.health.SyncBegan()
		p.mu.Lock()
		outages := p.inbox.outages
		p.mu.Unlock()
		p.takeOutages(outages)
		p.loop.addTriggers(p.loop.planner.absorbServices(p.Tracker, time.Now()))
	}
	return large.LetPass(absorb, func(small *ruleset.Step) error {
		defer p.View.beginCommit()()
		if err := p.update(small); err != nil {
			return err
		}
		small.Finish()
		p.publish(small.Changes, false)
		// A step that many others overtake may take longer than the health port allows a sync.
		p.health.SyncSucceeded()
		return nil
	})
}

// load replaces all rules with those of a step.
func (p *Proxier) load(step *ruleset.Step) error {
	elements := 0
	err := p.kernel.Load(func(yield func(*rule.Delta) bool) {
		elements = 0 // Load may start over
		for part := range step.Everything() {
			elements += part.Elements()
			if !yield(part) {
				return
			}
		}
	}, func() { p.inheritAffinity(step) })
	if err == nil {
		p.metrics.ElementsWritten.Add(float64(elements))
	}
	return err
}
