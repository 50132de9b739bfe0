package probe

import (
	"fmt"
	"net/netip"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// These list the possible causes of a symptom. Probes and traces share them, so that both word a fault alike.
var (
	UnreachableCauses = []string{"the pod or its node is gone", "a route or a link is missing", "a firewall that answers in this way"}
	LossCauses        = []string{"packets are lost on the way there or back", "the pod is overloaded", "a firewall that limits the rate"}
	StallCauses       = []string{"a link on the way has a smaller MTU, and no ICMP error says so", "a firewall that drops large packets"}
)

// RefusalCauses lists what can be behind [Refused]. portWorks says that another endpoint answers on that port.
func RefusalCauses(port uint16, protocol model.Protocol, portWorks bool) []string {
	causes := []string{"the process listens only on 127.0.0.1, or only in the other IP family", "the process has stopped"}
	if !portWorks {
		causes = append(causes, fmt.Sprintf("the process listens on another port than %d, which targetPort gives", port))
	}
	if protocol == model.TCP {
		return append(causes, "a firewall that rejects with a reset")
	}
	return append(causes, "a firewall in the pod")
}

// Sender words who sent an ICMP error about an endpoint. node is the node that has the sender's address, or empty.
func Sender(sender, endpoint netip.Addr, node string) string {
	switch {
	case node != "":
		return "node " + node
	case sender == endpoint:
		return "the endpoint itself"
	}
	return "the host " + sender.String()
}
