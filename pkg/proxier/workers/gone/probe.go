package gone

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/segment"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/liveness"
)

const (
	// A round of probes from the node has nodeProbes, half pings and half SYNs. They are
	// probeSpacing apart, and the pod has until probeWindow after the first to answer one.
	nodeProbes                = 8
	probeSpacing, probeWindow = 250 * time.Millisecond, 3 * time.Second
	// flowProbes is the number of SYNs in a round of probes inside flows.
	flowProbes = 2
	// maxProbed pods are probed from the node at a time, which bounds the sockets.
	maxProbed = 64
)

// prober asks silent pods for a sign of life in two ways, since a firewall may stop either.
//
// Probes "from the node" are pings and new TCP connections, which a NetworkPolicy may drop. Probes "inside flows"
// are SYNs on the clients' open connections. A NetworkPolicy passes those, but a strict firewall may drop them.
type prober struct {
	toPods *segment.Sender

	underWay int
	results  chan probeResult
	running  sync.WaitGroup
}

type probeResult struct {
	*silence
	silent bool
}

// probe sends a pod the probes that are due. flows are those whose clients are waiting for it.
func (p *prober) probe(ctx context.Context, s *silence, flows []*watched) {
	if s.needsFlowProbes() {
		for range flowProbes {
			p.probeInside(flows[rand.N(len(flows))].Flow)
		}
		s.flowRounds++
	}
	if s.needsNodeProbes() && s.probedAt.IsZero() && p.underWay < maxProbed {
		s.probedAt = time.Now()
		p.underWay++
		endpoint := flows[0].Target
		p.running.Go(func() { p.results <- probeResult{s, ignoresNode(ctx, endpoint)} })
	}
}

// collect enters the result of each finished round from the node in its pod's silence.
func (p *prober) collect() {
	for len(p.results) > 0 {
		result := <-p.results
		result.endProbes(result.silent, time.Now())
		p.underWay--
	}
}

// probeInside sends a SYN in the client's name, which conntrack translates like the client's own segments.
// TCP answers a SYN on an open connection with an ACK, and changes nothing: https://www.rfc-editor.org/rfc/rfc5961#section-4.2.
// The rules note that ACK like any reply.
func (p *prober) probeInside(f conntrack.Flow) {
	p.toPods.Send(segment.Segment{From: f.Source, To: f.Destination, Flags: segment.SYN})
}

// ignoresNode sends one round of probes from the node, and reports whether all went unanswered. The SYNs
// go to the port that clients use, which a NetworkPolicy is the likeliest to leave open.
func ignoresNode(ctx context.Context, endpoint netip.AddrPort) bool {
	targets := []netip.AddrPort{endpoint, netip.AddrPortFrom(endpoint.Addr(), liveness.Ping)}
	_, err := liveness.Probe(ctx, slices.Repeat(targets, nodeProbes/len(targets)), probeSpacing, probeWindow)
	return slices.ContainsFunc(silentErrors, func(silent error) bool { return errors.Is(err, silent) })
}

// silentErrors count as no answer. A pod's route may go with it, or leave a blackhole route in its place,
// for which the kernel gives EINVAL. Any other failure to send a probe says nothing of the pod.
var silentErrors = []error{liveness.ErrSilent, unix.ENETUNREACH, unix.EHOSTUNREACH, unix.EINVAL}
