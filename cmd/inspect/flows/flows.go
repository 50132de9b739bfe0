// Package flows sums up a node's live connections by Service and endpoint.
package flows

import (
	"cmp"
	"maps"
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	// recent is how far back answered and unanswered connections are counted against each other.
	recent = 30 * time.Second
	// minMissed is how many recent connections must be unanswered before their number counts against an endpoint.
	// Otherwise one lost attempt could be the majority at an endpoint with little traffic.
	minMissed = 3
	dnsPort   = 53
	never     = time.Duration(math.MaxInt64)
)

// Services describes the installed rules.
type Services interface {
	// Owner names the Service that has a destination, if that Service is asked about.
	Owner(model.Frontend) (model.Name, bool)
	// Addresses returns those of all the endpoints in a Service's slices, ready or not.
	Addresses(model.Name) map[netip.Addr]bool
}

// Service holds the connections to a Service's addresses.
type Service struct {
	Name       model.Name `json:"name"`
	Open       int        `json:"open"`
	Unanswered int        `json:"unanswered"`
	Endpoints  []Endpoint `json:"endpoints"`
}

// Endpoint counts a Service's connections that go to one address after DNAT.
type Endpoint struct {
	Address  netip.AddrPort `json:"address"`
	Protocol model.Protocol `json:"protocol"`
	Pod      string         `json:"pod,omitempty"`
	Node     string         `json:"node,omitempty"`
	Open     int            `json:"open"`
	// Unanswered counts those that have waited for a second or more.
	Unanswered int `json:"unanswered"`
	// Closed counts those that ended lately, which conntrack remembers for up to two minutes.
	Closed int `json:"closed"`

	// Silent is set if new connections to it go unanswered.
	Silent bool `json:"silent"`
	// Left is set if it is in none of the Service's slices, and still holds connections.
	Left bool `json:"left"`
	// Untranslated is set if the connections had no DNAT, so that Address is the Service's own and not an endpoint's.
	Untranslated bool `json:"untranslated,omitempty"`
}

// Compare orders endpoints by address and protocol.
func (e Endpoint) Compare(o Endpoint) int {
	return cmp.Or(e.Address.Compare(o.Address), cmp.Compare(e.Protocol.String(), o.Protocol.String()))
}

// tally is the evidence on one endpoint.
type tally struct {
	Endpoint
	// How long ago the last answered and the last unanswered flow were active.
	lastHeard, lastMissed time.Duration
	heard, missed         int // of the recent flows
	dns                   bool
}

// counter sums up conntrack entries one at a time. It keeps none of them, so its memory grows only with the endpoints.
type counter struct {
	services Services
	tallies  map[model.Name]map[model.Frontend]*tally
}

// Read goes through the conntrack table once.
func Read(services Services) ([]Service, error) {
	var table conntrack.Table
	defer table.Close()
	timeouts := conntrack.ReadTimeouts()
	c := counter{services, map[model.Name]map[model.Frontend]*tally{}}
	err := table.DumpAll(func(f conntrack.Flow) { c.add(f, timeouts.Idle(f)) })
	return c.result(), err
}

func (c counter) add(f conntrack.Flow, idle time.Duration) {
	name, asked := c.services.Owner(model.FrontendAt(f.Destination, f.Protocol))
	answered := f.State == conntrack.Open || f.State == conntrack.Closed
	if !asked || !answered && idle < time.Second {
		return
	}
	if c.tallies[name] == nil {
		c.tallies[name] = map[model.Frontend]*tally{}
	}
	key := model.FrontendAt(f.Target, f.Protocol)
	t := c.tallies[name][key]
	if t == nil {
		t = &tally{Endpoint: Endpoint{Address: f.Target, Protocol: f.Protocol}, lastHeard: never, lastMissed: never}
		c.tallies[name][key] = t
	}
	t.Untranslated = f.Target == f.Destination
	t.dns = t.dns || f.Destination.Port() == dnsPort

	switch f.State {
	case conntrack.Open:
		t.Open++
	case conntrack.Closed:
		t.Closed++
	case conntrack.Unanswered:
		t.Unanswered++
		t.lastMissed = min(t.lastMissed, idle)
	case conntrack.HalfOpen:
		t.Unanswered++
	}
	if answered {
		t.lastHeard = min(t.lastHeard, idle)
	}
	switch {
	case idle > recent:
	case answered:
		t.heard++
	default:
		t.missed++
	}
}

// silent reports whether the endpoint seems not to answer. Either its latest unanswered attempt is newer than all
// activity on its answered connections, or most of its recent connections are unanswered. The second test finds an
// endpoint whose old connections still work, while new ones fail.
func (t *tally) silent() bool {
	return t.lastHeard > t.lastMissed || t.missed >= minMissed && t.missed > t.heard
}

func (c counter) result() []Service {
	services := []Service{}
	for _, name := range slices.SortedFunc(maps.Keys(c.tallies), model.Name.Compare) {
		// Some UDP servers, such as syslog, never reply, and that is no fault. So a UDP endpoint can be silent only if
		// the Service is DNS, or if some endpoint of it has replied.
		repliesToUDP := false
		for key, t := range c.tallies[name] {
			repliesToUDP = repliesToUDP || key.Protocol == model.UDP && (t.dns || t.Open > 0)
		}
		s, listed := Service{Name: name}, c.services.Addresses(name)
		for key, t := range c.tallies[name] {
			isListed := listed[key.Addr]
			t.Untranslated = t.Untranslated && !isListed
			t.Left = !isListed && !t.Untranslated && t.Open > 0
			t.Silent = isListed && t.silent() && (key.Protocol != model.UDP || repliesToUDP)
			s.Open += t.Open
			s.Unanswered += t.Unanswered
			s.Endpoints = append(s.Endpoints, t.Endpoint)
		}
		slices.SortFunc(s.Endpoints, Endpoint.Compare)
		services = append(services, s)
	}
	return services
}
