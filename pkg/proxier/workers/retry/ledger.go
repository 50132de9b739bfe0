package retry

import (
	"cmp"
	"maps"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

const (
	// hopeless is how long after a refusal an endpoint gets no retries.
	hopeless = time.Second
	// doubtful is how long an endpoint ranks lower after a refusal. In that time it is chosen only if every other
	// endpoint has refused more recently.
	doubtful = 5 * time.Second
	// remembered is how long after its last refusal an endpoint is listed by status and explain.
	remembered = time.Minute
	// broken is for how long an endpoint must refuse before the Service's owner
	// hears of it. An exiting pod leaves its slice well within that time.
	broken = 10 * time.Second
	// warningPause separates the events of one Service.
	warningPause = 10 * time.Minute
)

// attempt is a SYN, with all its repeats.
type attempt struct {
	client   netip.AddrPort
	sequence uint32
}

// Refusing is an endpoint that has lately refused connections.
type Refusing struct {
	Service  model.Name     `json:"service"`
	Endpoint netip.AddrPort `json:"endpoint"`
	Count    int            `json:"count"`
	Since    time.Time      `json:"since"`
	Last     time.Time      `json:"last"`
}

// ledger remembers refusals, and chooses by them. It does no I/O.
type ledger struct {
	refusing map[netip.AddrPort]*Refusing
	// retries holds the attempts whose second SYN may yet be refused.
	retries map[attempt]choice
	// services has each Service that has had a refusal.
	services map[model.Name]*history
	swept    time.Time
}

// history has the times of a Service's last refusal and of its last event.
type history struct{ refused, warned time.Time }

// choice is where an attempt's next SYN is to go.
type choice struct {
	dialled, endpoint netip.AddrPort
	rules             *ruleset.FrontendRules
	pool              plan.Pool
	at                time.Time
}

func newLedger() ledger {
	return ledger{refusing: map[netip.AddrPort]*Refusing{}, retries: map[attempt]choice{}, services: map[model.Name]*history{}}
}

// refused notes a refusal. It returns the endpoint's record if the Service's owner should hear of it now.
func (l *ledger) refused(service model.Name, endpoint netip.AddrPort, now time.Time) *Refusing {
	l.sweep(now)
	r := l.refusing[endpoint]
	if r == nil || now.Sub(r.Last) > remembered {
		r = &Refusing{Endpoint: endpoint, Since: now}
		l.refusing[endpoint] = r
	}
	r.Service, r.Last = service, now
	r.Count++

	h := cmp.Or(l.services[service], &history{})
	h.refused = now
	l.services[service] = h
	if now.Sub(r.Since) < broken || now.Sub(h.warned) < warningPause {
		return nil
	}
	h.warned = now
	return r
}

// hasChoices reports whether the rules may still hold a choice that was made for a Service.
func (l *ledger) hasChoices(service model.Name, now time.Time) bool {
	h := l.services[service]
	return h != nil && now.Sub(h.refused) <= ruleset.RetryTimeout
}

// sweep forgets old refusals and choices, at most once a second. The rules limit the rate of
// refusals that they log, so this bounds the size of the ledger.
func (l *ledger) sweep(now time.Time) {
	if now.Sub(l.swept) < time.Second {
		return
	}
	l.swept = now
	maps.DeleteFunc(l.refusing, func(_ netip.AddrPort, r *Refusing) bool { return now.Sub(r.Last) > remembered })
	maps.DeleteFunc(l.retries, func(_ attempt, c choice) bool { return now.Sub(c.at) > ruleset.RetryTimeout })
}

// choose returns the member of a pool that is likeliest to accept: one that has not refused lately, or else the
// one that refused longest ago. Among equals it draws lots, so that they share the retries by their weights.
// The same seed gives the same member, whichever others come and go.
func (l *ledger) choose(pool plan.Backends, seed uint32, now time.Time) (best netip.AddrPort, found bool) {
	var bestQuiet time.Duration
	var bestLot float64
	for _, b := range pool {
		quiet := doubtful
		if r := l.refusing[b.Target()]; r != nil {
			quiet = min(now.Sub(r.Last), doubtful)
		}
		if b.Weight == 0 || quiet < hopeless {
			continue
		}
		lot := lotOf(b, seed)
		if quiet > bestQuiet || quiet == bestQuiet && lot > bestLot {
			best, found = b.Target(), true
			bestQuiet, bestLot = quiet, lot
		}
	}
	return best, found
}

// lotOf draws a member's lot. Its chance of drawing the highest is its share of the weights:
// https://en.wikipedia.org/wiki/Rendezvous_hashing#Weighted_rendezvous_hash
func lotOf(b plan.Backend, seed uint32) float64 {
	var source rand.PCG
	source.Seed(uint64(seed), uint64(rule.HashOfDest(b.Target(), math.MaxUint32)))
	uniform := (float64(source.Uint64()>>12) + 0.5) / (1 << 52)
	return float64(b.Weight) / -math.Log(uniform)
}

// forget drops a deleted Service, and reports whether it ever had a refusal.
func (l *ledger) forget(service model.Name) bool {
	_, had := l.services[service]
	delete(l.services, service)
	return had
}

func (l *ledger) list(now time.Time) (list []Refusing) {
	for _, r := range l.refusing {
		if now.Sub(r.Last) <= remembered {
			list = append(list, *r)
		}
	}
	slices.SortFunc(list, func(a, b Refusing) int { return cmp.Or(a.Service.Compare(b.Service), a.Endpoint.Compare(b.Endpoint)) })
	return list
}
