package lab

import (
	"fmt"
	"net/netip"
	"strings"
)

// CNITable stands in for a network plugin, whose rules keep conntrack and NAT working while a proxy's are away.
const CNITable = `table inet cni {
	chain forward { type filter hook forward priority 10; ct state invalid counter; }
	chain postrouting { type nat hook postrouting priority 110; }
}
`

// TrackConnections loads [CNITable].
func (r *Rig) TrackConnections() {
	r.Helper()
	r.Node.NFT(CNITable)
}

// Flows counts the node's conntrack entries to an address.
func (r *Rig) Flows(protocol Protocol, to netip.AddrPort) int {
	r.Helper()
	dump := r.Node.Run(Tool(r, "conntrack"), "--dump", "--proto", strings.ToLower(string(protocol)),
		"--orig-dst", to.Addr().String(), "--orig-port-dst", fmt.Sprint(to.Port()))
	return strings.Count(dump, "\n")
}

// AwaitFlows waits until the node has so many conntrack entries to an address.
func (r *Rig) AwaitFlows(protocol Protocol, to netip.AddrPort, want int) {
	r.Helper()
	Eventually(r, fmt.Sprint("the flows to ", to), func() error {
		if got := r.Flows(protocol, to); got != want {
			return fmt.Errorf("%d, want %d", got, want)
		}
		return nil
	})
}
