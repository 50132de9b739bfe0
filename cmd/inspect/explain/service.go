package explain

import (
	"cmp"
	"fmt"
	"net/http"
	"net/netip"
	"reflect"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// description is the work on one Service that has been synced.
type description struct {
	*explainer
	*Service
	state proxier.Inspection

	reasons      *plan.Reasons
	excluded     map[poolKey][]plan.Exclusion
	poolNames    map[poolKey]string
	emptyBecause map[*plan.Port]string
}

// service returns nil if there is no such Service.
func (in *explainer) service(name model.Name) (*Service, error) {
	state, agreement, err := in.inspect(name)
	if err != nil {
		return nil, err
	}
	s := &Service{Name: name, Pending: state.Pending, Problems: state.Problems, Kernel: agreement}
	switch {
	case state.Rules == nil && state.Service == nil:
		return nil, nil
	case state.Rules == nil:
		s.Verdict, s.Summary, s.Pending = Failing, "it has no rules yet, because no sync has succeeded since it appeared", true
		return s, nil
	}
	d := &description{
		explainer: in, Service: s, state: state, poolNames: map[poolKey]string{}, emptyBecause: map[*plan.Port]string{},
	}
	d.describe()
	if in.live != nil {
		err = d.addLive()
	}
	return s, err
}

func (d *description) describe() {
	installed := d.state.Rules.Plan
	// Addresses and pools are those installed. Only the latest objects can give reasons.
	latest, why := plan.Explain(plan.Input{
		Service: cmp.Or(d.state.Service, installed.Service), Slices: d.state.Slices,
		Node: d.host.Node, Observed: installed.Observed,
	})
	d.Pending = d.Pending || d.state.Service == nil || !reflect.DeepEqual(latest.Ports, installed.Ports)
	if installed.Service.Ignored != "" {
		d.Verdict, d.Summary = Ignored, installed.Service.Ignored
		return
	}
	d.Balance, d.AffinitySeconds = model.BalanceRandom, int(installed.Service.Affinity.Seconds())
	if installed.Hashed {
		d.Balance = model.BalanceSourceHash
	}
	d.reasons, d.excluded = why, groupExclusions(why)
	for _, note := range why.Notes {
		d.Notes = append(d.Notes, note.Text)
	}
	for _, e := range why.Unmatched {
		d.Unmatched = append(d.Unmatched, Unused{IP: e.Addr, Slice: e.Slice, Reason: e.Reason})
	}
	d.addAddresses()
	d.addNotes()
	if d.onlyRelayed() {
		d.Balance = model.BalanceRandom // all of the relay's clients have one address
	}
	d.Verdict, d.Summary = d.judge()
}

func (d *description) onlyRelayed() bool {
	return len(d.Addresses) > 0 && !slices.ContainsFunc(d.Addresses, func(a Address) bool { return !a.Paths[0].Relayed })
}

// addAddresses keeps the order of the Service's spec.
func (d *description) addAddresses() {
	rules := d.state.Rules
	losses := map[model.Frontend]ruleset.Loss{}
	for _, loss := range rules.Losses {
		losses[loss.Key()] = loss
	}
	for i := range rules.Plan.Ports {
		for _, f := range rules.Plan.Ports[i].Frontends {
			if !d.asks(f.Frontend) {
				continue
			}
			if loss, lost := losses[f.Frontend]; lost {
				d.Addresses = append(d.Addresses, d.address(f, model.Lost, loss.Problem.Message))
			} else if r := rules.Frontend(f.Frontend); r != nil {
				d.Addresses = append(d.Addresses, d.frontend(r))
			}
		}
	}
}

func (s *Service) note(format string, args ...any) {
	if text := fmt.Sprintf(format, args...); !slices.Contains(s.Notes, text) {
		s.Notes = append(s.Notes, text)
	}
}

func (d *description) addNotes() {
	s, p := d.host.Settings, d.state.Rules.Plan
	for _, a := range d.Addresses {
		switch family := model.FamilyOf(a.IP); {
		case !s.DetectsPods(family) && p.Service.ExternalLocal:
			d.note("%s pods count as outside clients, because detectLocalMode has no range for them", family)
		case s.PodInterface != "" && d.from.IsValid() && len(d.origins()) > 1:
			d.note("%s counts as a pod if its packets come in on an interface that matches %q", d.from, s.PodInterface)
		}
	}
	if p.Service.HealthCheckNodePort != 0 && len(d.state.Rules.Frontends) > 0 {
		d.note("%s", d.healthCheck())
	}
}

func (d *description) localReady() int { return int(slices.Max(d.state.Rules.Plan.LocalReady[:])) }

func (d *description) healthCheck() string {
	status := http.StatusOK
	if d.localReady() == 0 {
		status = http.StatusServiceUnavailable
	}
	return fmt.Sprintf("spec.healthCheckNodePort %d should answer %d, for %s on this node",
		d.state.Rules.Plan.Service.HealthCheckNodePort, status, model.Count(d.localReady(), "ready endpoint"))
}

// judge puts first what most needs to be put right.
func (d *description) judge() (Verdict, string) {
	if d.Kernel != nil && len(d.Kernel.Differences) > 0 {
		return Failing, "the kernel's rules were changed from outside, and have not been repaired yet"
	}
	if len(d.Addresses) == 0 {
		return d.judgeNoAddress()
	}
	failure, forwarded := firstFailure(d.Addresses)
	switch {
	case !forwarded:
		return Failing, failure
	case failure != "":
		return Limited, failure
	case len(d.Problems) > 0:
		return Limited, d.Problems[len(d.Problems)-1].Message // the last is the gravest
	case d.Pending:
		return Limited, "its latest change has not reached the kernel"
	}
	if len(d.Unmatched) > 0 || slices.ContainsFunc(d.Pools, func(p Pool) bool { return len(p.Unused) > 0 }) {
		return OK, "every connection is forwarded, though not to every endpoint"
	}
	return OK, "every connection is forwarded"
}

// firstFailure describes a path that is not forwarded, and reports whether any is.
func firstFailure(addresses []Address) (failure string, forwarded bool) {
	var first Path
	fates := map[string]bool{}
	for _, a := range addresses {
		for _, p := range groupPaths(a.Paths) {
			fates[everyConnection(p)] = true
			if p.Outcome == model.Forwarded {
				forwarded = true
			} else if failure == "" || first.Outcome == model.Denied && p.Outcome != model.Denied { // source ranges deny on purpose
				first, failure = p, fmt.Sprintf("connections from %s to %s are %s: %s", p.From, a, p.Outcome, p.Reason)
			}
		}
	}
	if !forwarded && len(fates) == 1 {
		failure = everyConnection(first)
	}
	return failure, forwarded
}

func everyConnection(p Path) string {
	return fmt.Sprintf("every connection is %s: %s", p.Outcome, p.Reason)
}

// judgeNoAddress says why nothing that the query asks about has rules.
func (d *description) judgeNoAddress() (Verdict, string) {
	rules := d.state.Rules
	if d.nodePorts && d.port == rules.Plan.Service.HealthCheckNodePort && len(rules.Frontends) > 0 {
		if d.localReady() == 0 {
			return Failing, d.healthCheck()
		}
		return OK, d.healthCheck()
	}
	about := func(addrs ...netip.Addr) bool {
		return len(rules.Frontends) == 0 || d.addr.IsValid() && slices.Contains(addrs, d.addr)
	}
	for _, p := range slices.Backward(d.Problems) {
		if about(p.Addr) {
			return Failing, p.Message
		}
	}
	for _, note := range d.reasons.Notes {
		if about(note.Addrs...) {
			return Ignored, note.Text
		}
	}
	if i := slices.IndexFunc(d.Problems, func(p model.Problem) bool { return p.Reason == plan.ReasonOverLimit }); i >= 0 {
		return Failing, d.Problems[i].Message
	}
	return Failing, fmt.Sprintf("spec.ipFamilies has no %s that this node serves", model.FamilyOf(cmp.Or(d.from, d.addr)))
}

// groupPaths merges the paths that differ only in their client.
func groupPaths(paths []Path) (groups []Path) {
	for _, p := range paths {
		i := slices.IndexFunc(groups, func(g Path) bool {
			g.From = p.From
			return reflect.DeepEqual(g, p)
		})
		if i < 0 {
			groups = append(groups, p)
		} else {
			groups[i].From += ", " + p.From
		}
	}
	if len(groups) == 1 && len(paths) > 2 {
		groups[0].From = "anywhere"
	}
	return groups
}
