//go:build e2e

package differential

import (
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

// expected returns what kube-proxy gives on a path, changed where nftproxy differs by design.
// docs/migrating.md lists each difference.
func (w *world) expected(p path, timeout time.Duration) result {
	svc := p.service
	switch {
	case p.to.onNode() && !w.hasNodePorts(p):
		// kube-proxy answers on every address of a family that nodePortAddresses leaves out, and in iptables
		// mode rejects on every address. nftproxy gives what it gives at a port that no Service has.
		p.service = &service{id: *size + 1}

	case p.to == loadBalancerIP && p.hasPort() && svc.IPMode == "" && closesFamily(svc.SourceRanges, p.family):
		// kube-proxy admits every client of a family that the ranges leave out.
		if w.settings.mode == lab.NFTablesMode || hasEndpoints(svc, p.family) {
			return result{verdict: lab.Dropped}
		}

	case w.remotePodDialsLocal(p):
		// kube-proxy may choose an endpoint whose replies bypass this node. nftproxy chooses a local
		// one, as for an outside client.
		p.source = fromOutside
	}
	return w.theirs.connect(p, timeout)
}

// asRejection takes nftproxy's TCP reset for kube-proxy's ICMP error. Decoys answer what neither turns away.
func asRejection(v lab.Verdict) lab.Verdict {
	if v == lab.Refused {
		return lab.Rejected
	}
	return v
}

// excused reports whether two results differ only because of where a neighbour's rules stand.
func (w *world) excused(p path, our, their result) bool {
	switch {
	case p.to == loadBalancerIP && len(p.service.SourceRanges) > 0 && their.pod == captor:
		// A neighbour's rule that comes after the proxy's does not get a client round the source ranges.
		return our.verdict == lab.Dropped
	case w.remotePodDialsLocal(p) && w.neighbours.hasFirewall():
		// The reference is another client, which the firewall may treat in another way.
		return our.blocked() != their.blocked()
	}
	return false
}

func (p path) hasPort() bool {
	samePort := func(port lab.Port) bool { return port.Port == p.port.Port }
	return p.service.ClusterIP[p.family].IsValid() && slices.ContainsFunc(p.service.Ports, samePort)
}

func (w *world) remotePodDialsLocal(p path) bool {
	return p.source == fromRemotePod && w.settings.knowsRemotePods(p.family) && w.hasNodePorts(p) &&
		p.hasPort() && p.port.NodePort != 0 && p.service.ExternalLocal && hasLocalEndpoints(p.service, p.family)
}

// hasNodePorts reports whether nftproxy serves NodePorts on the path's address.
func (w *world) hasNodePorts(p path) bool {
	if len(w.settings.nodePortAddresses) == 0 {
		return w.settings.mode == lab.IPTablesMode || p.to == primaryNodeIP
	}
	to := w.ours.address(p).Addr()
	return slices.ContainsFunc(w.settings.nodePortAddresses, func(cidr string) bool {
		return netip.MustParsePrefix(cidr).Contains(to)
	})
}

func (s settings) knowsRemotePods(f lab.Family) bool {
	return len(s.detector) > 0 && strings.Contains(s.detector[0], lab.ClusterCIDR[f].String())
}

func usableEndpoints(s *service, f lab.Family) []lab.Endpoint {
	return slices.DeleteFunc(slices.Concat(s.Endpoints, s.second), func(e lab.Endpoint) bool {
		return !e.IP[f].IsValid() || e.State != lab.Ready && e.State != lab.Draining
	})
}

func hasEndpoints(s *service, f lab.Family) bool { return len(usableEndpoints(s, f)) > 0 }

func hasLocalEndpoints(s *service, f lab.Family) bool {
	return slices.ContainsFunc(usableEndpoints(s, f), func(e lab.Endpoint) bool { return e.Node == thisNode })
}

func closesFamily(ranges []string, f lab.Family) bool {
	return lacksFamily(ranges, f) && !slices.ContainsFunc(ranges, admitsAll)
}

// lacksFamily reports whether there are CIDRs, all of the other family.
func lacksFamily(cidrs []string, f lab.Family) bool {
	return len(cidrs) > 0 && !slices.ContainsFunc(cidrs, func(cidr string) bool { return lab.FamilyOf(netip.MustParsePrefix(cidr).Addr()) == f })
}

func admitsAll(cidr string) bool { return netip.MustParsePrefix(cidr).Bits() == 0 }
