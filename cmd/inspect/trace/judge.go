package trace

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/cmd/inspect/journey"
	"github.com/nftproxy/nftproxy/cmd/inspect/probe"
	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/foreign"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
)

// judge says what became of the traced connections. It reads rules, routes and sysctls after the trace has ended, and
// so takes them to be as they were during it.
type judge struct {
	daemon  Daemon
	rule    func(step) foreign.Rule
	routeTo func(netip.Addr) host.Route

	forwards model.PerFamily[bool]
	// legacy lists the base chains of legacy iptables that have rules. Those send no trace events.
	legacy model.PerFamily[[]foreign.BaseChain]
	// clashed reports whether conntrack dropped a request because its entry clashed with another: see readConntrack.
	clashed func(header) bool
	// reasons caches the daemon's answers on why nftproxy's rules stopped connections to a destination.
	reasons map[refusal]string
	// invalidRule is the rule in KUBE-FORWARD that drops invalid packets, or nil if a family has none.
	invalidRule model.PerFamily[*foreign.Rule]
	// tableFull is set if conntrack dropped packets for want of room.
	tableFull bool
}

// refusal is a rule of nftproxy, and a destination to which it stopped connections.
type refusal struct {
	rule step
	to   model.Frontend
}

func frontendOf(h header) model.Frontend { return model.FrontendAt(h.destination, h.protocol) }

// path judges one connection by its request and its first reply.
func (j judge) path(c *connection) journey.Path {
	first, last := c.request.first, c.request.last
	account := j.daemon.account(frontendOf(first))
	p := journey.Path{
		Count: 1, Client: first.source.Addr(), Service: account.Service,
		Destination: first.destination, Protocol: first.protocol,
		Masqueraded: last.source.Addr() != first.source.Addr(),
	}
	info, isEndpoint := account.Endpoints[last.destination]
	p.Pod, p.Node = info.Pod, info.Node
	if last.destination != first.destination {
		p.Endpoint = last.destination
	}
	if c.request.reached == postroutingEnd {
		p.Source = last.source.Addr()
	}
	if c.reply != nil && c.reply.reached == postroutingEnd {
		p.ReplyHop = j.routeTo(c.reply.last.destination.Addr()).Gateway
	}
	p.Result = j.diversion(c.request, account, isEndpoint)
	switch {
	case p.Outcome != "":
	case !c.request.arrived():
		p.Result = j.stop(c.request, account)
	case c.reply == nil:
		p.Result = j.silence(c.request, account, info)
	default:
		p.Result = j.answer(c, account, info)
	}
	return p
}

func isOurs(s step) bool { return rule.TableName(s.chain.Table.Name).Ours() }

