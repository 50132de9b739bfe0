package explain

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/proxier"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

const (
	// mostLookups keeps the check of the largest Service to a fraction of a second.
	mostLookups = 50_000
	// A sync commits before it shows in the view. settleTime covers that gap.
	settleTime = 50 * time.Millisecond
	mostChecks = 3
)

// Live is what only a running daemon has.
type Live struct {
	Kernel      Kernel
	Connections func(model.Name) ([]metrics.ServiceConnections, error)
	// Interface names the link that leads to an address, or returns "".
	Interface func(netip.Addr) string
}

// Kernel reads the rules. It should not be the reader that syncs use.
type Kernel interface {
	Serving(model.Family) (bool, error)
	Has(rule.Table, rule.Element) (bool, error)
	HasKey(rule.Table, rule.Element) (bool, error)
	Records(model.Family, *rule.Set) ([]rule.Record, error)
}

// Agreement is the result of looking a Service's elements up in the kernel.
type Agreement struct {
	Agrees  bool `json:"agrees"`
	Lookups int  `json:"lookups"`
	// Partial is set if the Service has more elements than were looked up.
	Partial bool `json:"partial,omitempty"`
	// Changing is set if syncs kept overtaking the check, which then proves nothing.
	Changing    bool     `json:"changing,omitempty"`
	Differences []string `json:"differences,omitempty"`
}

// inspect returns a Service's state, and how the kernel compares with it.
func (in *inquiry) inspect(name model.Name) (proxier.Inspection, *Agreement, error) {
	state := in.view.Inspect(name)
	for check := 1; ; check++ {
		if in.live == nil || state.Program == nil || len(state.Program.Routes) == 0 {
			return state, nil, nil
		}
		a, err := in.compare(state)
		if err != nil || a.Agrees {
			return state, a, err
		}
		// One address may be that of thousands of Services.
		if in.pauses++; in.pauses <= mostChecks {
			time.Sleep(settleTime)
		}
		next := in.view.Inspect(name)
		if next.Program == state.Program && next.Generation == state.Generation {
			return next, a, nil
		}
		if check == mostChecks {
			return next, &Agreement{Changing: true}, nil
		}
		state = next
	}
}

func (in *inquiry) compare(state proxier.Inspection) (*Agreement, error) {
	a := new(Agreement)
	var seen model.PerFamily[bool]
	for e := range state.Program.Expectations(func(r *ruleset.Route) bool { return in.asks(r.Frontend.Frontend) }) {
		if a.Partial = a.Lookups == mostLookups; a.Partial {
			break
		}
		a.Lookups++
		if !seen[e.Family] {
			seen[e.Family] = true
			if serving, err := in.live.Kernel.Serving(e.Family); err != nil {
				return nil, err
			} else if !serving {
				a.Differences = append(a.Differences, fmt.Sprintf("the %s table is missing, dormant or not hooked in", e.Family))
			}
		}
		if difference, err := in.lookUp(rule.Table{Family: e.Family, Generation: state.Generation}, e); err != nil {
			return nil, err
		} else if difference != "" {
			a.Differences = append(a.Differences, difference)
		}
	}
	a.Agrees = len(a.Differences) == 0
	return a, nil
}

// lookUp says how the kernel fails an expectation, or returns "".
func (in *inquiry) lookUp(t rule.Table, e ruleset.Expectation) (string, error) {
	if e.Absent {
		if has, err := in.live.Kernel.HasKey(t, e.Element); !has {
			return "", err
		}
		return fmt.Sprintf("%s should not have %s", t.SetName(e.Set), e.Key()), nil
	}
	if has, err := in.live.Kernel.Has(t, e.Element); has || err != nil {
		return "", err
	}
	return fmt.Sprintf("%s lacks %s", t.SetName(e.Set), t.Element(e.Element)), nil
}

// addLive adds the counters, and the client's affinity records.
func (in *inquiry) addLive(s *Service, program *ruleset.Program) error {
	counts, err := in.live.Connections(s.Name)
	if err != nil {
		return fmt.Errorf("read the counters: %w", err)
	}
	for _, c := range counts {
		s.Connections = append(s.Connections, Connections{c.Port, Outcome(c.Outcome), c.Count})
	}
	var stuckTo []netip.Addr
	for _, m := range program.Records {
		if !in.from.IsValid() || m.Family != model.FamilyOf(in.from) {
			continue
		}
		records, err := in.live.Kernel.Records(m.Family, m.Set)
		if err != nil {
			return err
		}
		for _, r := range records {
			if r.Client == in.from && !slices.Contains(stuckTo, r.Endpoint) {
				stuckTo = append(stuckTo, r.Endpoint)
				s.note("spec.sessionAffinity keeps %s with %s, until it has been idle for another %v", r.Client, r.Endpoint, r.Left.Round(time.Second))
			}
		}
	}
	return nil
}
