package ruleset

import (
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// Settings is what the chains depend on.
type Settings struct {
	model.Behavior
	Families model.PerFamily[bool]

	MasqueradeAll bool
	MasqueradeBit uint8

	// Traffic counts as a pod's if it comes in on PodInterface. If that is empty, it does if its source is in the
	// family's PodCIDR. If neither is set, the rules cannot recognise pods.
	PodInterface         string
	PodInterfaceIsPrefix bool
	PodCIDR              model.PerFamily[netip.Prefix]

	// NodePorts answer on those of the host's addresses that are in these ranges. A loopback address counts only with
	// RouteLocalnet, and only in IPv4.
	NodePorts     []netip.Prefix
	RouteLocalnet bool
	// Relay says whether the daemon relays NodePorts from 127.0.0.1 and ::1.
	Relay model.PerFamily[bool]

	ServiceCIDRs []netip.Prefix
	// NodeCIDR is the Node's own pod CIDR. No rule depends on it: [Host.Trace] uses it to tell which pods are remote.
	NodeCIDR model.PerFamily[netip.Prefix]

	// Sample has the rules fill [Sampled].
	Sample bool
	// Hears says which signs the rules note at present.
	Hears [Signs]bool
	// Retry has the rules hold back an endpoint's refusal, so that the daemon can choose another.
	Retry bool
	// NoHash is set if the kernel lacks nft_hash. No plan has affinity or source hashing then: see [plan.Node].
	NoHash bool
	// NoFIB is set for a family in which the kernel cannot tell the rules which addresses are the
	// host's. LocalAddresses lists them for such families.
	NoFIB          model.PerFamily[bool]
	LocalAddresses []netip.Addr
}

// Sign is a kind of packet that shows a worker whether a node or a pod is still there. Looking for one slows every
// packet of every connection a little, so the rules do it only while a worker asks.
type Sign uint8

const (
	Reply  Sign = iota // from an endpoint, noted in [Answered]
	Redial             // a SYN from the port of an open connection, noted in [Redialled]
	Signs              // the number of them
)

// Table returns the name of the table that holds the rules.
func (s *Settings) Table() rule.TableName {
	if s.Gated {
		return rule.OwnTable
	}
	return rule.SharedTable
}

// Mark returns the packet mark that asks for masquerading.
func (s *Settings) Mark() uint32 { return 1 << s.MasqueradeBit }

// DetectsPods reports whether the rules can tell a family's pod traffic.
func (s *Settings) DetectsPods(family model.Family) bool {
	return s.PodInterface != "" || s.PodCIDR[family].IsValid()
}

// AnswersNodePorts reports whether NodePorts answer on an address of the host.
func (s *Settings) AnswersNodePorts(hostAddr netip.Addr) bool {
	if hostAddr.IsLoopback() && (!s.RouteLocalnet || !hostAddr.Is4()) {
		return false
	}
	return slices.ContainsFunc(s.NodePorts, func(p netip.Prefix) bool { return p.Contains(hostAddr) })
}

// WithoutNodePorts lists the running families in which no address has NodePorts.
func (s *Settings) WithoutNodePorts() []model.Family {
	return slices.DeleteFunc(model.FamiliesIn(s.Families), func(family model.Family) bool {
		return slices.ContainsFunc(s.NodePorts, func(p netip.Prefix) bool { return model.FamilyOf(p.Addr()) == family })
	})
}

// NodePortListenAddresses returns where a server must listen to answer wherever
// NodePorts do: at a family's wildcard, or at some of the host's addresses.
func (s *Settings) NodePortListenAddresses(host []netip.Addr) (addresses model.PerFamily[[]netip.Addr]) {
	for _, addr := range host {
		family := model.FamilyOf(addr)
		if s.Families[family] && slices.ContainsFunc(s.NodePorts, func(p netip.Prefix) bool { return p.Contains(addr) }) {
			addresses[family] = append(addresses[family], addr)
		}
	}
	for _, p := range s.NodePorts {
		if family := model.FamilyOf(p.Addr()); s.Families[family] && p.Bits() == 0 {
			addresses[family] = []netip.Addr{family.Unspecified()}
		}
	}
	return addresses
}

// RelayOrigin says what the clients of the localhost relay count as, which decides their pool under a Local policy.
func (s *Settings) RelayOrigin() plan.Origin {
	if s.LocalhostIsNode {
		return plan.FromNode
	}
	return plan.FromOutside
}
