package deadnodes

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/liveness"
)

const (
	// In each batchPause, about batchSize addresses are called, and as many nodes checked. Each address may take an entry
	// in the kernel's table of neighbours, which by default holds 1,024. Once that is full, other traffic fails too:
	// see gc_thresh3 in neigh_alloc, https://github.com/torvalds/linux/blob/master/net/core/neighbour.c.
	batchSize, batchPause = 50, 500 * time.Millisecond
	// callSpacing separates the probes of a call. It is long enough that a near node that answers gets only one.
	callSpacing, callWindow = 100 * time.Millisecond, 3 * time.Second
	// A node is called again after minCallPeriod, or callPerNode times the size of the cluster if that is longer.
	minCallPeriod, callPerNode = 5 * time.Minute, 2 * time.Second
	// A healthy node that keeps being suspected is called again about once in recallChecks checks.
	recallChecks = 5
)

// callNodes is the rollCall task. It probes the nodes that are due, to learn where they and their pods answer.
func (w *Worker) callNodes(ctx context.Context) (rest time.Duration, next time.Time) {
	w.inspect(func(l *ledger, now time.Time) {
		var due []*peer
		due, next = l.dueCalls(now)
		for _, p := range due {
			targets, pods := l.targetsOf(p), p.pods
			rest += batchPause * time.Duration(1+len(pods)) / batchSize
			w.running.Go(func() { w.call(ctx, p, targets, pods) })
		}
	})
	return rest, next
}

// roll is the result of a call that a node answered.
type roll struct {
	answer
	asked, answering []endpoint // the pods that were probed, and those of them that answered
}

func (w *Worker) call(ctx context.Context, p *peer, targets []target, pods []endpoint) {
	r, err := callNode(ctx, targets, pods)
	w.update(func(l *ledger, now time.Time) {
		p.calling = false
		if err == nil && !l.captured.has(r.From) {
			l.answeredCall(p, r, now)
		} else {
			l.missedCall(p, now)
		}
	})
	if err != nil {
		w.directory.Wake()
	}
	w.rollCall.Wake()
}

// callNode probes a node and, if it answers, its pods.
func callNode(ctx context.Context, targets []target, pods []endpoint) (r roll, err error) {
	r.answer, err = seekAnswer(ctx, targets, callWindow)
	if err != nil {
		return r, err
	}
	errs := make([]error, len(pods))
	var asking sync.WaitGroup
	for i, pod := range pods {
		asking.Go(func() { _, errs[i] = seekAnswer(ctx, podTargets([]endpoint{pod}), windowFor(r.RoundTrip)) })
	}
	asking.Wait()
	r.asked = pods
	for i, pod := range pods {
		if errs[i] == nil {
			r.answering = append(r.answering, pod)
		}
	}
	if len(r.answering) < len(pods) {
		// The node may have died in the middle of the call. We would then record that its pods never answer,
		// and could not find it dead. So the call counts only if the node still answers.
		_, err = seekAnswer(ctx, targets, callWindow)
	}
	return r, err
}

// podTargets lists where to probe pods: with a ping, and at a port that is likely to be closed and so to send a reset.
// The ports at which they serve are left out, so that no application sees a probe.
func podTargets(pods []endpoint) []target {
	var addrs []netip.Addr
	for _, pod := range pods {
		addrs = append(addrs, pod.addr)
	}
	return targetsAt(addrs, ping, healthPort)
}

// seekAnswer finds a target that can be relied on to answer. One that answers with an ICMP error cannot:
// see [liveness.Answer].
func seekAnswer(ctx context.Context, targets []target, window time.Duration) (answer, error) {
	for len(targets) > 0 {
		a, err := liveness.Probe(ctx, slices.Repeat(targets, 2), callSpacing, window)
		if !a.Rejected {
			return a, err
		}
		targets = slices.DeleteFunc(slices.Clone(targets), func(t target) bool { return t == a.From })
	}
	return answer{}, liveness.ErrSilent
}

// dueCalls begins the calls that are due, and says when the next is.
func (l *ledger) dueCalls(now time.Time) (due []*peer, next time.Time) {
	addresses := 0
	for _, p := range l.peers {
		switch {
		case !p.active || len(p.ips) == 0 || p.calling || p.isDead:
		case !p.callAt.After(now) && addresses < batchSize:
			p.calling, p.called = true, now
			addresses += 1 + len(p.pods)
			due = append(due, p)
		case next.IsZero() || p.callAt.Before(next):
			next = p.callAt
		}
	}
	return due, next
}

func (l *ledger) callPeriod() time.Duration {
	return max(minCallPeriod, time.Duration(l.size)*callPerNode)
}

