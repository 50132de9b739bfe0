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
	proxied := svc.ClusterIP[p.family].IsValid() && slices.ContainsFunc(svc.Ports, func(port lab.Port) bool {
		return port.Port == p.port.Port
	})
	switch {
	case p.to.onNode() && lacksFamily(w.settings.nodePortAddresses, p.family):
		// kube-proxy answers on every address of a family that the list leaves out. nftproxy has no
		// NodePorts there, so it gives what kube-proxy gives at a port that no Service has.
		p.service = &service{id: *size + 1}

	case p.to == loadBalancerIP && proxied && svc.IPMode == "" && closesFamily(svc.SourceRanges, p.family):
		// kube-proxy admits every client of a family that the ranges leave out.
		if w.settings.mode == lab.NFTablesMode || hasEndpoints(svc, p.family) {
			return result{verdict: lab.Dropped}
		}

	case p.source == fromRemotePod && proxied && svc.ExternalLocal && w.settings.knowsRemotePods(p.family):
		// kube-proxy may choose an endpoint whose replies bypass this node. nftproxy chooses a local
		// one, as for an outside client, or else masquerades, as for the node.
		if w.servesNodePort(p) && hasEndpoints(svc, p.family) {
			p.source = fromNode
			if hasLocalEndpoints(svc, p.family) {
				p.source = fromOutside
			}
		}
	}
	return w.theirs.connect(p, timeout)
}

// excused reports whether two results differ only in the order of nftproxy's rules and a neighbour's.
func (w *world) excused(p path, our, their result) bool {
	// Source ranges apply before any DNAT, so a neighbour's rule does not get round them.
	restricted := p.to == loadBalancerIP && len(p.service.SourceRanges) > 0
	if restricted && our.verdict == lab.Dropped && their.pod == captor {
		return true
	}
	// A firewall in front of kube-proxy's chains decides whether a blocked client is told.
	return w.neighbours.firewallInFront() && our.blocked() && their.blocked()
}

func (w *world) servesNodePort(p path) bool {
	to := w.ours.address(p).Addr()
	covers := func(cidr string) bool { return netip.MustParsePrefix(cidr).Contains(to) }
	switch cidrs := w.settings.nodePortAddresses; {
	case p.port.NodePort == 0:
		return false
	case len(cidrs) > 0:
		return slices.ContainsFunc(cidrs, covers)
	}
	return w.settings.mode == lab.IPTablesMode || p.to == primaryNodeIP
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
