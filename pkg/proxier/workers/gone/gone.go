// Package gone ends the TCP connections to a pod that has vanished. Their clients
// would otherwise repeat themselves for a quarter of an hour.
//
// The API cannot say that a pod is gone. One that leaves its Service may be alive, and one on a dead node only
// turns unready: https://github.com/kubernetes/kubernetes/issues/104098. So the API raises the question, and
// silence answers it. A pod goes through these states:
//
//	serving   Nothing is done, whatever becomes of its packets.
//	left      It no longer serves, and a scan of conntrack has found its flows, which are "stranded" (scan.go).
//	          It gets no new ones, so each round reads those singly, and idle ones less often.
//	awaited   A client is waiting for its answer. The rules now note its replies to anybody, and it is
//	          probed (probe.go). Each sign of life starts its silence anew.
//	gone      It has been silent for 10 s, though a client went on sending (silence.go, which does no I/O).
//	          All its stranded flows are deleted (end.go). Each client's next segment is then balanced anew,
//	          and draws a reset from a live pod or from our own refusal.
//
// Ending a live pod's connections is worse than the hang. So whatever may have hidden a reply, such as
// an error, a stall or a reload of the rules, starts the silence anew too.
package gone

import (
	"cmp"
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

	// For the rounds only.
	table            conntrack.Table
	timeouts         conntrack.Timeouts
	reader           nft.Reader
	replies, redials listener
	prober           prober
	toClients        *segment.Sender
	flows            []*watched // the one whose turn came longest ago is first
	silences         map[netip.Addr]*silence
}

// listener is the worker's use of a rule that every packet pays for.
type listener struct {
	hearing *liveness.Hearing
	on      bool
}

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

// Apply implements [workers.Worker].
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
	toClients, clientsErr := segment.Open(ruleset.PromptPriority)
	defer toClients.Close()
	toPods, podsErr := segment.Open(model.DaemonPriority)
	defer toPods.Close()
	if err := cmp.Or(clientsErr, podsErr); err != nil {
		klog.InfoS("Connections to pods that are gone are not ended", "reason", err)
		return
	}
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
}

// round runs for as long as there are flows to watch.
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

// takeScans has the latest scan of each family replace its flows. What is known of each is kept.
func (w *Worker) takeScans() {
	for family, s := range w.scanners {
		found := s.found.Swap(nil)
		if found == nil {
			continue
		}
		w.timeouts = conntrack.ReadTimeouts()
		w.flows = slices.DeleteFunc(w.flows, func(f *watched) bool {
			_, again := (*found)[f.ID]
			delete(*found, f.ID)
			return !again && model.FamilyOf(f.Target.Addr()) == model.Family(family)
		})
		for _, f := range *found {
			w.flows = append(w.flows, &watched{Flow: f})
		}
	}
}

// readFlows reads those that are due, and forgets any that have ended or whose endpoint is back.
func (w *Worker) readFlows() error {
	// Each read can wait for another program's dump. A round that took too long would void every silence.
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

// listen seeks signs of life from the pods that clients are waiting for.
func (w *Worker) listen(ctx context.Context) error {
	awaited := map[netip.Addr][]*watched{}
	for _, f := range w.flows {
		if f.waiting {
			awaited[f.Target.Addr()] = append(awaited[f.Target.Addr()], f)
		}
	}
	if err := errors.Join(w.replies.set(ctx, len(awaited) > 0), w.redials.set(ctx, len(w.flows) > 0)); err != nil {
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
