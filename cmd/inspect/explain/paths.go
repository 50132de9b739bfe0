package explain

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// localhost holds the only loopback addresses that can have NodePorts.
var localhost = model.PerFamily[netip.Addr]{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}

// origins returns the kinds of client that the query is about, tested in the
// order of the rules.
func (in *inquiry) origins(family model.Family) []plan.Origin {
	s := in.facts.Settings
	switch {
	case in.addr.IsLoopback():
		return []plan.Origin{plan.FromNode}
	case !in.from.IsValid():
		return []plan.Origin{plan.FromPod, plan.FromNode, plan.FromOutside}
	case s.PodCIDR[family].Contains(in.from):
		return []plan.Origin{plan.FromPod}
	case in.isHost(in.from):
		return []plan.Origin{plan.FromNode}
	case s.PodInterface == "":
	case in.fromInterface == "":
		return []plan.Origin{plan.FromPod, plan.FromOutside}
	case in.fromInterface == s.PodInterface, s.PodInterfaceIsPrefix && strings.HasPrefix(in.fromInterface, s.PodInterface):
		return []plan.Origin{plan.FromPod}
	}
	return []plan.Origin{plan.FromOutside}
}

// address describes f, with the same fate for every client until paths says more.
func (in *inquiry) address(f plan.Frontend, outcome Outcome, reason string) Address {
	a := Address{Kind: f.Kind.String(), IP: f.Addr, Port: f.Port, Protocol: f.Protocol.String()}
	if f.IsNodePort() && in.addr.IsValid() {
		a.IP = in.addr
	}
	for _, origin := range in.origins(f.Family()) {
		a.Paths = append(a.Paths, Path{From: origin.String(), Outcome: outcome, Reason: reason})
	}
	return a
}

// route describes a frontend that the Service has.
func (d *description) route(r *ruleset.Route) Address {
	a := d.address(r.Frontend, "", "")
	if r.IsNodePort() {
		if a.IP.IsLoopback() && !d.facts.Settings.AnswersNodePorts(a.IP) {
			a.Paths = []Path{d.relayed(r, a.IP)}
			return a
		}
		var reason string
		if a.On, reason = d.nodePortAddresses(a.IP); reason != "" {
			return d.address(r.Frontend, Untouched, reason)
		}
	}
	a.Paths = nil
	for _, origin := range d.origins(r.Family()) {
		a.Paths = append(a.Paths, d.path(r, origin))
	}
	if slices.ContainsFunc(a.Paths, func(p Path) bool { return p.Within != nil }) {
		a.Paths = append(a.Paths, Path{From: "others", Outcome: Denied, Reason: "spec.loadBalancerSourceRanges does not list them"})
	}
	return a
}

// nodePortAddresses returns where a NodePort on ip answers, or why it does not.
func (in *inquiry) nodePortAddresses(ip netip.Addr) (on []netip.Addr, reason string) {
	s := in.facts.Settings
	if !ip.IsUnspecified() {
		if !s.AnswersNodePorts(ip) {
			reason = fmt.Sprintf("nodePortAddresses does not cover %s", ip)
		}
		return nil, reason
	}
	for _, addr := range in.host {
		if addr.Is4() == ip.Is4() && s.AnswersNodePorts(addr) {
			on = append(on, addr)
		}
	}
	// Offline, the host may have addresses that its Node does not list.
	mayAnswer := in.live == nil && slices.ContainsFunc(s.NodePorts, func(p netip.Prefix) bool { return p.Addr().Is4() == ip.Is4() })
	if len(on) == 0 && !mayAnswer {
		reason = fmt.Sprintf("nodePortAddresses covers no %s address of this node", model.FamilyOf(ip))
	}
	return on, reason
}

