package deadnodes

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	// At most batchSize nodes are called, and as many checked, in batchPause. More could
	// overflow the kernel's table of neighbours, which by default has 1,024 entries.
	batchSize, batchPause = 50, 500 * time.Millisecond
	// A near node answers the first probe of a call, and so is sent no other.
	callSpacing, callWindow = 100 * time.Millisecond, 3 * time.Second
	// A node is called again after minCallPeriod, or callPerNode times the size of the cluster.
	minCallPeriod, callPerNode = 5 * time.Minute, 2 * time.Second
)

// callNodes probes the nodes that are due, to learn where they answer.
func (w *Worker) callNodes(ctx context.Context) (rest time.Duration, next time.Time) {
	w.inspect(func(l *ledger, now time.Time) {
		var due []*peer
		due, next = l.dueCalls(now)
		rest = batchPause * time.Duration(len(due)) / batchSize
		for _, p := range due {
			targets := l.targetsOf(p)
			w.running.Go(func() { w.call(ctx, p, targets) })
		}
	})
	return rest, next
}

func (w *Worker) call(ctx context.Context, p *peer, targets []target) {
	a, err := seekAnswer(ctx, targets, callWindow)
	w.update(func(l *ledger, now time.Time) {
		p.calling = false
		if err == nil && !l.captured.has(a.from) {
			l.answered(p, a, now)
		} else {
			l.missedCall(p, now)
		}
	})
	if err != nil {
		w.directory.Wake()
	}
	w.rollCall.Wake()
}

// seekAnswer finds a target that can be relied on to answer, which one that rejects cannot.
func seekAnswer(ctx context.Context, targets []target, window time.Duration) (answer, error) {
	for len(targets) > 0 {
		a, err := probe(ctx, slices.Repeat(targets, 2), callSpacing, window)
		if !a.rejected {
			return a, err
		}
		targets = slices.DeleteFunc(slices.Clone(targets), func(t target) bool { return t == a.from })
	}
	return answer{}, errSilent
}

// dueCalls begins the calls that are due, and says when the next is.
func (l *ledger) dueCalls(now time.Time) (due []*peer, next time.Time) {
	for _, p := range l.peers {
		switch {
		case !p.active || len(p.ips) == 0 || p.calling || p.outage != model.NoOutage:
		case !p.callAt.After(now) && len(due) < batchSize:
			p.calling = true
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

// missedCall leaves a node known for a while. It may just have died, with clients yet to come.
func (l *ledger) missedCall(p *peer, now time.Time) {
	if p.missedCalls++; p.missedCalls == 1 {
		p.firstMissed = now
		p.refetch(now)
	}
	if now.Sub(p.firstMissed) > maxAside/2 && p.outage == model.NoOutage {
		p.known = target{}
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
