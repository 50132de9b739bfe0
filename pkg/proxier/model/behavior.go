package model

// Behavior holds the ways in which kube-proxy's modes differ on a node.
type Behavior struct {
	// Gated says that packets reach the rules by way of kube-proxy's fixed chains in
	// iptables, as [Tag] describes. Host firewalls and network plugins rely on those too.
	Gated bool
	// DropInvalid has KUBE-FORWARD drop packets that conntrack finds invalid.
	DropInvalid bool
	// AcceptLocalPolicy has KUBE-FORWARD accept the external traffic of Services with a Local policy. That traffic is
	// not marked for masquerading, so the usual rule misses it. IPVS bypasses the FORWARD chain and DNAT does not, so
	// a node whose policy there is DROP would lose that traffic when it changes over from kube-proxy.
	AcceptLocalPolicy bool
	// IPForward turns on net.ipv4.ip_forward.
	IPForward bool
	// IPVS says that Service addresses may be the node's own, on kube-ipvs0.
	IPVS bool
	// AnswerARP has the node answer ARP for external addresses, as ipvs mode does without strictARP.
	AnswerARP bool
	// StrictFilter stops three kinds of traffic, as only kube-proxy's nftables mode does: that to an unused port of a
	// ClusterIP, that to an unused address of a ServiceCIDR, and the node's own to an external address with no
	// endpoints.
	StrictFilter bool
	// LocalhostIsNode counts the clients of relayed localhost NodePorts as the
	// node, and not as outsiders, under a Local traffic policy.
	LocalhostIsNode bool
}

// Outcome is what becomes of a new connection to a Service.
type Outcome string

// The outcomes.
const (
	Forwarded Outcome = "forwarded" // sent to an endpoint
	Rejected  Outcome = "rejected"  // there is no endpoint anywhere
	Dropped   Outcome = "dropped"   // a Local policy has no endpoint on this node
	Denied    Outcome = "denied"    // the source ranges exclude the client
	Untouched Outcome = "untouched" // no rule acts on it
	Lost      Outcome = "lost"      // the address is another Service's

	// Unanswered may follow Forwarded: the client had to repeat its SYN.
	Unanswered Outcome = "unanswered"
)

// Connections counts the new connections to a Service port that had one outcome.
type Connections struct {
	Service Name    `json:"-"`
	Port    string  `json:"port"` // its name, or else its number
	Outcome Outcome `json:"outcome"`
	Count   uint64  `json:"count"`
}

// DaemonPriority is the SO_PRIORITY of the daemon's connections to the API server, and of its probes. The rules
// recognise both by it. Its low four bits are zero, so queueing disciplines treat it as the default.
const DaemonPriority = 0x6e667470
