// Package probe connects from this node straight to an endpoint, bypassing the Service's address, and reports what
// comes back.
//
// A probe must not look like a request to an application. A TCP server gets connections without data, a DNS server gets
// two queries, and any other UDP server gets an empty datagram.
package probe

import (
	"context"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// timeout is how long a probe waits for an answer. The kernel repeats a lost SYN after one second, so it gets two
// tries.
const timeout = 2 * time.Second

// Outcome is what came back.
type Outcome string

// The outcomes.
const (
	Answered    Outcome = "answered"
	Refused     Outcome = "refused"  // the answer was that of a closed port
	Rejected    Outcome = "rejected" // with an ICMP error that only a firewall sends
	Silent      Outcome = "silent"
	NoRoute     Outcome = "no-route"    // this node has none
	Unreachable Outcome = "unreachable" // the next hop is down, or a router said so
)

// Question says what to probe.
type Question struct {
	To       netip.AddrPort
	Protocol model.Protocol
	// DNS is set if a UDP endpoint should answer queries.
	DNS bool
	// Thorough makes a dozen connections to a TCP endpoint instead of one, to test for packet loss and for a wrong MTU.
	Thorough bool
}

// Result is what a probe found. It is zero if nothing was learnt, as when a UDP endpoint stays silent.
type Result struct {
	Probe Outcome `json:"probe,omitempty"`
	// By is the sender of an ICMP error.
	By netip.Addr `json:"by,omitzero"`
	// Attempts counts the connections to a TCP endpoint that answers. Repeats counts those whose first SYN got no
	// answer.
	Attempts int `json:"attempts,omitempty"`
	Repeats  int `json:"repeats,omitempty"`
	// PacketSize is the size of the IP packets with which the MTU was tested. It is zero if the test proved nothing.
	// Stalls is set if those packets are lost, while small ones arrive.
	PacketSize int  `json:"packetSize,omitempty"`
	Stalls     bool `json:"stalls,omitempty"`
	// DNS is set if DNS queries were sent. If the server answered any, Unresolved describes each query that got
	// SERVFAIL or no answer.
	DNS        bool     `json:"dns,omitempty"`
	Unresolved []string `json:"unresolved,omitempty"`
}

func (r Result) String() string {
	words := []string{string(r.Probe)}
	if r.By.IsValid() {
		words[0] += " by " + r.By.String()
	}
	if r.Repeats > 0 {
		words = append(words, fmt.Sprintf("%d of %d repeated", r.Repeats, r.Attempts))
	}
	if r.Stalls {
		words = append(words, "but not large segments")
	}
	return strings.Join(append(words, r.Unresolved...), ", ")
}

// Run probes one endpoint. It takes up to about four seconds.
func Run(ctx context.Context, q Question) (r Result) {
	route := host.RouteTo(q.To.Addr())
	switch {
	case route.Err != nil:
		return Result{Probe: NoRoute}
	case q.Protocol == model.TCP:
		r = probeTCP(ctx, q.To, q.Thorough && !route.Local)
	case q.DNS:
		r = probeDNS(ctx, q.To)
	default:
		r = probeUDP(ctx, q.To)
	}
	// The probe made the kernel resolve the next hop. If that failed, the silence says nothing about the endpoint.
	if (r.Probe == Silent || r.Probe == "") && host.RouteTo(q.To.Addr()).Unresolved {
		r.Probe = Unreachable
	}
	return r
}
