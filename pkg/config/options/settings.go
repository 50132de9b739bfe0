package options

import (
	"net/netip"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Mode is the proxy mode that the configuration asks for. The rules are always
// nftables; the mode selects which settings and defaults apply.
type Mode string

// The modes of kube-proxy on Linux.
const (
	ModeIPTables Mode = "iptables"
	ModeIPVS     Mode = "ipvs"
	ModeNFTables Mode = "nftables"
)

var behaviors = map[Mode]model.Behavior{
	ModeIPTables: {Gated: true, DropInvalid: true, LocalhostIsNode: true},
	ModeIPVS:     {Gated: true, AcceptLocalPolicy: true, IPForward: true, IPVS: true, AnswerARP: true},
	ModeNFTables: {StrictFilter: true},
}

// DetectLocalMode is a way to tell traffic from pods from other traffic.
type DetectLocalMode string

// The local-traffic detectors.
const (
	DetectClusterCIDR         DetectLocalMode = "ClusterCIDR"
	DetectNodeCIDR            DetectLocalMode = "NodeCIDR"
	DetectBridgeInterface     DetectLocalMode = "BridgeInterface"
	DetectInterfaceNamePrefix DetectLocalMode = "InterfaceNamePrefix"
)

// Proxy holds the valid, defaulted settings that shape the rules.
type Proxy struct {
	NodeName string
	// Mode is for display. Behavior holds all that follows from it.
	Mode     Mode
	Behavior model.Behavior
	// BindAddress replaces the Node's IP of its own family, for example as the "primary" NodePort address. The other
	// family keeps the Node's IP. Despite the name, no socket is bound to it. It is the zero Addr when the setting is
	// a wildcard.
	BindAddress netip.Addr

	DetectLocal  DetectLocalMode
	ClusterCIDRs []netip.Prefix // at most one of each family
	PodInterface string         // the bridge's name or the name prefix, as DetectLocal needs

	MasqueradeAll bool
	MasqueradeBit uint8

	NodePorts   NodePortAddresses
	ExternalIPs bool // the AllowServiceExternalIPs gate

	SyncPeriod    time.Duration
	MinSyncPeriod time.Duration // zero lets the runner choose

	DefaultBalance model.Balance // never empty
	ServiceMetrics bool          // count connections for every Service
	AvoidDeadNodes bool
	RetryRefused   bool
	ResetGone      bool
}

// NodePortAddresses is nodePortAddresses with the mode's default applied.
type NodePortAddresses struct {
	Primary bool           // the Node's IPs
	CIDRs   []netip.Prefix // "all" is 0.0.0.0/0 and ::/0
	// RouteLocalnet has the kernel serve the IPv4 loopback addresses in CIDRs.
	RouteLocalnet bool
	// Relay says, for each family, whether the daemon relays TCP NodePorts from
	// 127.0.0.1 and ::1.
	Relay model.PerFamily[bool]
}

// Conntrack holds the conntrack settings. A zero value leaves a sysctl alone.
type Conntrack struct {
	MaxPerCore, Min              int
	TCPEstablished, TCPCloseWait time.Duration
	UDP, UDPStream               time.Duration
	TCPBeLiberal                 bool
}
