package explain

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// origins returns the kinds of client that the query is about.
func (in *explainer) origins() []plan.Origin {
	switch {
	case in.target.Addr.IsLoopback():
		return []plan.Origin{plan.FromNode}
	case in.from.IsValid():
		return in.host.Origins(in.from, in.fromInterface)
	}
	return []plan.Origin{plan.FromPod, plan.FromNode, plan.FromOutside}
}

// address describes f, with the same outcome and reason for every kind of client.
func (in *explainer) address(f plan.Frontend, outcome model.Outcome, reason string) Address {
	a := Address{Kind: f.Kind.String(), IP: f.Addr, Port: f.Port, Protocol: f.Protocol}
	if f.IsNodePort() && in.target.Addr.IsValid() {
		a.IP = in.target.Addr
	}
	for _, origin := range in.origins() {
		a.Paths = append(a.Paths, Path{From: origin.String(), Outcome: outcome, Reason: reason})
	}
	return a
}

// frontend describes a frontend that has rules, with a path for each kind of client.
func (d *description) frontend(r *ruleset.FrontendRules) Address {
	a := d.address(r.Frontend, "", "")
	if a.IP.IsUnspecified() {
		var reason string
		a.On, reason = d.nodePortAddresses(r.Family())
		if reason != "" {
			return d.address(r.Frontend, model.Untouched, reason)
		}
	}
	for i, origin := range d.origins() {
		a.Paths[i] = d.path(r, ruleset.Packet{To: a.Frontend(), Origin: origin, Source: d.from})
	}
	if slices.ContainsFunc(a.Paths, func(p Path) bool { return p.Within != nil }) {
		a.Paths = append(a.Paths, Path{From: "others", Outcome: model.Denied, Reason: rangesField + " does not list them"})
	}
	return a
}

// nodePortAddresses returns the node's addresses on which a family's NodePorts answer, or the reason why there are
// none.
func (in *explainer) nodePortAddresses(family model.Family) (on []netip.Addr, reason string) {
	for _, addr := range in.host.Addresses {
		if model.FamilyOf(addr) == family && in.host.AnswersNodePorts(addr) {
			on = append(on, addr)
		}
	}
	// Without a daemon only the Node object's addresses are known, and nodePortAddresses may cover another of the
	// host's.
	mayAnswer := in.live == nil && !slices.Contains(in.host.WithoutNodePorts(), family)
	if len(on) == 0 && !mayAnswer {
		reason = fmt.Sprintf("nodePortAddresses covers no %s address of this node", family)
	}
	return on, reason
}

const rangesField = "spec.loadBalancerSourceRanges"

// path describes what the rules do with a connection from one kind of client.
func (d *description) path(r *ruleset.FrontendRules, packet ruleset.Packet) Path {
	p := Path{From: packet.Origin.String()}
	var clients fmt.Stringer
	packet.Source, clients = d.sampleClient(r, packet)
	fate := d.host.Follow(r, packet)
	p.Outcome, p.Relayed = fate.Outcome, fate.Relayed
	switch fate.Cause {
	case ruleset.NotNodePortAddress:
		p.Reason = fmt.Sprintf("nodePortAddresses does not cover %s", packet.To.Addr)
		return p
	case ruleset.NotRelayed:
		p.Reason = "only TCP is relayed from localhost"
		return p
	case ruleset.SourceRanges:
		p.Reason = fmt.Sprintf("%s does not cover %s", rangesField, clients)
		if len(r.Sources().Allowed) == 0 {
			p.Reason = fmt.Sprintf("%s admits no %s client", rangesField, r.Family())
		}
		return p
	case ruleset.NoEndpoints:
		p.Reason = d.whyEmpty(r.Port)
	case ruleset.NoLocalEndpoints:
		p.Reason = policyField(r.Kind) + " is Local, and no usable endpoint is on this node"
	default:
		d.masquerade(&p, fate, packet.Origin)
	}
	p.Pool = d.pool(r.Port, fate.Pool)
	if !packet.Source.IsValid() && d.host.ChecksSources(r) {
		p.Within = r.Sources().Allowed
	}
	return p
}

// sampleClient picks a source address to test against loadBalancerSourceRanges when the user gave no --from. It also
// returns a name for the clients that the address stands for. The node's IP stands for the node. The start of the pod
// CIDR stands for all pods, but only if the ranges admit no part of that CIDR. In other cases no one address will do,
// so the source stays unset, and the caller lists the ranges instead.
func (in *explainer) sampleClient(r *ruleset.FrontendRules, p ruleset.Packet) (netip.Addr, fmt.Stringer) {
	node, pods := in.host.Node.IPs[r.Family()], in.host.PodCIDR[r.Family()]
	switch {
	case p.Source.IsValid() || r.Sources() == nil:
	case p.Origin == plan.FromNode:
		return node, node
	case p.Origin == plan.FromPod && pods.IsValid() && !slices.ContainsFunc(r.Sources().Allowed, pods.Overlaps):
		return pods.Addr(), pods
	}
	return p.Source, p.Source
}

// masquerade fills in whether the endpoints see the client's address: see [Path.Masqueraded] and its exceptions.
func (in *explainer) masquerade(p *Path, fate ruleset.Fate, origin plan.Origin) {
	pool := fate.Frontend.Port.Backends(fate.Pool)
	onHost := func(b plan.Backend) bool { return in.host.Has(b.Addr) }
	switch {
	case !fate.SNAT:
		p.Hairpin = slices.ContainsFunc(pool, func(b plan.Backend) bool { return b.Addr == in.from && !onHost(b) })
	case origin == plan.FromNode:
		p.Masqueraded = true
	default:
		p.Masqueraded = slices.ContainsFunc(pool, func(b plan.Backend) bool { return !onHost(b) })
		p.HostNetwork = p.Masqueraded && slices.ContainsFunc(pool, onHost)
	}
}

func policyField(kind plan.Kind) string {
	if kind == plan.ClusterIP {
		return "spec.internalTrafficPolicy"
	}
	return "spec.externalTrafficPolicy"
}
