package ruleset

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
)

// This file predicts in Go what the rules of chains.go do with a packet. The explain command and the workers ask it,
// and the scenario tests check its answers against real packets.

// Host is a node's settings and addresses.
type Host struct {
	*Settings
	// Addresses is sorted.
	Addresses []netip.Addr
}

// RulesByFrontend holds the installed rules of each frontend.
type RulesByFrontend map[model.Frontend]*FrontendRules

// Update applies one visit of [Change.Frontends]. When a frontend passes between two Services, the new owner's visit
// may come first. So an entry is deleted only if it is still the old owner's.
func (all RulesByFrontend) Update(f model.Frontend, before, after *FrontendRules) {
	if after != nil {
		all[f] = after
	} else if all[f] == before {
		delete(all, f)
	}
}

// FollowNodePorts applies changes to a map that holds only NodePorts, and lists those that changed.
func (all RulesByFrontend) FollowNodePorts(changes []Change) (changed []model.Frontend) {
	for _, c := range changes {
		c.Frontends(func(f model.Frontend, before, after *FrontendRules) {
			if f.IsNodePort() {
				all.Update(f, before, after)
				changed = append(changed, f)
			}
		})
	}
	return changed
}

// Packet is the first packet of a connection.
type Packet struct {
	// To may have the unspecified address. It then stands for a NodePort on any address that has NodePorts.
	To     model.Frontend
	Origin plan.Origin
	// Source, if it is not valid, stands for a client that source ranges admit.
	Source netip.Addr
}

// Fate is what the rules do with a [Packet].
type Fate struct {
	Outcome model.Outcome
	// Cause is set unless the packet is forwarded.
	Cause Cause
	// Frontend is the one that the outcome is about, if there is one.
	Frontend *FrontendRules
	// Pool is the one that an admitted packet is sent to.
	Pool plan.Pool
	// SNAT says that the connection is masqueraded, unless the endpoint is on the host's own address. A pod that is
	// sent to itself is masqueraded whatever this says.
	SNAT bool
	// Relayed says that the daemon makes a connection of its own to the endpoint.
	Relayed bool
}

// Cause is why a packet is not forwarded.
type Cause uint8

// The causes.
const (
	NoFrontend         Cause = iota + 1
	UnusedPort               // of a ClusterIP
	UnusedAddress            // of a ServiceCIDR
	NotNodePortAddress       // nodePortAddresses leaves the destination out
	NotRelayed               // the relay carries only TCP
	SourceRanges
	NoEndpoints
	NoLocalEndpoints
)

// Has reports whether an address is the host's own.
func (h Host) Has(addr netip.Addr) bool {
	_, found := slices.BinarySearchFunc(h.Addresses, addr, netip.Addr.Compare)
	return found || addr.IsLoopback()
}

// Origins returns what the rules take a client for. If they recognise pods by the input interface, and the caller
// passes "" because it does not know that, there are two possible origins. Otherwise there is one.
func (h Host) Origins(source netip.Addr, inputInterface string) []plan.Origin {
	switch {
	case h.PodCIDR[model.FamilyOf(source)].Contains(source):
		return []plan.Origin{plan.FromPod}
	case h.Has(source):
		return []plan.Origin{plan.FromNode}
	case h.PodInterface == "":
	case inputInterface == "":
		return []plan.Origin{plan.FromPod, plan.FromOutside}
	case inputInterface == h.PodInterface, h.PodInterfaceIsPrefix && strings.HasPrefix(inputInterface, h.PodInterface):
		return []plan.Origin{plan.FromPod}
	}
	return []plan.Origin{plan.FromOutside}
}

// Frontends returns the keys under which the rules look a destination up, in that order. The first is the destination
// itself. The second is its NodePort if the address has NodePorts, and otherwise the zero value.
func (h Host) Frontends(to model.Frontend) [2]model.Frontend {
	if h.Has(to.Addr) && h.AnswersNodePorts(to.Addr) {
		return [...]model.Frontend{to, model.NodePort(to.Family(), to.Protocol, to.Port)}
	}
	return [2]model.Frontend{to}
}

// Match returns the frontend that the kernel translates a destination by, or nil.
func (h Host) Match(all RulesByFrontend, to model.Frontend) *FrontendRules {
	frontends := h.Frontends(to)
	return cmp.Or(all[frontends[0]], all[frontends[1]])
}

