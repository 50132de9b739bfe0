package ruleset

import (
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
)

// Settings is what the fixed chains depend on.
type Settings struct {
	Families model.PerFamily[bool]

	MasqueradeAll bool
	MasqueradeBit uint8

	// Traffic is from a pod if it comes in on PodInterface or, when that is
	// empty, from the family's PodCIDR. With neither, no traffic is.
	PodInterface         string
	PodInterfaceIsPrefix bool
	PodCIDR              model.PerFamily[netip.Prefix]

	// NodePorts answer on the host's addresses in these ranges, loopback aside.
	NodePorts []netip.Prefix
	// Localhost says whether the relay serves a family's loopback address.
	Localhost model.PerFamily[bool]

	ServiceCIDRs []netip.Prefix
	DropInvalid  bool
}

// Mark returns the packet mark that asks for masquerading.
func (s *Settings) Mark() uint32 { return 1 << s.MasqueradeBit }

// DetectsPods reports whether the rules can tell a family's pod traffic.
func (s *Settings) DetectsPods(family model.Family) bool {
	return s.PodInterface != "" || s.PodCIDR[family].IsValid()
}

// Masquerades reports whether the rules hide the source of a connection to f.
// An endpoint that is sent to itself is masqueraded whatever this says.
func (s *Settings) Masquerades(f plan.Frontend, origin plan.Origin) bool {
	switch {
	case f.Kind == plan.ClusterIP:
		return s.MasqueradeAll || origin != plan.FromPod && s.DetectsPods(f.Family())
	case f.Local:
		return origin == plan.FromNode
	}
	return true
}

// AnswersNodePorts reports whether NodePorts answer on an address of the host.
func (s *Settings) AnswersNodePorts(hostAddr netip.Addr) bool {
	return !hostAddr.IsLoopback() && slices.ContainsFunc(s.NodePorts, func(p netip.Prefix) bool { return p.Contains(hostAddr) })
}
