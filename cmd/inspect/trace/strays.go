package trace

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/cmd/inspect/journey"
	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// minStrays is how many invalid packets must be dropped between one client and server before they are reported. A
// single one may just have been late.
const minStrays = 2

// strays reports the packets that conntrack found invalid and that were then dropped, grouped by client, server and
// direction. It leaves out those that have nothing to do with the query.
func (j judge) strays(packets []*packet, q Query) (paths []journey.Path) {
	type way struct {
		client  netip.Addr
		server  netip.AddrPort
		isReply bool
	}
	index := map[way]int{}
	for _, p := range packets {
		h := p.first
		// An invalid packet has no conntrack entry to tell its direction. An invalid SYN is taken for a SYN-ACK, since
		// a plain SYN would have made an entry. For other packets, guess that the lower port is the server's.
		isReply := h.flags&tcpSYN != 0 || h.source.Port() < h.destination.Port()
		if isReply {
			h.source, h.destination = h.destination, h.source
		}
		if !p.invalid || p.arrived() || !j.concerns(q, h) {
			continue
		}
		key := way{h.source.Addr(), h.destination, isReply}
		if _, seen := index[key]; !seen {
			index[key] = len(paths)
			paths = append(paths, journey.Path{Client: key.client, Destination: key.server, Protocol: model.TCP, Result: j.stray(p, isReply)})
		}
		paths[index[key]].Count++
	}
	return slices.DeleteFunc(paths, func(p journey.Path) bool { return p.Count < minStrays })
}

// concerns reports whether a request goes to the target, or to one of its endpoints.
func (j judge) concerns(q Query, request header) bool {
	if len(q.From) > 0 && !slices.Contains(q.From, request.source.Addr()) {
		return false
	}
	for _, account := range j.daemon.Accounts {
		if _, isEndpoint := account.Endpoints[request.destination]; isEndpoint {
			return true
		}
	}
	return len(q.Frontends) == 0 || q.isRequest(request)
}

func (j judge) stray(p *packet, isReply bool) journey.Result {
	from, to := p.first.source.Addr(), p.first.destination.Addr()
	r := j.stop(p, Account{})
	if ours := j.invalidRule[model.FamilyOf(from)]; ours != nil {
		traced := r.Rule != nil && r.Rule.Handle == ours.Handle && r.Rule.Chain == ours.Chain.Name
		// The kernel does not trace legacy iptables. But our rule there drops every invalid packet that is forwarded.
		inferred := r.Rule == nil && ours.Chain.Table.Legacy && p.reached == forward
		if traced || inferred {
			r = blame(journey.OneWay, "dropped by the proxy's own rule, %s", *ours)
		}
	}
	what := "requests"
	if isReply {
		what = "replies"
	}
	r.Outcome = journey.OneWay
	r.Summary = fmt.Sprintf("%s from %s come in on %s, are invalid to conntrack, and are %s", what, from, p.cameIn(), r.Summary)
	r.Causes = []string{
		fmt.Sprintf("most likely an asymmetric route: %s reaches %s by way of this node, and the other direction goes another way", from, to),
		"conntrack has lost the connection's entry",
	}
	if p.first.flags&tcpSYN == 0 {
		r.Causes = append(r.Causes, "the packets are outside TCP's window, which conntrack.tcpBeLiberal allows")
	}
	sendersNode := fmt.Sprintf("$(kubectl get pods -A --field-selector status.podIP=%s -o 'jsonpath={.items[0].spec.nodeName}')", from)
	r.Fix = screen.OnNode(sendersNode, "ip route get "+to.String())
	return r
}
