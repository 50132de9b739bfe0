package deadnodes

import (
	"net/netip"

	"github.com/nftproxy/nftproxy/pkg/proxier/workers/liveness"
)

// A node is probed with a ping, and at the ports of the proxy's health check and of the kubelet, which firewalls
// tend to leave open within a cluster. Nothing has to listen there, since a reset is an answer too.
const ping, healthPort, kubeletPort = liveness.Ping, 10256, 10250

// target is where a probe goes: a ping if the port is [ping], and otherwise a SYN.
type target = netip.AddrPort

// answer is what a target gave.
type answer = liveness.Answer

// targetsAt lists each port at each address, in the order of the ports. Loopback, link-local and multicast
// addresses are left out, since a probe there would not reach the machine that is meant.
func targetsAt(addrs []netip.Addr, ports ...uint16) (targets []target) {
	for _, port := range ports {
		for _, addr := range addrs {
			if addr.IsGlobalUnicast() {
				targets = append(targets, netip.AddrPortFrom(addr, port))
			}
		}
	}
	return targets
}
