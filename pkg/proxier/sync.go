package proxier

import (
	"context"
	"errors"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// The loop is in one of three states:
//
//	waiting   The tracker does not have its first lists yet. Nothing is written, and
//	          whatever rules are in the kernel keep serving. With the lists, it goes
//	          to outOfSync.
//	outOfSync The kernel may hold anything. Each sync loads all rules anew,
//	          beside the old ones. A load that succeeds goes to inSync.
//	inSync    The kernel holds what the planner has as installed. Each sync writes
//	          the difference. It goes to outOfSync if another program writes to our
//	          tables, or if the outcome of a write is unknown.
//
// A write that is known to have changed nothing leaves the state as it is: the sync
// fails, its changes stay pending, and the runner tries again. No single Service can
// be the cause, since a Service is only elements of fixed size, within plan's limits.
//
// One goroutine runs the loop. Only it touches [loop], and only it commits to our nftables tables. Others
// write to the tracker and the inbox, and read the view.
type state uint8

const (
	waiting state = iota
	outOfSync
	inSync
)

type loop struct {
	state   state
	planner *planner
	in      inbox // as last read
	// lacks holds the kernel modules that a load has found to be missing.
	lacks     []ruleset.Lack
	triggers  []trigger      // of changes that are not in the kernel yet
	table     rule.TableName // of the last load
	passEvery int            // see [defaultPassEvery]

	cleanUpAt    time.Time // zero if there is nothing to clean up
	cleanUpPause time.Duration
	alarm        *time.Timer
}

func (l *loop) addTriggers(triggers []trigger) {
	room := maxTriggers - len(l.triggers)
	l.triggers = append(l.triggers, triggers[:min(len(triggers), room)]...)
}

// sync brings the kernel in line. After an error the runner calls it again.
func (p *Proxier) sync(ctx context.Context) error {
	began, l := time.Now(), &p.loop
	if _, listed := p.Tracker.progress(); !listed && l.state == waiting {
		return nil
	}
	p.health.SyncBegan()
	p.readInbox()
	// complete is false while the tracker's objects are incomplete, as when a reload has changed the API server. The
	// sync then plans nothing new, but it still repairs the rules.
	triggers, complete := l.planner.absorb(p.Tracker, l.in.options, l.host(), began)
	if l.state == waiting && !complete {
		return nil
	}
	l.state = max(l.state, outOfSync)
	l.addTriggers(triggers)

	full, err := p.commitAndPublish()
	if nft.Unsupported(err) && full && p.findMissingModules() {
		return p.sync(ctx)
	}
	p.noteResult(err)
	if err != nil || complete {
		p.metrics.ObserveSync(full, time.Since(began), err)
	}
	if err != nil {
		klog.ErrorS(err, "Sync failed, and will be retried; the last good rules keep serving")
		// Delete the sets that a failed load has half filled, which take kernel memory.
		return errors.Join(err, p.kernel.DeleteStale())
	}
	p.reportUnserved()
	if complete {
		p.succeeded(full, time.Since(began))
	}
	if full {
		p.afterLoad()
	}
	if l.planner.Behind() {
		p.runner.Hurry()
	}
	p.cleanUp()
	// An incomplete sync cannot take a step of a slow start, so an overdue alarm would fire in a tight loop. The
	// tracker wakes the loop when it is complete again.
	if complete {
		p.setAlarm()
	}
	return nil
}

// readInbox takes what other goroutines have posted since the last sync.
func (p *Proxier) readInbox() {
	l := &p.loop
	p.mu.Lock()
	in := p.inbox
	p.inbox.repair, p.inbox.awaiting = "", nil
	// Before the first load there is nothing to repair.
	repair := in.repair != "" && p.kernel.Generation() != 0
	if repair {
		p.history.Repairs++
		p.history.LastRepair = time.Now()
	}
	p.mu.Unlock()

	if repair {
		l.state = outOfSync
		p.metrics.Repaired(in.repair)
		klog.InfoS("Repairing the rules, which were or may have been changed from outside",
			"reason", in.repair, "process", in.culprit)
	}
	if in.options.MinSyncPeriod != l.in.options.MinSyncPeriod || in.options.SyncPeriod != l.in.options.SyncPeriod {
		p.runner.SetPeriods(in.options.MinSyncPeriod, in.options.SyncPeriod)
	}
	p.takeOutages(in.outages)
	for sign, hearers := range in.hearers {
		l.planner.hears[sign] = hearers > 0
	}
	in.awaiting = append(l.in.awaiting, in.awaiting...)
	l.in = in
}

// takeOutages has the Services planned again that a change in the dead nodes affects.
func (p *Proxier) takeOutages(outages *model.Outages) {
	if planner := p.loop.planner; outages != planner.outages {
		p.Tracker.replanOutages(planner.outages, outages)
		planner.outages = outages
	}
}

func (p *Proxier) noteResult(err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.history.LastError = ""
	if err != nil {
		p.history.LastError = err.Error()
	}
}

// succeeded reports a sync to the metrics, the health port and those who wait for it. It is called after the workers
// have heard of the commit, so a client that sees the health port turn ready also finds the healthCheckNodePorts
// open.
func (p *Proxier) succeeded(full bool, took time.Duration) {
	l := &p.loop
	if !l.planner.Behind() {
		for _, t := range l.triggers {
			p.metrics.ObserveProgramming(t.family, time.Since(t.at))
		}
		l.triggers = nil
	}
	p.health.SyncSucceeded()
	p.markSynced()
	for _, applied := range l.in.awaiting {
		close(applied)
	}
	l.in.awaiting = nil

	if full {
		totals := p.View.Installed().Totals
		klog.InfoS("Loaded all rules", "services", totals.Services, "endpoints", totals.Endpoints,
			"took", took.Round(time.Millisecond))
	} else {
		klog.V(4).InfoS("Synced", "took", took)
	}
}

// setAlarm asks for a sync when a clean-up or a step of a slow start is due.
func (p *Proxier) setAlarm() {
	l := &p.loop
	due := slices.DeleteFunc([]time.Time{l.cleanUpAt, l.planner.ramps.Next()}, time.Time.IsZero)
	if l.alarm != nil {
		l.alarm.Stop()
	}
	if len(due) > 0 {
		l.alarm = time.AfterFunc(time.Until(slices.MinFunc(due, time.Time.Compare)), p.runner.Wake)
	}
}
