//go:build e2e

package differential

import (
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/test/lab"
)

// onPurpose returns the one result that nftproxy must give where it differs from
// kube-proxy by design, as docs/migrating.md lists.
func onPurpose(s settings, p path) (result, bool) {
	svc := p.service
	switch {
	case p.to.onNode() && lacksFamily(s.nodePortAddresses, p.family):
		// kube-proxy answers on every address of a family that the list leaves out.
		return result{verdict: lab.Answered, pod: decoy}, true
	case p.to == loadBalancerIP && lacksFamily(svc.SourceRanges, p.family) && !slices.ContainsFunc(svc.SourceRanges, admitsAll):
		// kube-proxy admits every client of a family that the ranges leave out.
		proxied := svc.ClusterIP[p.family].IsValid() && svc.IPMode == "" && slices.Contains(svc.Ports, p.port)
		return result{verdict: lab.Dropped}, proxied
	}
	return result{}, false
}

// lacksFamily reports whether there are CIDRs, all of the other family.
func lacksFamily(cidrs []string, f lab.Family) bool {
	return len(cidrs) > 0 && !slices.ContainsFunc(cidrs, func(cidr string) bool { return lab.FamilyOf(netip.MustParsePrefix(cidr).Addr()) == f })
}

func admitsAll(cidr string) bool { return netip.MustParsePrefix(cidr).Bits() == 0 }
