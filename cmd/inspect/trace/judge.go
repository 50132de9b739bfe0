package trace

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/foreign"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
)

// judge says what became of connections. What it knows of the node is read when the trace has ended.
type judge struct {
	daemon  Daemon
	rule    func(step) foreign.Rule
	routeTo func(netip.Addr) host.Route

	forwards model.PerFamily[bool]
	// legacy lists the chains of legacy iptables that have rules. Nothing traces those.
	legacy model.PerFamily[[]foreign.BaseChain]
	// clashed reports whether conntrack failed to insert a request's flow.
	clashed func(header) bool
	// tableFull is set if conntrack dropped packets for want of room.
	tableFull bool
}

func frontendOf(h header) model.Frontend { return model.FrontendAt(h.destination, h.protocol) }

func (j judge) path(c *connection) Path {
	first, last := c.request.first, c.request.last
	account := j.daemon.account(frontendOf(first))
	p := Path{
		Count: 1, Client: first.source.Addr(), Service: account.Service,
		Destination: first.destination, Protocol: first.protocol,
		Masqueraded: last.source.Addr() != first.source.Addr(),
	}
	info, isEndpoint := account.Endpoints[last.destination]
	p.Pod, p.Node = info.Pod, info.Node
	if last.destination != first.destination {
		p.Endpoint = last.destination
	}
	p.Result = j.diversion(c.request, account, isEndpoint)
	switch {
	case p.Outcome != "":
	case !c.request.arrived():
		p.Result = j.stop(c.request, account)
	case c.reply == nil:
		p.Result = j.silence(c.request, info)
	default:
		p.Result = j.answer(c)
	}
	return p
}

func isOurs(s step) bool { return rule.TableName(s.chain.Table.Name).Ours() }

// refusesForUs reports whether a step is in the chain of iptables that carries out our refusals.
func refusesForUs(s step) bool { return s.chain.Name == firewall.RefusalChain }

// diversion gives the zero Result unless the request was kept from the proxy's translation.
func (j judge) diversion(request *packet, account Account, isEndpoint bool) Result {
	by, translated := request.translator, request.last.destination != request.first.destination
	family := model.FamilyOf(request.first.source.Addr())
	switch {
	case account.Service == model.Name{}, translated && isOurs(by) && by.handle != 0:
		return Result{}
	case translated && by.handle != 0 && by.verdict == netfilter.VerdictAccept:
		return blame(Diverted, "translated to "+request.last.destination.String()+" by %s", j.rule(by))
	case isEndpoint || !translated && (!request.arrived() || !account.Translated):
		return Result{}
	}
	for _, s := range request.steps {
		if r := j.rule(s); r.Action == foreign.NoTrack {
			return blame(Diverted, "hidden from conntrack, and so from nftproxy, by %s", r)
		}
	}
	what := "not translated"
	if translated {
		what = "translated to " + request.last.destination.String() + ", but by no nftables rule"
	}
	fix := "conntrack -L -d " + request.first.destination.Addr().String() + " shows its flow, which may be older than the rules"
	if suspects, commands := j.legacyAt(family, request.entered); suspects != "" {
		what, fix = what+"; the likely cause is "+suspects, commands
	}
	return Result{Outcome: Diverted, Summary: what, Fix: fix}
}

// legacyAt names the chains of legacy iptables at a checkpoint's hook, and how to find the rule in them.
func (j judge) legacyAt(family model.Family, point checkpoint) (suspects, fix string) {
	var names, commands []string
	for _, c := range j.legacy[family] {
		if hooks[c.Point][0] == point {
			names, commands = append(names, c.String()), append(commands, c.ListCommand())
		}
	}
	return strings.Join(names, ", or "), "watch the rules' counters with " + strings.Join(commands, "; ")
}

func blame(outcome Outcome, format string, r foreign.Rule) Result {
	return Result{
		Outcome: outcome,
		Summary: fmt.Sprintf(format, r),
		Fix:     "change that rule, or the program that keeps it; " + r.Chain.ListCommand() + " shows it",
		Rule:    &Rule{Table: r.Chain.Table.String(), Chain: r.Chain.Name, Handle: r.Handle, Text: r.Text},
	}
}