// notePods takes the pods that a census has chosen for a node.
func (l *ledger) notePods(p *peer, pods []endpoint, now time.Time) {
	if !slices.EqualFunc(p.pods, pods, sameAddr) {
		p.podlessCalls = 0
		p.callBy(now)
	}
	p.pods = pods
	if len(p.ips) == 0 {
		return // the node cannot be called, so the loss of one of these pods need not start a census
	}
	for _, pod := range pods {
		if l.chosen[pod.service] == nil {
			l.chosen[pod.service] = map[netip.Addr]bool{}
		}
		l.chosen[pod.service][pod.addr] = true
	}
}

// answeredCall makes a node known, and plans its next call.
func (l *ledger) answeredCall(p *peer, r roll, now time.Time) {
	if p.lost.After(p.called) {
		return // a check has found the node silent since it gave this answer
	}
	p.answering, p.callAt = r.answering, now.Add(l.callPeriod())
	switch {
	case !slices.EqualFunc(p.pods, r.asked, sameAddr):
		p.callAt = now // a census has chosen other pods during the call
	case len(r.answering) > 0 || len(r.asked) == 0:
		p.podlessCalls = 0
	default:
		// No pod answered. The network plugin may not have added the routes to a new node's pods yet, so call again.
		// A NetworkPolicy is the likelier cause, so the pauses grow fast: 8 s, 64 s, and then the usual period.
		p.podlessCalls++
		p.callAt = now.Add(l.backOff(1 + 3*p.podlessCalls))
	}
	p.answered(r.answer, now)
}

// missedCall records a call that the node did not answer, and plans another. The node stays known for a minute more:
// it may just have died, and only a known node is checked when a client comes.
func (l *ledger) missedCall(p *peer, now time.Time) {
	p.missedCalls++
	// The node may have a new address, which its kubelet reports only with its next status update. So its Node is fetched
	// after each missed call, for a while after it went back to unknown. Going on for ever would load the API server.
	if p.missedCalls == 1 || now.Sub(p.lost) < maxAside {
		p.refetch(now)
	}
	if p.missedCalls == 1 {
		p.firstMissed = now
		// A check has heard the node's pods but not the node. That alone may be a lost probe, or a pod that was the
		// first to answer after a pause. Since the node has missed a call too, it is behind a firewall.
		if now.Sub(p.vetoed) < maxAside {
			l.undoSweep(p.zone, now)
		}
	}
	if p.known.IsValid() && now.Sub(p.firstMissed) > maxAside/2 && !p.isDead {
		p.former, p.lost, p.known = p.known, now, target{}
	}
	p.callAt = now.Add(l.backOff(p.missedCalls))
}

// targetsOf lists where to probe a node. A ping comes first, since no Service can capture it.
func (l *ledger) targetsOf(p *peer) []target {
	return slices.DeleteFunc(targetsAt(p.ips, ping, healthPort, kubeletPort), l.captured.has)
}

// captures holds the targets that are also a Service's frontend, such as a node's address as an externalIP with
// port 10256. The proxy on that node would DNAT our probe to the Service's endpoints, so the Service's owner
// would decide whether the node answers. Such a target is not used.
type captures struct {
	byService map[model.Name][]target
	counts    map[target]int // of Services that have each; the key of a NodePort has no address
}

func (c captures) has(t target) bool {
	return c.counts[t] > 0 || c.counts[netip.AddrPortFrom(netip.Addr{}, t.Port())] > 0
}

// capture updates the captures of a Service, which is nil if it was deleted. A node that was known at a target
// that is now captured goes back to unknown. It reports whether any did.
func (l *ledger) capture(name model.Name, s *model.Service, now time.Time) (changed bool) {
	c := l.captured
	before, after := c.byService[name], capturedBy(s)
	if slices.Equal(before, after) {
		return false
	}
	for _, t := range before {
		if c.counts[t]--; c.counts[t] == 0 {
			delete(c.counts, t)
		}
	}
	for _, t := range after {
		c.counts[t]++
	}
	c.byService[name] = after
	if len(after) == 0 {
		delete(c.byService, name)
	}
	for _, p := range l.peers {
		if p.known.IsValid() && c.has(p.known) {
			l.renew(p, "a Service has taken the port at which it answered", now)
			changed = true
		}
	}
	return changed
}

// capturedBy lists the targets that a Service captures. It ignores this daemon's options, such as whether
// externalIPs are served, since the proxy on the probed node may have others.
func capturedBy(s *model.Service) (targets []target) {
	if s == nil {
		return nil
	}
	probed := func(port uint16) bool { return port == healthPort || port == kubeletPort }
	for _, port := range s.Ports {
		if port.Protocol == model.TCP && probed(port.Port) {
			targets = append(targets, targetsAt(slices.Concat(s.ExternalIPs, s.LoadBalancerIPs), port.Port)...)
		}
		if port.Protocol == model.TCP && probed(port.NodePort) {
			targets = append(targets, netip.AddrPortFrom(netip.Addr{}, port.NodePort))
		}
	}
	return targets
}