func (d *description) path(r *ruleset.Route, origin plan.Origin) Path {
	p := Path{From: origin.String()}
	s := d.facts.Settings
	if origin == plan.FromPod && !s.DetectsPods(r.Family()) {
		origin = plan.FromOutside
	}
	var reason string
	if p.Within, reason = d.admitted(r, origin); reason != "" {
		p.Outcome, p.Reason = Denied, reason
		return p
	}
	if d.balance(&p, r, origin); p.Outcome == Forwarded {
		d.masquerade(&p, r, origin)
	}
	return p
}

func (in *inquiry) masquerade(p *Path, r *ruleset.Route, origin plan.Origin) {
	pool := r.Port.Targets(r.Pool(origin))
	if p.Masqueraded = in.facts.Settings.Masquerades(r.Frontend, origin); !p.Masqueraded {
		p.Hairpin = slices.Contains(r.Port.Hairpin, in.from) && slices.ContainsFunc(pool, func(e netip.AddrPort) bool { return e.Addr() == in.from })
	} else if origin != plan.FromNode {
		// What comes in and stays on the host never passes the hook that masquerades.
		p.Masqueraded = slices.ContainsFunc(pool, func(e netip.AddrPort) bool { return !in.isHost(e.Addr()) })
		p.HostNetwork = p.Masqueraded && slices.ContainsFunc(pool, func(e netip.AddrPort) bool { return in.isHost(e.Addr()) })
	}
}

// admitted returns why the source ranges keep out every client in question or,
// if they may keep out only some, the ranges.
func (in *inquiry) admitted(r *ruleset.Route, origin plan.Origin) (within []netip.Prefix, denial string) {
	const field = "spec.loadBalancerSourceRanges"
	sources, client := r.Sources(), in.from
	if !client.IsValid() && origin == plan.FromNode {
		client = in.facts.Node.IPs[r.Family()]
	}
	pods := in.facts.Settings.PodCIDR[r.Family()]
	switch {
	case sources == nil, sources.Admits(client):
		return nil, ""
	case len(sources.Allowed) == 0:
		return nil, fmt.Sprintf("%s admits no %s client", field, r.Family())
	case client.IsValid():
		return nil, fmt.Sprintf("%s does not cover %s", field, client)
	case origin == plan.FromPod && pods.IsValid() && !slices.ContainsFunc(sources.Allowed, pods.Overlaps):
		return nil, fmt.Sprintf("%s does not cover %s", field, pods)
	}
	return sources.Allowed, ""
}

// balance gives p the outcome of a connection that has been admitted.
func (d *description) balance(p *Path, r *ruleset.Route, origin plan.Origin) {
	outcome := r.Outcome(origin)
	p.Outcome, p.Pool = Outcome(outcome.String()), d.pool(r.Port, r.Pool(origin))
	switch outcome {
	case model.Rejected:
		p.Reason = d.whyEmpty(r.Port)
	case model.Dropped:
		p.Reason = policyField(r.Kind) + " is Local, and no usable endpoint is on this node"
	}
}

func policyField(kind plan.Kind) string {
	if kind == plan.ClusterIP {
		return "spec.internalTrafficPolicy"
	}
	return "spec.externalTrafficPolicy"
}

// relayed describes a NodePort on a loopback address.
func (d *description) relayed(r *ruleset.Route, ip netip.Addr) Path {
	p := Path{From: plan.FromNode.String()}
	switch {
	case !d.facts.Settings.Relay[r.Family()] || ip != localhost[r.Family()]:
		p.Outcome, p.Reason = Untouched, fmt.Sprintf("nodePortAddresses does not cover %s", ip)
	case r.Protocol != model.TCP:
		p.Outcome, p.Reason = Rejected, "only TCP is relayed from localhost"
	default:
		d.balance(&p, r, d.facts.Settings.RelayOrigin())
		if p.Outcome == Dropped {
			p.Outcome = Rejected // the relay does not listen
		}
		p.Relayed, p.Masqueraded = p.Outcome == Forwarded, p.Outcome == Forwarded
	}
	return p
}