// stop says what ended a packet that did not get through the node.
func (j judge) stop(p *packet, account Account) Result {
	if len(p.steps) == p.sincePoint {
		return j.infer(p)
	}
	const verdictMask = 0xff // the rest is a queue's number, or an errno
	s := p.steps[len(p.steps)-1]
	switch verdict := s.verdict & verdictMask; {
	case verdict == netfilter.VerdictDrop && (isOurs(s) || s.chain.Name == firewall.MasqueradeChain) && p.reached == postrouting:
		return Result{
			Outcome: Lost,
			Summary: "masquerading failed",
			Fix:     "check that the outgoing interface has an address of that IP family",
		}
	case verdict == netfilter.VerdictDrop && (isOurs(s) || refusesForUs(s)) && j.daemon.Node != "": // or the rule is kube-proxy's
		return Result{Outcome: Dropped, Summary: "stopped by nftproxy", ours: s}
	case verdict == netfilter.VerdictDrop && j.rule(s).Action == foreign.Reject:
		return blame(Dropped, "rejected by %s", j.rule(s))
	case verdict == netfilter.VerdictDrop:
		return blame(Dropped, "dropped by %s", j.rule(s))
	case verdict == netfilter.VerdictQueue || verdict == netfilter.VerdictStolen:
		return blame(Dropped, "handed to another program, which did not pass it on, by %s", j.rule(s))
	case verdict == netfilter.VerdictAccept && isOurs(s) && s.handle != 0 && p.reached == output:
		// The kernel routes the node's own packet anew straight after DNAT, before any chain sees the endpoint.
		var unrouted []string
		for e := range account.Endpoints {
			if e.Addr().Is4() == p.last.source.Addr().Is4() && j.routeTo(e.Addr()).Err != nil {
				unrouted = append(unrouted, e.Addr().String())
			}
		}
		if len(unrouted) > 0 {
			return j.noRoute(netip.MustParseAddr(slices.Min(unrouted)))
		}
	}
	return j.infer(p)
}

func (j judge) noRoute(to netip.Addr) Result {
	return Result{
		Outcome: NoRoute,
		Summary: fmt.Sprintf("this node has no route to %s (%v)", to, j.routeTo(to).Err),
		Fix:     "the network plugin keeps these routes; check its pod on this node, and ip route get " + to.String(),
	}
}

// infer names what can drop a packet after its last checkpoint without nftables' knowing.
func (j judge) infer(p *packet) Result {
	to := p.last.destination.Addr()
	family := model.FamilyOf(to)
	switch {
	case p.reached == preroutingEnd && !j.forwards[family] && !j.routeTo(to).Local:
		return Result{
			Outcome: NoRoute,
			Summary: fmt.Sprintf("this node does not forward %s", family),
			Fix:     "see nftproxy doctor",
		}
	case (p.reached == preroutingEnd || p.reached == output) && j.routeTo(to).Err != nil:
		return j.noRoute(to)
	case p.reached == preroutingEnd:
		return Result{
			Outcome: Lost,
			Summary: "dropped by routing: by the reverse path filter, a policy route or its TTL",
			Fix: fmt.Sprintf("ip route get %s from %s iif INTERFACE shows the route that it takes",
				to, p.last.source.Addr()),
		}
	case j.tableFull && (p.reached == prerouting || p.reached == output):
		return Result{Outcome: Lost, Summary: "dropped by conntrack, whose table is full", Fix: "raise conntrack.maxPerCore"}
	}
	hook := strings.TrimSuffix(string(p.reached), "-end")
	if suspects, fix := j.legacyAt(family, p.reached); suspects != "" {
		return Result{Outcome: Dropped, Summary: "dropped by no nftables rule; the likely cause is " + suspects, Fix: fix}
	}
	return Result{
		Outcome: Lost,
		Summary: fmt.Sprintf("last seen at the %s hook, where no nftables rule dropped it", hook),
		Fix:     "look for IPVS, IPsec policies, eBPF programs or a security module",
	}
}

