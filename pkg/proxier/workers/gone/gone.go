// Package gone ends the TCP connections to a pod that has vanished. Such a pod sends no
// reset, so its clients would otherwise retransmit for a quarter of an hour.
//
// The API cannot say that a pod is gone. One that leaves its Service may be alive, and one on a dead node only
// turns unready: https://github.com/kubernetes/kubernetes/issues/104098. So a change in the API only starts the
// watch, and the pod's silence decides. A "flow" is a conntrack entry. A pod goes through these states:
//
//	serving   It is ready, or terminating and serving. Nothing is done, whatever becomes of its packets.
//	left      It no longer serves, and a scan of conntrack has found its flows, which are "stranded" (scan.go).
//	          It gets no new ones, so the worker reads these one by one from then on, and idle ones less often.
//	awaited   One of the flows shows a client that is waiting for an answer. The rules now note the pod's replies
//	          to any client, and the worker probes it (probe.go). Each sign of life starts its silence anew.
//	gone      It has been silent for 10 s, and has ignored the probes and a client that went on sending (silence.go).
//	          The worker deletes all its stranded flows (end.go). Each client's next segment is then balanced
//	          anew, and draws a reset from a live pod, or from the rules if there is none.
//
// For example, a pod's node dies, the pod turns unready, and a client then sends a query. Within 5 s the worker
// reads that client's flow, and sees unacknowledged data. In the next 10 s it sees the client retransmit, while no
// reply comes and all probes go unanswered. It deletes the flows, and prompts each client to send a segment.
//
// Ending a live pod's connections is worse than the hang. So whatever may have hidden a reply, such as
// an error, a stall or a reload of the rules, starts the silence anew too.
//
// The sync loop calls [Worker.Apply], which only wakes the scanners. Each IP family has one, on a goroutine of its
// own. The goroutine of [Worker.Run] takes their results, and does the rest in "rounds", one a second for as long
// as any flow is stranded. Probes from the node run on short-lived goroutines, and report through a channel.
package gone

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/segment"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/liveness"
)

// period is the time between two rounds, each of which reads at most maxReads flows.
const period, maxReads = time.Second, 2048

// Rules is the view of what is in the kernel.
type Rules interface {
	Host() ruleset.Host
	Match(model.Frontend) *ruleset.FrontendRules
	CatchUp()
}

// Worker implements [workers.Worker].
type Worker struct {
	rules    Rules
	metrics  *metrics.Metrics
	scanners model.PerFamily[*scanner]
	rounds   *runner.Runner
	// reloaded says that the rules were written anew, and so may have missed replies.
	reloaded atomic.Bool

	// Only the goroutine that runs the rounds uses these.
	table            conntrack.Table
	timeouts         conntrack.Timeouts
	reader           nft.Reader
	replies, redials listener
	prober           prober
	toClients        *segment.Sender
	flows            []*watched              // a queue: the one whose turn came longest ago is first
	silences         map[netip.Addr]*silence // of the awaited pods
}

// listener switches a rule on and off. Every packet pays for that rule, so it is on only while the worker needs it.
type listener struct {
	hearing *liveness.Hearing
	on      bool
}

// set returns once the rule is in the kernel, if on is true.
func (l *listener) set(ctx context.Context, on bool) (err error) {
	switch {
	case on && !l.on:
		err = l.hearing.Begin(ctx)
	case !on && l.on:
		l.hearing.End()
	}
	l.on = on
	return err
}

// New returns a worker. It does not touch the kernel.
func New(rules Rules, hearReplies, hearRedials liveness.Switch, m *metrics.Metrics) *Worker {
	w := &Worker{
		rules: rules, metrics: m,
		replies: listener{hearing: liveness.NewHearing(hearReplies)},
		redials: listener{hearing: liveness.NewHearing(hearRedials)},
	}
	w.rounds = runner.NewPaced(w.round, func(_, took time.Duration) time.Duration { return max(period-took, period/2) }, period)
	for _, family := range model.Families {
		w.scanners[family] = newScanner(family, rules, w.rounds.Wake)
	}
	return w
}

// Apply implements [workers.Worker]. It asks for a scan when an endpoint stops serving, and after
// a full load, since endpoints may have left while no daemon ran.
func (w *Worker) Apply(c *workers.Commit) {
	if c.Full {
		w.reloaded.Store(true)
		for _, family := range model.FamiliesIn(c.Settings.Families) {
			w.scanners[family].Wake()
		}
	}
	for _, change := range c.Changes {
		if change.New == nil && change.Old != nil && change.Old.Plan.Counted {
			w.metrics.ForgetResets(change.Name)
		}
		change.Frontends(func(f model.Frontend, before, after *ruleset.FrontendRules) {
			if f.Protocol == model.TCP && before != nil && after != nil && losesEndpoint(before.Port.Serving, after.Port.Serving) {
				w.scanners[f.Family()].Wake()
			}
		})
	}
}

// Run implements [workers.Worker].
func (w *Worker) Run(ctx context.Context) {
	if err := w.watch(ctx); err != nil {
		klog.InfoS("Connections to pods that are gone are not ended", "reason", err)
	}
}

