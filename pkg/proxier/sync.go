package proxier

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"runtime/debug"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
)

const (
	// mostRefusals bounds one sync's search for bad Services. The next goes on.
	mostRefusals = 32
	firstRetry   = time.Second
)

// loopState belongs to the loop's goroutine.
type loopState struct {
	planner   *planner
	options   options.Proxy
	addresses []netip.Addr
	// begun is set once the tracker has synced, and loaded once a load has succeeded.
	begun, loaded bool
	// trusted says that the kernel holds what the planner believes is installed.
	trusted  bool
	triggers []trigger // of changes that are not in the kernel yet

	retry      *time.Timer // nil unless refused Services await it
	retryPause time.Duration
}

// sync brings the kernel in line. After an error the runner calls it again.
func (p *Proxier) sync(context.Context) error {
	began, l := time.Now(), &p.loop
	if _, listed := p.Tracker.progress(); !listed && !l.begun {
		return nil
	}
	p.health.SyncBegan()
	in := p.readInbox()
	triggers, ok := l.planner.absorb(p.Tracker, in.options, in.host)
	if l.begun = l.begun || ok; !l.begun {
		return nil
	}
	l.triggers = append(l.triggers, triggers[:min(len(triggers), maxTriggers-len(l.triggers))]...)

	p.View.behind.Lock()
	step, full, err := p.commit()
	if p.noteResult(err); err == nil {
		p.publish(step, full, began)
	}
	p.View.behind.Unlock()
	if err != nil {
		p.metrics.ObserveSync(full, time.Since(began), err)
		klog.ErrorS(err, "Sync failed, and will be retried; the last good rules keep serving")
		return err
	}
	p.scheduleRetry()
	return p.tidy(full)
}

func (p *Proxier) readInbox() inbox {
	l := &p.loop
	p.mu.Lock()
	in := p.inbox
	p.inbox.repair, p.inbox.retry = "", false
	repair := in.repair != "" && l.loaded
	if repair {
		p.history.Repairs++
		p.history.LastRepair = time.Now()
	}
	p.mu.Unlock()

	if repair {
		l.trusted = false
		p.metrics.Repaired(in.repair)
		klog.InfoS("Repairing the rules, which were or may have been changed from outside", "reason", in.repair, "process", in.culprit)
	}
	if in.retry {
		l.retry = nil
		for _, own := range l.planner.retriable() {
			l.planner.propose(own)
		}
	}
	if in.options.MinSyncPeriod != l.options.MinSyncPeriod || in.options.SyncPeriod != l.options.SyncPeriod {
		p.runner.SetPeriods(in.options.MinSyncPeriod, in.options.SyncPeriod)
	}
	l.options, l.addresses = in.options, in.addresses
	return in
}

// commit writes what is wanted, less whatever the kernel refuses.
func (p *Proxier) commit() (step *ruleset.Step, full bool, err error) {
	for range mostRefusals {
		step = p.loop.planner.state.Prepare()
		if full, err = p.write(step); err == nil {
			step.Finish()
			return step, full, nil
		}
		if refusal, ok := errors.AsType[*rule.Refusal](err); ok && p.loop.planner.refuse(refusal) {
			continue
		}
		if full {
			break
		}
		// The kernel will not even take a Service's rules away. A load deletes nothing.
		p.loop.trusted = false
	}
	return nil, full, err
}

// write commits a step as a difference if it can, and otherwise loads everything.
func (p *Proxier) write(step *ruleset.Step) (full bool, err error) {
	l := &p.loop
	if l.trusted {
		err = p.update(step)
		if _, refused := errors.AsType[*rule.Refusal](err); err == nil || refused {
			return false, err
		}
		if !errors.Is(err, nft.ErrTooLarge) {
			klog.ErrorS(err, "An update failed, so all rules are written anew")
		}
	}

	elements := 0
	err = p.kernel.Load(func(yield func(*rule.Delta) bool) {
		for part := range step.Everything() {
			if elements += part.Elements(); !yield(part) {
				return
			}
		}
	})
	if l.trusted = err == nil; l.trusted {
		l.loaded = true
		p.metrics.ElementsWritten.Add(float64(elements))
	}
	return true, err
}