// silence is for a request that got through, and had no reply.
func (j judge) silence(request *packet, info model.EndpointInfo) Result {
	to := request.last.destination.Addr()
	route := j.routeTo(to)
	switch {
	case request.last.source != request.first.source && j.clashed(request.first):
		return Result{
			Outcome: Lost,
			Summary: fmt.Sprintf("masquerading found no free source port on %s, and conntrack dropped it (insert_failed)",
				request.last.source.Addr()),
			Fix: "add endpoints, reuse connections, or avoid masquerading with externalTrafficPolicy: Local",
		}
	case request.reached == inputEnd:
		return Result{
			Outcome: Unanswered,
			Summary: "delivered to this node's own sockets, and none replied",
			Fix:     "check the process on that port",
		}
	case route.Unresolved:
		return j.deadHop(route, to, info)
	case route.Default && info.Pod != "":
		return Result{
			Outcome: Unanswered,
			Summary: fmt.Sprintf("left by %s, and nothing came back; only the default route covers %s", route, to),
			Fix:     "unless that gateway routes to pods, a route is missing: check the network plugin's pod on this node",
		}
	case route.Gateway.IsValid() || info.Node != "" && info.Node != j.daemon.Node:
		return Result{
			Outcome: Unanswered,
			Summary: fmt.Sprintf("left by %s, and nothing came back", route),
			Fix: fmt.Sprintf("run nftproxy trace %s on %s; if that sees nothing, the node or the network between is at fault",
				request.last.destination, nodeOf(info)),
		}
	}
	return Result{
		Outcome: Unanswered,
		Summary: fmt.Sprintf("left by %s, and nothing came back", route),
		Fix:     "check the pod: it may hang, filter packets itself, or have no route back",
	}
}

func nodeOf(info model.EndpointInfo) string {
	if info.Node == "" {
		return "the endpoint's node"
	}
	return "node " + info.Node
}

func (j judge) deadHop(route host.Route, to netip.Addr, info model.EndpointInfo) Result {
	suspect := nodeOf(info)
	if route.Gateway.IsValid() {
		to = route.Gateway
	} else if info.Node == "" || info.Node == j.daemon.Node {
		suspect = "the pod"
	}
	return Result{
		Outcome: NoRoute,
		Summary: fmt.Sprintf("the next hop, %s on %s, is down: it does not answer ARP or neighbour discovery",
			to, route.Interface),
		Fix: "check that " + suspect + " is up, and the link to it",
	}
}

func (j judge) answer(c *connection) Result {
	reply, endpoint := c.reply.first, c.request.last.destination
	switch {
	case reply.refusal:
		return Result{
			Outcome: Refused,
			Summary: fmt.Sprintf("refused by %s: nothing listens on port %d there", endpoint.Addr(), endpoint.Port()),
			Fix:     "check the Service's targetPort, and that the process listens on the pod's address",
		}
	case reply.isError && j.routeTo(reply.source.Addr()).Local:
		// After a packet has left, the node complains only of a next hop that is down.
		info := j.daemon.account(frontendOf(c.request.first)).Endpoints[endpoint]
		return j.deadHop(j.routeTo(endpoint.Addr()), endpoint.Addr(), info)
	case reply.isError:
		return Result{
			Outcome: NoRoute,
			Summary: fmt.Sprintf("%s reports that %s is unreachable or forbidden", reply.source.Addr(), endpoint.Addr()),
			Fix:     "check the routes and the firewall of " + reply.source.Addr().String(),
		}
	case !c.reply.arrived():
		r := j.stop(c.reply, Account{})
		r.Outcome, r.Summary, r.ours = ReplyDropped, "answered, but the reply got no further: "+r.Summary, step{}
		return r
	}
	return Result{Outcome: Answered, Summary: "answered"}
}
