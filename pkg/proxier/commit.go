package proxier

import (
	"errors"
	"fmt"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// commitAndPublish writes what is wanted, less whatever the kernel refuses, and
// then tells everyone else. It reports whether it wrote all rules anew.
func (p *Proxier) commitAndPublish() (full bool, err error) {
	l := &p.loop
	p.View.committing.Lock()
	defer p.View.committing.Unlock()
	for {
		prepare := l.planner.Prepare
		if l.state == inSync {
			prepare = l.planner.PrepareTurn
		}
		step := prepare()
		full, err = p.write(step)
		refusal, refused := errors.AsType[*rule.Refusal](err)
		switch {
		case err == nil:
			step.Finish()
			p.publish(step.Changes, full)
			err = p.retireOldRules()
			if full {
				p.inheritAffinity(step)
				l.table = l.planner.Settings().Table()
			}
			return full, err
		case refused && l.planner.Refuse(refusal):
		case refused && !full:
			// Even removing the Service's elements failed. A full load deletes no element.
			l.state = outOfSync
		default:
			return full, err
		}
	}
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

// update writes all of a step's transactions, or none.
func (p *Proxier) update(step *ruleset.Step) (err error) {
	done, elements := 0, 0
	for d := range step.Deltas() {
		err = p.kernel.Update(d)
		if err != nil {
			break
		}
		done++
		elements += d.Elements()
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
			return fmt.Errorf("%w: after %v: %v", nft.ErrOutOfSync, err, undoErr) //nolint:errorlint // no Service is to blame
		}
	}
	return err
}

func (p *Proxier) load(step *ruleset.Step) error {
	elements := 0
	err := p.kernel.Load(func(yield func(*rule.Delta) bool) {
		elements = 0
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