// diversion finds out whether another program kept a request for a Service from nftproxy's DNAT, by translating it
// first or by hiding it from conntrack. If not, it returns the zero Result. isEndpoint says that the request ended up
// addressed to one of the Service's endpoints.
func (j judge) diversion(request *packet, account Account, isEndpoint bool) journey.Result {
	by, translated := request.translator, request.last.destination != request.first.destination
	family := model.FamilyOf(request.first.source.Addr())
	switch {
	case account.Service == model.Name{}, translated && isOurs(by) && by.handle != 0:
		return journey.Result{}
	case translated && by.handle != 0 && by.verdict == netfilter.VerdictAccept:
		return blame(journey.Diverted, "translated to "+request.last.destination.String()+" by %s", j.rule(by))
	// The request reached a right endpoint, or it was dropped before DNAT, or nftproxy is not meant to translate it.
	case isEndpoint || !translated && (!request.arrived() || !account.Translated):
		return journey.Result{}
	}
	for _, s := range request.steps {
		if r := j.rule(s); r.Action == foreign.NoTrack {
			return blame(journey.Diverted, "hidden from conntrack, and so from nftproxy, by %s", r)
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
	return journey.Result{Outcome: journey.Diverted, Summary: what, Fix: fix}
}

// legacyAt names the chains of legacy iptables at the hook that starts with a checkpoint, and says how to find the
// guilty rule in them. suspects is empty if there are none.
func (j judge) legacyAt(family model.Family, point checkpoint) (suspects, fix string) {
	var names, commands []string
	for _, c := range j.legacy[family] {
		if hooks[c.Point][0] == point {
			names, commands = append(names, c.String()), append(commands, c.ListCommand())
		}
	}
	return strings.Join(names, ", or "), "watch the rules' counters with " + strings.Join(commands, "; ")
}

// blame returns a result that names a rule as the cause. format has one %s, for the rule.
func blame(outcome journey.Outcome, format string, r foreign.Rule) journey.Result {
	return journey.Result{
		Outcome: outcome,
		Summary: fmt.Sprintf(format, r),
		Fix:     "change that rule, or the program that keeps it; " + r.Chain.ListCommand() + " shows it",
		Rule:    &journey.Rule{Table: r.Chain.Table.String(), Chain: r.Chain.Name, Handle: r.Handle, Text: r.Text},
	}
}

// stop says what ended a packet that did not get through the node.
func (j judge) stop(p *packet, account Account) journey.Result {
	// If the packet matched no rule after its last checkpoint, something other than nftables dropped it.
	if len(p.steps) == p.sincePoint {
		return j.infer(p)
	}
	const verdictMask = 0xff // the rest is a queue's number, or an errno
	s := p.steps[len(p.steps)-1]
	verdict := s.verdict & verdictMask
	dropped := verdict == netfilter.VerdictDrop
	switch {
	// Our rules at this hook drop nothing by themselves. But masquerade drops a packet if it finds no source address.
	// See nf_nat_masquerade_ipv4 in https://github.com/torvalds/linux/blob/master/net/netfilter/nf_nat_masquerade.c.
	case dropped && (isOurs(s) || s.chain.Name == firewall.MasqueradeChain) && p.reached == postrouting:
		return journey.Result{
			Outcome: journey.Lost,
			Summary: "masquerading failed",
			Fix:     "check that the outgoing interface has an address of that IP family",
		}
	// kube-proxy uses the same names. If no daemon runs, the rule is kube-proxy's, and is blamed like any other.
	case dropped && (isOurs(s) || s.chain.Name == firewall.RefusalChain) && j.daemon.Node != "":
		return j.ownRefusal(p.first, s)
	case dropped && j.rule(s).Action == foreign.Reject:
		return blame(journey.Dropped, "rejected by %s", j.rule(s))
	case dropped:
		return blame(journey.Dropped, "dropped by %s", j.rule(s))
	case verdict == netfilter.VerdictQueue || verdict == netfilter.VerdictStolen:
		return blame(journey.Dropped, "handed to another program, which did not pass it on, by %s", j.rule(s))
	case verdict == netfilter.VerdictAccept && isOurs(s) && s.handle != 0 && p.reached == output:
		// The last step was our DNAT of a packet from the node itself. The kernel routes such a packet again straight
		// after DNAT, and drops it if there is no route. No event shows which endpoint was chosen, so look for one that
		// has no route. See nf_nat_ipv4_local_fn in
		// https://github.com/torvalds/linux/blob/master/net/netfilter/nf_nat_proto.c.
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

func (j judge) ownRefusal(request header, by step) journey.Result {
	key, client := refusal{by, frontendOf(request)}, request.source.Addr()
	if j.reasons[key] == "" {
		j.reasons[key] = j.daemon.reason(client, key.to)
	}
	return journey.Result{
		Outcome: journey.Dropped,
		Summary: "stopped by nftproxy: " + j.reasons[key],
		Fix:     fmt.Sprintf("see nftproxy explain %s --from %s", request.destination, client),
	}
}

func (j judge) noRoute(to netip.Addr) journey.Result {
	return journey.Result{
		Outcome: journey.NoRoute,
		Summary: fmt.Sprintf("this node has no route to %s (%v)", to, j.routeTo(to).Err),
		Fix:     "the network plugin keeps these routes; check its pod on this node, and ip route get " + to.String(),
	}
}

// infer names what may have dropped a packet that no nftables rule dropped. It goes by the last checkpoint. For
// example, the kernel routes a packet after the prerouting hook, so one that was last seen at the end of that hook was
// dropped by routing.
func (j judge) infer(p *packet) journey.Result {
	to := p.last.destination.Addr()
	family := model.FamilyOf(to)
	switch {
	case p.reached == preroutingEnd && !j.forwards[family] && !j.routeTo(to).Local:
		return journey.Result{
			Outcome: journey.NoRoute,
			Summary: fmt.Sprintf("this node does not forward %s", family),
			Fix:     "see nftproxy doctor",
		}
	case (p.reached == preroutingEnd || p.reached == output) && j.routeTo(to).Err != nil:
		return j.noRoute(to)
	case p.reached == preroutingEnd:
		return journey.Result{
			Outcome: journey.Lost,
			Summary: "dropped by routing",
			Causes: []string{
				"the reverse path filter, since this node would reach the sender by another interface",
				"a policy route", "a routing loop, which used up its TTL",
			},
			Fix: j.onNode(fmt.Sprintf("ip route get %s from %s iif %s", to, p.last.source.Addr(), p.cameIn())),
		}
	case j.tableFull && (p.reached == prerouting || p.reached == output):
		return journey.Result{Outcome: journey.Lost, Summary: "dropped by conntrack, whose table is full", Fix: "raise conntrack.maxPerCore"}
	}
	hook := strings.TrimSuffix(string(p.reached), "-end")
	if suspects, fix := j.legacyAt(family, p.reached); suspects != "" {
		return journey.Result{Outcome: journey.Dropped, Summary: "dropped by no nftables rule; the likely cause is " + suspects, Fix: fix}
	}
	return journey.Result{
		Outcome: journey.Lost,
		Summary: fmt.Sprintf("last seen at the %s hook, where no nftables rule dropped it", hook),
		Causes:  []string{"IPVS", "an IPsec policy", "an eBPF program", "a security module"},
		Fix:     j.onNode("nstat -as"),
	}
}

// silence judges a request that got through this node, and had no reply.
func (j judge) silence(request *packet, account Account, info model.EndpointInfo) journey.Result {
	to := request.last.destination.Addr()
	route := j.routeTo(to)
	switch {
	case request.last.source != request.first.source && j.clashed(request.first):
		return journey.Result{
			Outcome: journey.Lost,
			Summary: fmt.Sprintf("masquerading found no free source port on %s, and conntrack dropped it (insert_failed)",
				request.last.source.Addr()),
			Fix: "add endpoints, reuse connections, or avoid masquerading with externalTrafficPolicy: Local",
		}
	case request.reached == inputEnd:
		return journey.Result{
			Outcome: journey.Unanswered,
			Summary: "delivered to this node's own sockets, and none replied",
			Causes:  []string{"the process on that port hangs, or is overloaded", "it does not answer such a request"},
			Fix:     j.onNode(fmt.Sprint("ss -lntup sport = ", request.last.destination.Port())),
		}
	case route.Unresolved:
		return j.deadHop(route, to, info)
	}
	r := journey.Result{
		Outcome: journey.Unanswered,
		Summary: fmt.Sprintf("left by %s, and nothing came back", route),
		Causes:  beyond,
		Fix:     traceThere(request, info),
	}
	isRemote := route.Gateway.IsValid() || info.Node != "" && info.Node != j.daemon.Node
	switch {
	case route.Default && info.Pod != "":
		r.Summary += fmt.Sprintf("; only the default route covers %s", to)
		r.Causes = append([]string{"the network plugin's route is missing, unless that gateway routes to pods"}, beyond...)
	case !isRemote:
		r.Causes = []string{"the pod hangs, or is overloaded", "it filters packets itself", "it has no route back"}
		r.Fix = inPod(account, info, request.last.destination)
	}
	return r
}

// beyond lists what can silence a connection that has left for another node.
var beyond = []string{
	"a network policy or firewall on the endpoint's node", "that node, the pod or the way there is down",
	"the reply is lost, or takes another route",
}

// traceThere returns the command that traces the same connections on the endpoint's node. If that node is not known,
// the command finds it.
func traceThere(request *packet, info model.EndpointInfo) string {
	to := request.last.destination
	if info.Node == "" {
		return findPod(to)
	}
	return fmt.Sprintf("kubectl nftproxy trace '%s' --node %s --from %s", to, info.Node, request.last.source.Addr())
}

func findPod(endpoint netip.AddrPort) string {
	return "kubectl get pods -A -o wide --field-selector status.podIP=" + endpoint.Addr().String()
}

// inPod is the command that shows an endpoint's sockets.
func inPod(account Account, info model.EndpointInfo, endpoint netip.AddrPort) string {
	if info.Pod == "" {
		return findPod(endpoint)
	}
	return screen.Sockets(account.Service.Namespace, info.Pod)
}

func (j judge) onNode(command string) string { return screen.OnNode(j.daemon.Node, command) }

// deadHop reports that the next hop towards an endpoint does not answer ARP or neighbour discovery.
func (j judge) deadHop(route host.Route, to netip.Addr, info model.EndpointInfo) journey.Result {
	suspect := "node " + info.Node
	switch {
	case !route.Gateway.IsValid() && (info.Node == "" || info.Node == j.daemon.Node):
		suspect = "the pod"
	case info.Node == "":
		suspect = "the endpoint's node"
	}
	return journey.Result{
		Outcome: journey.NoRoute,
		Summary: fmt.Sprintf("the next hop, %s on %s, is down: it does not answer ARP or neighbour discovery",
			cmp.Or(route.Gateway, to), route.Interface),
		Fix: "check that " + suspect + " is up, and the link to it",
	}
}

// answer judges a connection that got a reply or an ICMP error.
func (j judge) answer(c *connection, account Account, info model.EndpointInfo) journey.Result {
	reply, endpoint := c.reply.first, c.request.last.destination
	sender, meaning := reply.source.Addr(), probe.Answered
	if reply.isError {
		meaning = probe.Judge(c.request.first.protocol, endpoint.Addr(), sender, reply.icmpCode)
	}
	switch {
	case reply.flags&tcpRST != 0 || meaning == probe.Refused:
		return journey.Result{
			Outcome: journey.Refused,
			Summary: fmt.Sprintf("refused by %s, as by a closed port %d", endpoint.Addr(), endpoint.Port()),
			Causes:  probe.RefusalCauses(endpoint.Port(), c.request.first.protocol, false),
			Fix:     inPod(account, info, endpoint),
		}
	case meaning == probe.Unreachable && j.routeTo(sender).Local:
		// The error came from this node, although the request had passed all its rules. That happens when the kernel
		// gives up resolving the next hop.
		return j.deadHop(j.routeTo(endpoint.Addr()), endpoint.Addr(), info)
	case meaning == probe.Rejected && sender == endpoint.Addr() && info.Node == "":
		return journey.Result{
			Outcome: journey.Rejected,
			Summary: "rejected with ICMP by a firewall on the endpoint itself",
			Fix:     "change the rules of that pod or host",
		}
	case meaning == probe.Rejected:
		return journey.Result{
			Outcome: journey.Rejected,
			Summary: "rejected with ICMP by a firewall or network policy on " + j.host(sender, endpoint, info),
			Fix:     "to find the rule, run " + traceThere(c.request, info),
		}
	case meaning == probe.Unreachable:
		return journey.Result{
			Outcome: journey.NoRoute,
			Summary: fmt.Sprintf("%s reports that it cannot reach %s", j.host(sender, endpoint, info), endpoint.Addr()),
			Causes:  probe.UnreachableCauses,
			Fix:     traceThere(c.request, info),
		}
	case !c.reply.arrived():
		r := j.stop(c.reply, Account{})
		r.Outcome, r.Summary = journey.ReplyDropped, "answered, but the reply got no further: "+r.Summary
		return r
	}
	return journey.Result{Outcome: journey.Answered, Summary: "answered"}
}

// host names the sender of an ICMP error about an endpoint.
func (j judge) host(sender netip.Addr, endpoint netip.AddrPort, info model.EndpointInfo) string {
	node := j.daemon.Nodes.Sender(sender, endpoint.Addr(), info.Node, j.daemon.Node)
	return probe.Sender(sender, endpoint.Addr(), node)
}
