package explain

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

const (
	// maxLookups keeps the check of the largest Service to a fraction of a second.
	maxLookups = 50_000
	// maxChecks is how often the check is tried on a Service that keeps changing.
	maxChecks = 3
)

// Live gives access to the kernel's state, which only a running daemon has.
type Live struct {
	// Kernel has a netlink socket of its own, so that no sync waits for a query.
	Kernel      nft.Reader
	Connections func(model.Name) ([]model.Connections, error)
}

// Agreement is the result of looking a Service's elements up in the kernel.
type Agreement struct {
	Agrees  bool `json:"agrees"`
	Lookups int  `json:"lookups"`
	// Partial is set if the Service has more elements than were looked up.
	Partial bool `json:"partial,omitempty"`
	// Changing is set if a sync changed the Service during every try of the check, so that there is no result.
	Changing    bool     `json:"changing,omitempty"`
	Differences []string `json:"differences,omitempty"`
}

// inspect returns a Service's state, and how the kernel compares with it. Syncs go on meanwhile, so a difference may
// only mean that the kernel is ahead of the state that was read. A difference is therefore reported only if the
// Service's rules are still the same afterwards. Otherwise the check is repeated with the new rules.
func (in *explainer) inspect(name model.Name) (proxier.Inspection, *Agreement, error) {
	state := in.view.Inspect(name)
	for check := 1; ; check++ {
		if in.live == nil || state.Rules == nil || len(state.Rules.Frontends) == 0 {
			return state, nil, nil
		}
		a, err := in.compare(state)
		if err != nil || a.Agrees {
			return state, a, err
		}
		in.view.CatchUp() // a commit may not have shown in the view yet
		next := in.view.Inspect(name)
		if next.Rules == state.Rules && next.Generation == state.Generation {
			return next, a, nil
		}
		if check == maxChecks {
			return next, &Agreement{Changing: true}, nil
		}
		state = next
	}
}

func (in *explainer) compare(state proxier.Inspection) (*Agreement, error) {
	a := new(Agreement)
	var seen model.PerFamily[bool]
	table := in.view.Host().Table()
	for e := range state.Rules.Expectations(func(r *ruleset.FrontendRules) bool { return in.asks(r.Key()) }) {
		a.Partial = a.Lookups == maxLookups
		if a.Partial {
			break
		}
		a.Lookups++
		if !seen[e.Family] {
			seen[e.Family] = true
			if serving, _, err := in.live.Kernel.Serving(table, e.Family); err != nil {
				return nil, err
			} else if !serving {
				a.Differences = append(a.Differences,
					fmt.Sprintf("the %s table is missing, dormant or not hooked in", e.Family))
			}
		}
		if difference, err := in.lookUp(rule.Table{Name: table, Family: e.Family, Generation: state.Generation}, e); err != nil {
			return nil, err
		} else if difference != "" {
			a.Differences = append(a.Differences, difference)
		}
	}
	a.Agrees = len(a.Differences) == 0
	return a, nil
}

// lookUp checks that the kernel has an element, or lacks it if e says so. It describes the difference, or returns "".
func (in *explainer) lookUp(t rule.Table, e ruleset.Expectation) (string, error) {
	stored, err := in.live.Kernel.LookUp(t, e.Element)
	switch {
	case e.Absent && stored.Found:
		return fmt.Sprintf("%s should not have %s", t.SetName(e.Set), e.Key()), nil
	case !e.Absent && !stored.Same:
		return fmt.Sprintf("%s lacks %s", t.SetName(e.Set), e.Element), err
	}
	return "", err
}

// addLive adds the counters, and the client's affinity records.
func (d *description) addLive() (err error) {
	d.Connections, err = d.live.Connections(d.Name)
	if err != nil {
		return fmt.Errorf("read the counters: %w", err)
	}
	read := func(key rule.Element) (token uint32, left time.Duration) {
		stored, readErr := d.live.Kernel.LookUp(rule.Table{Name: d.host.Table(), Family: model.FamilyOf(d.from)}, key)
		err = errors.Join(err, readErr)
		return stored.Token, stored.Left
	}
	var stuckTo []netip.Addr
	for i := range d.state.Rules.Frontends {
		r := &d.state.Rules.Frontends[i]
		if !d.from.IsValid() || !d.asks(r.Key()) {
			continue
		}
		fate := d.host.Follow(r, ruleset.Packet{To: r.Key(), Origin: d.origins()[0], Source: d.from})
		if endpoint, left, ok := r.Recall(fate.Pool, d.from, read); ok && !slices.Contains(stuckTo, endpoint.Addr()) {
			stuckTo = append(stuckTo, endpoint.Addr())
			d.note("spec.sessionAffinity keeps %s with %s, until it has been idle for another %v",
				d.from, endpoint.Addr(), left.Round(time.Second))
		}
	}
	return err
}
