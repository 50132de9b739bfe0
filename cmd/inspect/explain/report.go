// Package explain says what one node does with connections to a Service, and why.
//
// It decides nothing about packets itself, so that it cannot disagree with the daemon. Outcomes, pools and masquerading
// come from package ruleset, and the reasons for them from package plan. A report is built in steps:
//
//  1. In the daemon, [Explain] describes the installed rules, and gives each Service a first verdict. It reads the
//     kernel only if it is given a [Live].
//  2. Still in the daemon, [Report.AddTraffic] and [Report.AddRefusals] add what is known of real connections.
//  3. The report goes as JSON to the command's process. There [Report.FindInterceptions] reads other programs' rules,
//     and [Report.Probe] connects to the endpoints if the user asked for that.
//  4. [Report.Weigh] turns all this evidence into findings, which can only lower a verdict.
//
// Without a daemon, the command runs Explain, AddTraffic and Weigh itself, on a preview: the rules that the daemon
// would make of some objects.
package explain

import (
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Report answers a [Query].
type Report struct {
	Target string     `json:"target"`
	From   netip.Addr `json:"from,omitzero"`
	Node   string     `json:"node"`
	// Stale says why the node's objects may be out of date.
	Stale string `json:"stale,omitempty"`
	// Services has each Service whose spec lists the target. If several claim an address, the one that got it is first.
	Services []Service `json:"services,omitempty"`
	// Unserved is set if no Service has the target.
	Unserved *Unserved `json:"unserved,omitempty"`
}

// Good reports whether some Service has the target, and none is failing.
func (r *Report) Good() bool {
	return r.Unserved == nil && !slices.ContainsFunc(r.Services, func(s Service) bool { return s.Verdict == Failing })
}

// Unserved is a target that no Service has.
type Unserved struct {
	// Outcome is empty unless the target is an address and port.
	Outcome model.Outcome `json:"outcome,omitempty"`
	Reason  string        `json:"reason"`
	Nearest []Match       `json:"nearest,omitempty"`
}

// Match is a target that may have been meant.
type Match struct {
	Service model.Name `json:"service"`
	Address string     `json:"address,omitempty"`
}

// Verdict sums a Service up.
type Verdict string

// The verdicts.
const (
	OK      Verdict = "ok"      // every connection is forwarded, and no endpoint is known to fail
	Limited Verdict = "limited" // some are not, or the Service has a problem
	Failing Verdict = "failing" // none is, or the kernel differs from the plan
	Ignored Verdict = "ignored" // the proxy is not meant to serve it
)

// Service is the part of one Service that the target covers.
type Service struct {
	Name    model.Name `json:"name"`
	Verdict Verdict    `json:"verdict"`
	Summary string     `json:"summary"`
	// Findings has every fault, the gravest first. Summary repeats the first.
	Findings []screen.Finding `json:"findings,omitempty"`
	// Unchecked lists what could be wrong in spite of the verdict.
	Unchecked []string `json:"unchecked,omitempty"`
	// Outcome is set if the target is an address and port that the Service has no rules for.
	Outcome model.Outcome `json:"outcome,omitempty"`
	// Pending is set while the kernel lacks the latest change to the objects.
	Pending bool `json:"pending,omitempty"`

	Balance         model.Balance `json:"balance,omitempty"`
	AffinitySeconds int           `json:"affinitySeconds,omitempty"`

	Addresses []Address `json:"addresses,omitempty"`
	Pools     []Pool    `json:"pools,omitempty"`
	// Unmatched holds the endpoints of EndpointSlices whose ports do not match the Service's.
	Unmatched []Unused `json:"unmatched,omitempty"`

	Problems []model.Problem `json:"problems,omitempty"`
	Notes    []string        `json:"notes,omitempty"`

	// Traffic has an entry for each endpoint. Without a daemon, an entry has only the endpoint's pod, node and zone.
	Traffic []Traffic `json:"traffic,omitempty"`

	// The rest needs a daemon.
	Intercepted []string            `json:"intercepted,omitempty"`
	Kernel      *Agreement          `json:"kernel,omitempty"`
	Connections []model.Connections `json:"connections,omitempty"`

	probed bool
}

// Address is one destination of a Service port.
type Address struct {
	Kind string `json:"kind"`
	// IP is unspecified for a NodePort, which answers on the addresses in On.
	IP       netip.Addr     `json:"ip"`
	On       []netip.Addr   `json:"on,omitempty"`
	Port     uint16         `json:"port"`
	Protocol model.Protocol `json:"protocol"`
	Paths    []Path         `json:"paths"`
}

// Frontend returns a as the rules know it.
func (a Address) Frontend() model.Frontend {
	return model.Frontend{Addr: a.IP, Port: a.Port, Protocol: a.Protocol}
}

func (a Address) String() string { return a.Frontend().String() }

// Path is what happens to connections from one kind of client to one address.
type Path struct {
	// From is pod, node or outside; or "others" for those not in Within.
	From string `json:"from"`
	// Within, if set, limits the path to clients in these ranges.
	Within  []netip.Prefix `json:"within,omitempty"`
	Outcome model.Outcome  `json:"outcome"`
	// Reason is set unless the connection is forwarded.
	Reason string `json:"reason,omitempty"`

	Pool        string `json:"pool,omitempty"`
	Masqueraded bool   `json:"masqueraded"`
	// These are the exceptions to Masqueraded. Hairpin says that the client is itself an endpoint, and is masqueraded
	// when it is sent to itself. HostNetwork says that some endpoints have this node's own addresses, and that
	// connections to those are not masqueraded.
	Hairpin     bool `json:"hairpin,omitempty"`
	HostNetwork bool `json:"hostNetwork,omitempty"`
	// Relayed says that the daemon makes a connection of its own to the endpoint.
	Relayed bool `json:"relayed,omitempty"`
}

// Pool is the endpoints that some paths choose from.
type Pool struct {
	Name      string           `json:"name"`
	Protocol  model.Protocol   `json:"protocol"`
	Endpoints []netip.AddrPort `json:"endpoints"`
	// Weights has an entry for each endpoint, unless all have the default of 100.
	Weights []float64 `json:"weights,omitempty"`
	// Percents is set with Weights, and has each endpoint's share of new connections.
	Percents []float64 `json:"percents,omitempty"`
	Unused   []Unused  `json:"unused,omitempty"`
}

// Unused is an endpoint that gets no connections.
type Unused struct {
	IP     netip.Addr `json:"ip"`
	Port   uint16     `json:"port,omitempty"`
	Pod    string     `json:"pod,omitempty"`
	Node   string     `json:"node,omitempty"`
	Slice  string     `json:"slice,omitempty"`
	Reason string     `json:"reason"`
	// Lacks names the ports of the Service that other endpoints serve, but that no EndpointSlice gives this one.
	Lacks string `json:"lacks,omitempty"`
	// SetAside is set if it would be used, but its node seems dead.
	SetAside bool `json:"setAside,omitempty"`
}

func (u Unused) address() netip.AddrPort { return netip.AddrPortFrom(u.IP, u.Port) }

func (u Unused) String() string {
	if u.Pod == "" {
		return u.IP.String()
	}
	return u.Pod
}
