package proxier

import (
	"errors"
	"fmt"
	"slices"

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
		step := l.planner.Prepare()
		full, err = p.write(step)
		refusal, refused := errors.AsType[*rule.Refusal](err)
		switch {
		case err == nil:
			step.Finish()
			p.publish(step.Changes, full)
			return full, nil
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
	// Records are taken over before the switch, so that no client moves, and
	// after it, for those that the old rules wrote in between.
	first := p.kernel.Generation() == 0
	inherit := func() {
		if first {
			p.inheritAffinity(step)
		}
	}
	elements := 0
	err := p.kernel.Load(func(yield func(*rule.Delta) bool) {
		elements = 0
		for part := range step.Everything() {
			elements += part.Elements()
			if !yield(part) {
				return
			}
		}
	}, inherit)
	if err != nil {
		return err
	}
	inherit()
	p.metrics.ElementsWritten.Add(float64(elements))
	return nil
}

// inheritAffinity copies the affinity records of stored format 1, and those of
// kube-proxy, into our maps.
func (p *Proxier) inheritAffinity(step *ruleset.Step) {
	var records []rule.Record
	err := p.kernel.AddrRecords(ruleset.Format1MapPrefix, func(old nft.AddrRecord) {
		if r, ok := ruleset.RecordOfFormat1(old.Set, old.Key, old.Value, old.Left); ok {
			records = append(records, r)
		}
	})
	if p.inheritedAffinity != nil {
		records = append(records, step.Inherit(p.inheritedAffinity())...)
	}
	families := p.loop.planner.Settings().Families
	records = slices.DeleteFunc(records, func(r rule.Record) bool { return !families[r.Family] })
	if err := errors.Join(err, p.kernel.AddRecords(records)); err != nil {
		klog.ErrorS(err, "Cannot take over all affinity records, so some clients may get another endpoint")
	}
}

// StandBy leaves a copy of the rules that serves for a while if kube-proxy
// deletes the originals, as it does in the modes that need NAT first. It reports
// whether it did. Call it after Run has returned.
func (p *Proxier) StandBy() (bool, error) {
	if p.kernel.Generation() == 0 || !p.View.Host().NATFirst {
		return false, nil
	}
	err := p.kernel.LoadStandby(p.loop.planner.Standby())
	return err == nil, err
}
