package model

import (
	"math"
	"net/netip"
	"time"
)

// Resource is a kind of object, by its name in the API.
type Resource string

// The resources that the proxy reads.
const (
	Services       Resource = "services"
	EndpointSlices Resource = "endpointslices"
	Nodes          Resource = "nodes"
	ServiceCIDRs   Resource = "servicecidrs"
)

// RequiredResources lists the resources that the first sync waits for. A server may not offer the others.
var RequiredResources = [...]Resource{Services, EndpointSlices, Nodes}

// Annotations that the proxy reads.
const (
	BalanceAnnotation   = "nftproxy/balance"
	MetricsAnnotation   = "nftproxy/metrics"
	SlowStartAnnotation = "nftproxy/slow-start"
	SplitAnnotation     = "nftproxy/split"
	WeightAnnotation    = "nftproxy/weight" // on an EndpointSlice; the others are on a Service
)

// ProxyNameLabel on a Service leaves it to another proxy.
const ProxyNameLabel = "service.kubernetes.io/service-proxy-name"

// The reasons of the problems that conversion finds.
const (
	ReasonInvalidValue      = "InvalidValue"
	ReasonInvalidAnnotation = "InvalidAnnotation"
)

// Balance is a way to choose among a pool's endpoints.
type Balance string

// The ways to balance. The zero value stands for the proxy's default.
const (
	BalanceRandom     Balance = "random"
	BalanceSourceHash Balance = "source-hash"
)

// Service is what the proxy needs of a v1.Service.
type Service struct {
	Name    Name
	UID     string
	Created int64 // Unix seconds; the older Service wins a contested address

	// Ignored says why the Service gets no rules, naming the field. It is empty
	// for a Service that is proxied.
	Ignored string

	Ports           []ServicePort
	ClusterIPs      []netip.Addr // at most one of each family
	ExternalIPs     []netip.Addr
	LoadBalancerIPs []netip.Addr // those whose ipMode is VIP or unset
	ProxyModeIPs    []netip.Addr // those whose ipMode is Proxy, which get no rules

	// SourceRanges are the entries of loadBalancerSourceRanges that parse,
	// without host bits. Restricted is set when the list has any entry at all,
	// so that a list of typing mistakes closes the address instead of opening it.
	SourceRanges []netip.Prefix
	Restricted   bool

	InternalLocal bool // internalTrafficPolicy: Local
	ExternalLocal bool // externalTrafficPolicy: Local
	Counted       bool // MetricsAnnotation is "true"

	HealthCheckNodePort uint16        // zero unless a LoadBalancer with ExternalLocal
	Affinity            time.Duration // zero without ClientIP affinity
	Balance             Balance       // from BalanceAnnotation
	SlowStart           time.Duration // from SlowStartAnnotation
	Split               []Share       // from SplitAnnotation

	// Problems lists the values that conversion had to leave out.
	Problems []Problem
}

// Share is the part of a Service's new connections that goes to the pods whose names have a prefix.
type Share struct {
	Prefix  string
	Percent float64
}

// PercentLeft returns what a split leaves to the other pods. It is negative if the shares are too large.
func PercentLeft(split []Share) float64 {
	left := 100.0
	for _, share := range split {
		left -= share.Percent
	}
	return math.Round(left*1e6) / 1e6 // 99.9 and 0.1 leave nothing
}

// ServicePort is one port of a Service.
type ServicePort struct {
	Name     string
	Protocol Protocol
	Port     uint16
	NodePort uint16 // zero if there is none
}

// EndpointSlice is what the proxy needs of a discovery/v1 EndpointSlice.
type EndpointSlice struct {
	Name Name
	// Service is the Service in the same namespace that the slice's label
	// names. It is empty if the label is missing.
	Service string
	// Ignored says why the slice is not used, naming the field. An ignored
	// slice has no endpoints.
	Ignored   string
	Family    Family
	Ports     []SlicePort
	Endpoints []Endpoint
	PodStems  PodStems
	// Triggered is the last-change-trigger-time annotation in Unix
	// nanoseconds, or zero.
	Triggered int64
	// Weight is that of each endpoint, from WeightAnnotation: 1 to 100, or zero if unset.
	Weight uint8
	// Drained is set if WeightAnnotation is "0". The endpoints then get no new connections while the Service has
	// others.
	Drained bool
	// Problems are for the owner of the Service, and name the slice.
	Problems []Problem
}

// SlicePort is a port of an EndpointSlice that has a name and a number.
type SlicePort struct {
	Name     string
	Protocol Protocol
	Port     uint16
}

// Endpoint is one endpoint of a slice, with unset conditions filled in.
type Endpoint struct {
	Addr  netip.Addr
	Node  string // empty if nodeName is unset
	Hints *Hints // nil if there are none

	Ready, Serving, Terminating bool
	PodSuffix                   PodSuffix
}

// EndpointInfo describes an endpoint to a person. It is fetched on demand, as no rule needs it.
type EndpointInfo struct {
	Pod, Node, Zone string // each may be empty
}

// Hints are an endpoint's topology hints.
type Hints struct {
	Zones, Nodes []string
}

// Node is what the proxy needs of a v1.Node.
type Node struct {
	Name string
	UID  string
	Zone string
	// IPs holds the primary IP and then, if any, the first of the other family.
	IPs []netip.Addr
	// Addresses holds all internal and external IPs.
	Addresses []netip.Addr
	// PodCIDRs holds the first spec.podCIDRs entry of each family.
	PodCIDRs []netip.Prefix
	// Leaving is set once the Node is being deleted or the autoscaler has
	// tainted it, so that load balancers should stop using it.
	Leaving bool
}

// HealthCheck describes a Service's healthCheckNodePort. The zero value is none.
type HealthCheck struct {
	Port     uint16
	Families PerFamily[bool]
	// LocalReady counts the distinct addresses of ready endpoints on this node.
	LocalReady PerFamily[int32]
}

// Staleness says for how long the watch of a resource has been out of touch with
// the API server. That is zero while it works, and for a resource that is not offered.
type Staleness struct {
	Resource Resource `json:"resource"`
	Seconds  float64  `json:"staleSeconds"`
	// Error is the latest failure of a stale watch. It is empty until an attempt has ended.
	Error string `json:"error,omitempty"`
}
