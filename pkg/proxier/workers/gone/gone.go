// Package gone ends the TCP connections to a pod that has vanished. Their clients
// would otherwise repeat themselves for a quarter of an hour.
//
// A pod that leaves its Service may be alive, and one on a dead node only turns unready:
// https://github.com/kubernetes/kubernetes/issues/104098. So the API raises the question, and silence answers it:
//
//  1. When an endpoint stops serving, a scan lists its flows. It gets no new ones, so
//     from then on the worker reads those singly.
//  2. While a client waits for the endpoint, the rules note its replies to anybody. If there are none, it is probed.
//  3. After 10 s of silence, the flows whose clients went on sending are deleted.
//  4. The client's next segment is balanced anew, and draws a reset from a live pod or from our own refusal.
//     The worker prompts that segment, since the client's own timer may have backed off to two minutes.
//
// The decisions are in silence.go, which does no I/O.
package gone

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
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

const (
	// period is the time between two rounds, each of which reads at most maxReads flows.
	period, maxReads = time.Second, 2048

	// A round of probes has probesPerRound of them, half pings and half SYNs.
	probesPerRound, probeSpacing, probeWindow = 8, 250 * time.Millisecond, 3 * time.Second
	// maxProbed endpoints are probed at a time, which bounds the sockets.
	maxProbed = 64
)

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
	hearing  *liveness.Hearing
	scanners model.PerFamily[*scanner]
	rounds   *runner.Runner
	// reloaded says that the rules were written anew, and so may have missed replies.
	reloaded atomic.Bool

	// For the rounds only.
	table     conntrack.Table
	timeouts  conntrack.Timeouts
	reader    nft.Reader
	sender    *segment.Sender // nil without CAP_NET_RAW
	listening bool
	flows     []*watched // the one that was read longest ago is first
	silences  map[netip.Addr]*silence
	probing   int
	probed    chan probeResult
	running   sync.WaitGroup
}

type probeResult struct {
	*silence
	silent bool
}

// New returns a worker. It does not touch the kernel.
func New(rules Rules, hearReplies liveness.Switch, m *metrics.Metrics) *Worker {
	w := &Worker{
		rules: rules, metrics: m, hearing: liveness.NewHearing(hearReplies),
		silences: map[netip.Addr]*silence{}, probed: make(chan probeResult, maxProbed),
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
	defer w.table.Close()
	defer w.reader.Close()
	defer w.running.Wait()
	if sender, err := segment.Open(ruleset.PromptPriority); err == nil {
		w.sender = sender
		defer sender.Close()
	}
	for _, s := range w.scanners {
		w.running.Go(func() { s.run(ctx) })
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
		err = w.endUnanswered()
	}
	if err != nil {
		clear(w.silences)
		klog.V(2).InfoS("Cannot watch the connections to endpoints that have left", "err", err)
	}
	if len(w.flows) == 0 {
		w.flows = nil // frees the array
		return nil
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

// readFlows reads those whose turn it is, and forgets any that have ended or whose endpoint is back.
func (w *Worker) readFlows() error {
	// Each read can wait for another program's dump. A round that took too long would void every silence.
	deadline := time.Now().Add(period)
	for due := min(len(w.flows), maxReads); due > 0 && time.Now().Before(deadline); due-- {
		f, before := w.flows[0], time.Now()
		now, err := w.table.Get(f.Flow)
		if err != nil && !errors.Is(err, conntrack.ErrGone) {
			return err
		}
		w.flows = w.flows[1:]
		if err == nil && now.ID == f.ID && stranded(now, w.rules) != nil {
			f.update(now, isWaiting(now, &w.timeouts), before, time.Now(), w.silences[f.Target.Addr()])
			w.flows = append(w.flows, f)
		}
	}
	return nil
}

// listen seeks signs of life from the endpoints that clients are waiting for.
func (w *Worker) listen(ctx context.Context) error {
	awaited := map[netip.Addr]uint16{}
	for _, f := range w.flows {
		if f.waiting {
			awaited[f.Target.Addr()] = f.Target.Port()
		}
	}
	if err := w.setListening(ctx, len(awaited) > 0); err != nil {
		return err
	}
	for len(w.probed) > 0 {
		result := <-w.probed
		result.endProbes(result.silent, time.Now())
		w.probing--
	}
	known := w.silences
	w.silences = make(map[netip.Addr]*silence, len(awaited))
	if w.reloaded.Swap(false) {
		clear(known)
	}
	table := w.rules.Host().Table()
	for addr, port := range awaited {
		s := known[addr]
		if s == nil {
			s = newSilence(time.Now())
		}
		replied, err := liveness.Replied(&w.reader, table, addr, s.since)
		if err != nil {
			return err
		}
		s.note(replied, time.Now())
		w.silences[addr] = s
		if w.probing < maxProbed && s.beginProbes(time.Now()) {
			w.probing++
			w.running.Go(func() { w.probed <- probeResult{s, isSilent(ctx, addr, port)} })
		}
	}
	return nil
}

func (w *Worker) setListening(ctx context.Context, on bool) (err error) {
	switch {
	case on && !w.listening:
		err = w.hearing.Begin(ctx)
	case !on && w.listening:
		w.hearing.End()
	}
	w.listening = on
	return err
}

// isSilent also asks at the port that clients use, which a NetworkPolicy is the likeliest to leave open.
func isSilent(ctx context.Context, addr netip.Addr, port uint16) bool {
	targets := []netip.AddrPort{netip.AddrPortFrom(addr, port), netip.AddrPortFrom(addr, liveness.Ping)}
	_, err := liveness.Probe(ctx, slices.Repeat(targets, probesPerRound/len(targets)), probeSpacing, probeWindow)
	return slices.ContainsFunc(silentErrors, func(silent error) bool { return errors.Is(err, silent) })
}

// A pod's route may go with it, or leave a blackhole route in its place, for which the kernel gives EINVAL.
// Any other failure to send a probe says nothing of the pod.
var silentErrors = []error{liveness.ErrSilent, unix.ENETUNREACH, unix.EHOSTUNREACH, unix.EINVAL}

func (w *Worker) endUnanswered() error {
	ended := map[netip.AddrPort]int{}
	defer func() {
		for endpoint, count := range ended {
			klog.InfoS("Ended connections to an endpoint that has left, and answers nobody", "endpoint", endpoint, "connections", count)
		}
	}()
	for _, f := range w.flows {
		if !w.silences[f.Target.Addr()].condemns(f) {
			continue
		}
		w.rules.CatchUp() // the endpoint may just have come back
		rules := stranded(f.Flow, w.rules)
		if rules == nil {
			continue
		}
		err := w.table.Delete(f.Flow)
		if errors.Is(err, conntrack.ErrGone) {
			continue
		}
		if err != nil {
			return err
		}
		ended[f.Target]++
		w.prompt(f.Flow)
		w.metrics.CountReset()
		if rules.Counts(model.Forwarded) {
			w.metrics.CountServiceReset(rules.Service(), rules.PortLabel())
		}
	}
	return nil
}

// prompt has the client send a segment now. TCP answers a SYN on an open connection with an ACK, whatever
// its numbers: https://www.rfc-editor.org/rfc/rfc5961#section-4.2. Conntrack makes no entry for a SYN with an ACK.
func (w *Worker) prompt(f conntrack.Flow) {
	if w.sender != nil {
		w.sender.Send(segment.Segment{From: f.Destination, To: f.Source, Flags: segment.SYN | segment.ACK})
	}
}
