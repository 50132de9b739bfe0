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
	Mode     Mode
	// BindAddress replaces the Node's IP of its family, and makes that family
	// primary. It is the zero Addr when the setting is a wildcard.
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
}

// NodePortAddresses is nodePortAddresses with the mode's default applied.
type NodePortAddresses struct {
	Primary bool           // the Node's IPs
	CIDRs   []netip.Prefix // "all" is 0.0.0.0/0 and ::/0
	// Localhost says, for each family, whether TCP NodePorts are relayed from
	// 127.0.0.1 and ::1.
	Localhost model.PerFamily[bool]
}

// Conntrack holds the conntrack settings. A zero value leaves a sysctl alone.
type Conntrack struct {
	MaxPerCore, Min              int
	TCPEstablished, TCPCloseWait time.Duration
	UDP, UDPStream               time.Duration
	TCPBeLiberal                 bool
}
