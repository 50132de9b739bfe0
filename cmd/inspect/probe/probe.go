// Package probe finds out what becomes of connections from this node straight to an endpoint.
//
// No application is sent any data, but for an empty datagram, or queries to a DNS server.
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

// timeout leaves time to repeat a lost SYN once.
const timeout = 2 * time.Second

// Outcome is what came back.
type Outcome string

// The outcomes.
const (
	Answered    Outcome = "answered"
	Refused     Outcome = "refused"  // as by a closed port
	Rejected    Outcome = "rejected" // as only a firewall does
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
	// Thorough gives a TCP endpoint a dozen connections, which test for loss and for the MTU.
	Thorough bool
}

// Result is zero if nothing was learnt, as from a UDP endpoint that stays silent.
type Result struct {
	Probe Outcome `json:"probe,omitempty"`
	// By is the sender of an ICMP error.
	By netip.Addr `json:"by,omitzero"`
	// Of the Attempts at an endpoint that answers, Repeats got no answer the first time.
	Attempts int `json:"attempts,omitempty"`
	Repeats  int `json:"repeats,omitempty"`
	// PacketSize is that of the large segments, if they had a result. Stalls is set if only small ones arrive.
	PacketSize int  `json:"packetSize,omitempty"`
	Stalls     bool `json:"stalls,omitempty"`
	// DNS is set if queries were sent. Unresolved words those that a server which answers has failed.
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

// Run takes up to about four seconds.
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
	if (r.Probe == Silent || r.Probe == "") && host.RouteTo(q.To.Addr()).Unresolved {
		r.Probe = Unreachable
	}
	return r
}