// Trace follows a packet through the rules.
func (h Host) Trace(all RulesByFrontend, p Packet) Fate {
	if r := h.Match(all, p.To); r != nil {
		return h.Follow(r, p)
	}
	fate := Fate{Outcome: model.Untouched, Cause: NoFrontend}
	if h.Has(p.To.Addr) {
		if r := all[model.NodePort(p.To.Family(), p.To.Protocol, p.To.Port)]; r != nil {
			return h.Follow(r, p)
		}
		return fate
	}
	if slices.ContainsFunc(h.ServiceCIDRs, func(cidr netip.Prefix) bool { return cidr.Contains(p.To.Addr) }) {
		fate = Fate{Outcome: model.Dropped, Cause: UnusedAddress}
	}
	for f, r := range all {
		if f.Addr == p.To.Addr && r.Kind == plan.ClusterIP {
			fate = Fate{Outcome: model.Rejected, Cause: UnusedPort, Frontend: r}
		}
	}
	if !h.StrictFilter {
		fate.Outcome = model.Untouched
	}
	return fate
}

// Follow is Trace for a packet that is known to be meant for a frontend.
func (h Host) Follow(r *FrontendRules, p Packet) Fate {
	if r.IsNodePort() && !p.To.IsNodePort() && !h.AnswersNodePorts(p.To.Addr) {
		return h.followRelay(r, p)
	}
	if p.Origin == plan.FromPod && !h.DetectsPods(r.Family()) {
		p.Origin = plan.FromOutside
	}
	if h.ChecksSources(r) {
		admitsNobody := len(r.Sources().Allowed) == 0
		if admitsNobody || p.Source.IsValid() && !r.Sources().Admits(p.Source) {
			return Fate{Outcome: model.Denied, Cause: SourceRanges, Frontend: r}
		}
	}

	if r.IsNodePort() && r.Local && h.isRemotePod(p) && len(r.Port.Local) > 0 {
		p.Origin = plan.FromOutside
	}
	fate := balance(r, r.Pool(p.Origin))
	switch {
	case fate.Outcome == model.Forwarded:
		fate.SNAT = h.masquerades(r.Frontend, p.Origin)
	case !h.StrictFilter && !h.stops(r, p):
		fate.Outcome = model.Untouched
	}
	return fate
}

// ChecksSources reports whether a frontend's source ranges are in force. Without StrictFilter, they are not while the
// Service has no endpoints.
func (s *Settings) ChecksSources(r *FrontendRules) bool {
	return r.Sources() != nil && (s.StrictFilter || r.Port.HasEndpoints)
}

// stops reports whether the rules reject or drop a packet that found no endpoint, when StrictFilter is off. Like
// kube-proxy's iptables mode, they let two cases go on. One is a packet from elsewhere to a ClusterIP that is on one
// of the node's interfaces. The other is the node's own packet to an external address that is not.
func (h Host) stops(r *FrontendRules, p Packet) bool {
	if r.Kind == plan.ClusterIP {
		return p.Origin == plan.FromNode || !h.Has(r.Addr)
	}
	return r.IsNodePort() || p.Origin != plan.FromNode || h.Has(r.Addr)
}

// isRemotePod reports whether a packet is from another node's pod. [layout.jumpForRemotePods] tells that by the input
// interface, which is not known here, so this goes by the Node's pod CIDR.
func (h Host) isRemotePod(p Packet) bool {
	family := p.To.Family()
	return !h.NoFIB[family] && h.PodCIDR[family].Contains(p.Source) &&
		h.NodeCIDR[family].IsValid() && !h.NodeCIDR[family].Contains(p.Source)
}

func (s *Settings) masquerades(f plan.Frontend, origin plan.Origin) bool {
	switch {
	case f.Kind == plan.ClusterIP:
		return s.MasqueradeAll || origin != plan.FromPod && s.DetectsPods(f.Family())
	case f.Local:
		return origin == plan.FromNode
	}
	return true
}

func balance(r *FrontendRules, pool plan.Pool) Fate {
	fate := Fate{Outcome: r.outcome(pool), Frontend: r, Pool: pool}
	switch fate.Outcome {
	case model.Rejected:
		fate.Cause = NoEndpoints
	case model.Dropped:
		fate.Cause = NoLocalEndpoints
	}
	return fate
}

// followRelay handles a NodePort on an address where the kernel does not serve it.
func (h Host) followRelay(r *FrontendRules, p Packet) Fate {
	switch {
	case !h.Relay[r.Family()] || p.To.Addr != model.Localhost[r.Family()]:
		return Fate{Outcome: model.Untouched, Cause: NotNodePortAddress, Frontend: r}
	case r.Protocol != model.TCP:
		return Fate{Outcome: model.Rejected, Cause: NotRelayed, Frontend: r}
	}
	fate := balance(r, r.Pool(h.RelayOrigin()))
	if fate.Outcome == model.Dropped {
		fate.Outcome = model.Rejected // the relay does not listen while its pool is empty
	}
	fate.Relayed = fate.Outcome == model.Forwarded
	fate.SNAT = fate.Relayed
	return fate
}