func (p *Proxier) update(step *ruleset.Step) error {
	delta, fits := step.Delta()
	if !fits {
		return nft.ErrTooLarge
	}
	if delta.Empty() {
		return nil
	}
	err := p.kernel.Update(delta)
	if err == nil {
		p.metrics.ElementsWritten.Add(float64(delta.Elements()))
	}
	return err
}

func (p *Proxier) noteResult(err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.history.LastError = ""; err != nil {
		p.history.LastError = err.Error()
	}
}

// publish tells everyone else of a step that is in the kernel. Health comes
// last, so whoever sees it finds the rest in place.
func (p *Proxier) publish(step *ruleset.Step, full bool, began time.Time) {
	l := &p.loop
	first, before := p.View.Generation() == 0, p.View.Facts().Settings
	p.View.setAddresses(l.addresses)
	problems := p.View.publish(step.Changes, l.planner, p.kernel.Generation())
	p.tellWorkers(workers.Commit{Changes: step.Changes, Full: full})
	p.report(problems)
	if none := withoutNodePorts(l.planner.facts.Settings); len(none) > 0 && !slices.Equal(none, withoutNodePorts(before)) {
		klog.InfoS("These IP families have no NodePorts, because nodePortAddresses gives them no address", "families", fmt.Sprint(none))
	}

	for _, t := range l.triggers {
		p.metrics.ObserveProgramming(t.family, time.Since(t.at))
	}
	l.triggers = nil
	took := time.Since(began)
	p.metrics.ObserveSync(full, took, nil)
	p.health.SyncSucceeded()
	if first {
		close(p.synced)
	}

	if full {
		totals := p.View.sums()
		klog.InfoS("Loaded all rules", "services", totals.Services, "endpoints", totals.Endpoints, "took", took.Round(time.Millisecond))
	} else {
		klog.V(4).InfoS("Synced", "changedServices", len(step.Changes), "took", took)
	}
}

func (p *Proxier) tellWorkers(c workers.Commit) {
	c.Settings, c.Addresses, c.Generation = p.loop.planner.facts.Settings, p.loop.addresses, p.kernel.Generation()
	for _, w := range p.workers {
		w.Apply(&c)
	}
}

func (p *Proxier) report(changes []problemChange) {
	for _, c := range changes {
		p.metrics.SetProblems(c.Name, c.after)
		for _, problem := range c.after {
			if !slices.Contains(c.before, problem) {
				p.Warn(c.Name, problem)
			}
		}
	}
	totals := p.View.sums()
	p.metrics.Services.Set(float64(totals.Services))
	p.metrics.Endpoints.Set(float64(totals.Endpoints))
	for _, family := range model.FamiliesIn(p.View.Facts().Settings.Families) {
		p.metrics.SetNoLocalEndpoints(family, totals.noLocalInternal[family], totals.noLocalExternal[family])
	}
}

// scheduleRetry comes back to refused Services, less often each time.
func (p *Proxier) scheduleRetry() {
	switch l := &p.loop; {
	case l.retry != nil:
	case len(l.planner.retriable()) == 0:
		l.retryPause = 0
	default:
		l.retryPause = min(max(2*l.retryPause, firstRetry), l.options.SyncPeriod)
		l.retry = time.AfterFunc(l.retryPause, func() { p.post(func(in *inbox) { in.retry = true }) })
	}
}

// tidy does what can wait until the new rules serve.
func (p *Proxier) tidy(full bool) error {
	if full {
		// Only the old rules know of Services deleted while nobody was running,
		// and of frontends that another program put there.
		former, err := p.kernel.Former(ruleset.Frontends)
		if err != nil {
			klog.ErrorS(err, "Cannot read the earlier rules, so flows of Services that have gone may linger")
		}
		p.tellWorkers(workers.Commit{Replaced: slices.DeleteFunc(former, func(f model.Frontend) bool { return p.View.Route(f) != nil })})
	}
	err := p.kernel.Collect()
	if err != nil {
		p.metrics.CleanupFailed()
		klog.ErrorS(err, "Cannot delete unused chains and sets yet, and will retry")
	}
	if full {
		go debug.FreeOSMemory() // a load's garbage is several times what stays
	}
	return err
}
