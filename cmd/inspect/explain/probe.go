package explain

import (
	"context"
	"net/netip"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/nftproxy/nftproxy/cmd/inspect/probe"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	// maxProbes and concurrentProbes keep a command to about ten seconds.
	maxProbes, concurrentProbes = 1024, 256
	// maxThorough bounds the endpoints that get more than one connection.
	maxThorough = 16
	dnsPort     = 53
)

// NodeFinder returns the Node of a name, or nil.
type NodeFinder func(name string) *model.Node

// Sender names the node that sent an ICMP error about an endpoint. It recognises this node and the endpoint's node, and
// returns "" for any other sender.
func (find NodeFinder) Sender(from, endpoint netip.Addr, endpointNode, thisNode string) (node string) {
	switch {
	case !from.IsValid():
		return ""
	case host.RouteTo(from).Local:
		return thisNode
	case endpointNode == "":
		return ""
	}
	// The node may have sent the error from an overlay's device, such as flannel.1, whose address is in its pod CIDR.
	inPodCIDR := func(p netip.Prefix) bool { return from != endpoint && p.Contains(from) }
	if n := find(endpointNode); n != nil && (slices.Contains(n.IPs, from) || slices.ContainsFunc(n.PodCIDRs, inPodCIDR)) {
		return endpointNode
	}
	return ""
}

// Probe connects to the TCP and UDP endpoints that are used, or set aside.
func (r *Report) Probe(ctx context.Context, nodes NodeFinder) {
	var chosen []*Traffic
	questions := map[*Traffic]probe.Question{}
	for i := range r.Services {
		s := &r.Services[i]
		s.probed = true
		pools := s.poolTraffic()
		for _, pool := range s.Pools {
			for _, t := range pools[pool.Name] {
				switch _, known := questions[t]; {
				case known:
				case t.Protocol == model.SCTP:
					s.note("SCTP endpoints are not probed")
				case len(chosen) == maxProbes:
					s.note("only the first %d endpoints were probed", maxProbes)
				default:
					chosen = append(chosen, t)
					isDNS := t.Address.Port() == dnsPort || s.servesOn(pool, dnsPort)
					questions[t] = probe.Question{To: t.Address, Protocol: t.Protocol, DNS: isDNS}
				}
			}
		}
	}
	thorough := sampleNodes(chosen)
	var probes errgroup.Group
	probes.SetLimit(concurrentProbes)
	for _, t := range chosen {
		q := questions[t]
		q.Thorough = thorough[t]
		probes.Go(func() error {
			t.Result = probe.Run(ctx, q)
			return nil
		})
	}
	_ = probes.Wait() // none fails
	for _, t := range chosen {
		t.ByNode = nodes.Sender(t.By, t.Address.Addr(), t.Node, r.Node)
	}
}

// servesOn reports whether clients reach a pool through a port number.
func (s *Service) servesOn(pool Pool, port uint16) bool {
	return slices.ContainsFunc(s.Addresses, func(a Address) bool {
		return a.Port == port && slices.ContainsFunc(a.Paths, func(p Path) bool { return p.Pool == pool.Name })
	})
}

// sampleNodes chooses the TCP endpoints for thorough probes. Packet loss and a wrong MTU usually affect all pods of a
// node alike, so it takes one endpoint from each node before it takes a second from any.
func sampleNodes(all []*Traffic) map[*Traffic]bool {
	sample, nodes := map[*Traffic]bool{}, map[string]bool{}
	for _, secondTurn := range []bool{false, true} {
		for _, t := range all {
			if t.Protocol == model.TCP && len(sample) < maxThorough && (secondTurn || !nodes[t.Node]) {
				sample[t], nodes[t.Node] = true, true
			}
		}
	}
	return sample
}