// watch runs until ctx ends. It fails only at its start, if it cannot open its raw sockets.
func (w *Worker) watch(ctx context.Context) error {
	toClients, err := segment.Open(ruleset.PromptPriority)
	if err != nil {
		return err
	}
	defer toClients.Close()
	toPods, err := segment.Open(model.DaemonPriority)
	if err != nil {
		return err
	}
	defer toPods.Close()
	w.toClients = toClients
	w.prober = prober{toPods: toPods, results: make(chan probeResult, maxProbed)}
	defer w.prober.running.Wait()
	defer w.table.Close()
	defer w.reader.Close()
	var scanning sync.WaitGroup
	defer scanning.Wait()
	for _, s := range w.scanners {
		scanning.Go(func() { s.run(ctx) })
	}
	w.rounds.Run(ctx)
	return nil
}

// round reads the stranded flows, listens for the awaited pods, and ends the flows of those that
// are gone. It asks for another round if any flow is left.
func (w *Worker) round(ctx context.Context) error {
	w.takeScans()
	err := w.readFlows()
	if err == nil {
		err = w.listen(ctx)
	}
	if err == nil {
		err = w.endFlowsOfTheGone(ctx)
	}
	if err != nil {
		clear(w.silences)
		klog.V(2).InfoS("Cannot watch the connections to endpoints that have left", "err", err)
	}
	if len(w.flows) == 0 {
		w.flows = nil // frees the array
		return errors.Join(w.replies.set(ctx, false), w.redials.set(ctx, false))
	}
	klog.V(4).InfoS("Watching connections to endpoints that have left", "connections", len(w.flows), "awaited", len(w.silences))
	w.rounds.Wake()
	return nil
}

// takeScans replaces a family's watched flows with those of its latest scan. A flow that was
// already watched keeps its history.
func (w *Worker) takeScans() {
	for family, s := range w.scanners {
		found := s.found.Swap(nil)
		if found == nil {
			continue
		}
		w.timeouts = conntrack.ReadTimeouts()
		w.flows = slices.DeleteFunc(w.flows, func(f *watched) bool {
			_, again := (*found)[f.ID]
			delete(*found, f.ID) // leaves only the new ones
			return !again && model.FamilyOf(f.Target.Addr()) == model.Family(family)
		})
		for _, f := range *found {
			w.flows = append(w.flows, &watched{Flow: f})
		}
	}
}

// readFlows reads the flows that are due, and forgets any that have ended or whose endpoint is back.
func (w *Worker) readFlows() error {
	// Each read can be held up by another program's dump. The round must still end in time,
	// since a pause of more than longestGap starts every silence anew.
	began, reads := time.Now(), 0
	for range len(w.flows) {
		if reads == maxReads || time.Since(began) > period {
			break
		}
		f, keep := w.flows[0], true
		if f.isDue(began) {
			reads++
			var err error
			if keep, err = w.read(f); err != nil {
				return err
			}
		}
		w.flows = w.flows[1:]
		if keep {
			w.flows = append(w.flows, f)
		}
	}
	return nil
}

// read updates a watched flow from its conntrack entry and from [ruleset.Redialled].
func (w *Worker) read(f *watched) (stillStranded bool, err error) {
	r := reading{before: time.Now()}
	r.flow, err = w.table.Get(f.Flow)
	r.after = time.Now()
	switch {
	case errors.Is(err, conntrack.ErrGone):
		return false, nil
	case err != nil:
		return false, err
	case r.flow.ID != f.ID || stranded(r.flow, w.rules) == nil:
		return false, nil
	}
	pod := f.Target.Addr()
	left, err := w.reader.TimeLeft(w.rules.Host().Table(), ruleset.Redialled, pod)
	if err != nil {
		return false, err
	}
	if left > 0 {
		r.redialledAt = r.before.Add(left - ruleset.RedialledTimeout)
	}
	r.waiting = isWaiting(r.flow, &w.timeouts)
	f.update(r, w.silences[pod])
	return true, nil
}

// listen updates the silence of each pod that a client is waiting for, and probes it.
func (w *Worker) listen(ctx context.Context) error {
	awaited := map[netip.Addr][]*watched{}
	for _, f := range w.flows {
		if f.waiting {
			awaited[f.Target.Addr()] = append(awaited[f.Target.Addr()], f)
		}
	}
	repliesErr := w.replies.set(ctx, len(awaited) > 0)
	redialsErr := w.redials.set(ctx, len(w.flows) > 0)
	if err := errors.Join(repliesErr, redialsErr); err != nil {
		return err
	}
	w.prober.collect()
	known := w.silences
	w.silences = make(map[netip.Addr]*silence, len(awaited))
	if w.reloaded.Swap(false) {
		clear(known)
	}
	table := w.rules.Host().Table()
	for pod, flows := range awaited {
		s := known[pod]
		if s == nil {
			s = newSilence(time.Now())
		}
		replied, err := liveness.Replied(&w.reader, table, pod, s.since)
		if err != nil {
			return err
		}
		s.note(replied, time.Now())
		w.silences[pod] = s
		w.prober.probe(ctx, s, flows)
	}
	return nil
}
