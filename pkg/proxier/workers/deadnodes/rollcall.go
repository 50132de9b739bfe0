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
	// About batchSize addresses are called, and as many nodes checked, in batchPause. More could
	// overflow the kernel's table of neighbours, which by default has 1,024 entries.
	batchSize, batchPause = 50, 500 * time.Millisecond
	// A near node answers the first probe of a call, and so is sent no other.
	callSpacing, callWindow = 100 * time.Millisecond, 3 * time.Second
	// A node is called again after minCallPeriod, or callPerNode times the size of the cluster.
	minCallPeriod, callPerNode = 5 * time.Minute, 2 * time.Second
	// A node that keeps being suspected is called after the time of recallChecks checks.
	recallChecks = 5
)

// callNodes probes the nodes that are due, to learn where they answer.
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
	asked, answering []endpoint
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

func callNode(ctx context.Context, targets []target, pods []endpoint) (r roll, err error) {
	if r.answer, err = seekAnswer(ctx, targets, callWindow); err != nil {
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
		// Had the node just died, we would unlearn its pods when we need them most.
		_, err = seekAnswer(ctx, targets, callWindow)
	}
	return r, err
}

// podTargets leaves out the ports at which pods serve, so that no application sees a probe.
func podTargets(pods []endpoint) []target {
	var addrs []netip.Addr
	for _, pod := range pods {
		addrs = append(addrs, pod.addr)
	}
	return targetsAt(addrs, ping, healthPort)
}

// seekAnswer finds a target that can be relied on to answer, which one that rejects cannot.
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
		return // it is not called, so a change of its pods is worth no census
	}
	for _, pod := range pods {
		if l.chosen[pod.service] == nil {
			l.chosen[pod.service] = map[netip.Addr]bool{}
		}
		l.chosen[pod.service][pod.addr] = true
	}
}

func (l *ledger) answeredCall(p *peer, r roll, now time.Time) {
	if p.lost.After(p.called) {
		return // a check has found the node silent since it gave this answer
	}
	p.answering, p.callAt = r.answering, now.Add(l.callPeriod())
	switch {
	case !slices.EqualFunc(p.pods, r.asked, sameAddr):
		p.callAt = now
	case len(r.answering) > 0 || len(r.asked) == 0:
		p.podlessCalls = 0
	default:
		// The routes to a new node's pods may be late. A policy is likelier, so back off fast.
		p.podlessCalls++
		p.callAt = now.Add(l.backOff(1 + 3*p.podlessCalls))
	}
	p.answered(r.answer, now)
}

// missedCall leaves a node known for a while. It may just have died, with clients yet to come.
func (l *ledger) missedCall(p *peer, now time.Time) {
	p.missedCalls++
	// The node may have a new address, which its kubelet reports only with its next status update. So the Node is
	// fetched again for a while after the node was lost. Behind a firewall, doing so for ever would load the API server.
	if p.missedCalls == 1 || now.Sub(p.lost) < maxAside {
		p.refetch(now)
	}
	if p.missedCalls == 1 {
		p.firstMissed = now
		// One veto may be a lost probe, or a pod that was the first to answer after a pause.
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

// captures holds the probed ports that are also a Service's. The proxy of the
// probed node would send a probe there to the Service's endpoints, so the
// Service's owner would decide whether that node answers.
type captures struct {
	byService map[model.Name][]target
	counts    map[target]int // a NodePort has no address
}

func (c captures) has(t target) bool {
	return c.counts[t] > 0 || c.counts[netip.AddrPortFrom(netip.Addr{}, t.Port())] > 0
}

// capture takes a Service as it is now, or nil. It reports whether any node must be called anew.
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
	if c.byService[name] = after; len(after) == 0 {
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

// capturedBy goes by the Service alone, since another node may be configured otherwise than this one.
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
