package explain

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/proxier"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// description holds the state needed to describe one Service that has rules.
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
		s.Pending = true
		s.addFinding(Failing, screen.Finding{Seen: "it has no rules yet, because no sync has succeeded since it appeared"})
		return s, nil
	}
	// Nodes receive EndpointSlices in different orders. Unless they list the same endpoints first in their findings,
	// the plugin takes them to disagree.
	state.Slices = slices.SortedFunc(slices.Values(state.Slices), func(a, b *model.EndpointSlice) int {
		return a.Name.Compare(b.Name)
	})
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
	// The report shows the installed rules, but an installed plan keeps no reasons. So the latest objects are planned
	// again to get those. If the two plans differ, a change has not reached the kernel yet.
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
	d.addUnmatched()
	d.addAddresses()
	d.addNotes()
	if d.onlyRelayed() {
		d.Balance = model.BalanceRandom // the localhost relay does not hash, since all its clients have one address
	}
	d.judge()
}

func (d *description) addUnmatched() {
	lacking := map[netip.Addr][]string{}
	for _, port := range d.state.Rules.Plan.Ports {
		if port.HasEndpoints && slices.ContainsFunc(port.Frontends, func(f plan.Frontend) bool { return d.asks(f.Frontend) }) {
			for addr := range withoutPort(d.state.Slices, port) {
				lacking[addr] = append(lacking[addr], fmt.Sprintf("%d/%s", port.Port, port.Protocol))
			}
		}
	}
	for _, e := range d.reasons.Unmatched {
		d.Unmatched = append(d.Unmatched,
			Unused{IP: e.Addr, Slice: e.Slice, Reason: e.Reason, Lacks: strings.Join(lacking[e.Addr], ", ")})
	}
}

// withoutPort returns the ready endpoints for which no EndpointSlice lists the port. An endpoint can be in several
// slices, each with some of the Service's ports, so all slices must be looked at.
func withoutPort(all []*model.EndpointSlice, port plan.Port) map[netip.Addr]bool {
	has := map[netip.Addr]bool{}
	for _, slice := range all {
		offered := slices.ContainsFunc(slice.Ports, func(p model.SlicePort) bool {
			return p.Name == port.Name && p.Protocol == port.Protocol
		})
		for _, e := range slice.Endpoints {
			if slice.Family == port.Family && e.Ready {
				has[e.Addr] = has[e.Addr] || offered
			}
		}
	}
	maps.DeleteFunc(has, func(_ netip.Addr, offered bool) bool { return offered })
	return has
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

// addFinding records a fault, whose verdict is Limited or Failing. The first fault becomes the summary and sets the
// Service's verdict. A later one takes its place only if it lowers the verdict from Limited to Failing.
func (s *Service) addFinding(verdict Verdict, f screen.Finding) {
	if s.found(f.Seen) {
		return
	}
	place := len(s.Findings)
	if place == 0 || verdict == Failing && s.Verdict != Failing {
		place, s.Verdict, s.Summary = 0, verdict, f.Seen
	}
	s.Findings = slices.Insert(s.Findings, place, f)
}

// found reports whether some finding ends with text. A finding about a path ends with its reason, which may also be the
// message of a problem, and the user should read that only once.
func (s *Service) found(text string) bool {
	return slices.ContainsFunc(s.Findings, func(f screen.Finding) bool { return strings.HasSuffix(f.Seen, text) })
}

// judge gives the verdict that follows from the rules alone. It adds the findings in order of urgency.
func (d *description) judge() {
	d.Verdict, d.Summary = OK, "every connection is forwarded"
	if len(d.Unmatched) > 0 || slices.ContainsFunc(d.Pools, func(p Pool) bool { return len(p.Unused) > 0 }) {
		d.Summary += ", though not to every endpoint"
	}
	if d.Kernel != nil && len(d.Kernel.Differences) > 0 {
		d.addFinding(Failing, screen.Finding{Seen: "the kernel's rules were changed from outside, and have not been repaired yet"})
	}
	if len(d.Addresses) == 0 {
		if verdict, summary := d.judgeNoAddress(); verdict == Failing {
			d.addFinding(verdict, screen.Finding{Seen: summary})
		} else if d.Verdict == OK {
			d.Verdict, d.Summary = verdict, summary
		}
		return
	}
	verdict, failures := pathFailures(d.Addresses)
	for _, failure := range failures {
		d.addFinding(verdict, screen.Finding{Seen: failure})
	}
	// The last problems are those of lost addresses and missing pools, which make the best summary.
	for _, p := range slices.Backward(d.Problems) {
		d.addFinding(Limited, screen.Finding{Seen: p.Message})
	}
	if d.Pending {
		d.addFinding(Limited, screen.Finding{Seen: "its latest change has not reached the kernel"})
	}
}

// pathFailures describes the connections that are not forwarded, with one example for each outcome and reason. The
// verdict is Failing if no connection is forwarded, and otherwise Limited.
func pathFailures(addresses []Address) (verdict Verdict, failures []string) {
	verdict = Failing
	var fates, denials []string
	for _, a := range addresses {
		for _, p := range groupPaths(a.Paths) {
			if p.Outcome == model.Forwarded {
				verdict = Limited
				continue
			}
			if slices.Contains(fates, everyConnection(p)) {
				continue
			}
			fates = append(fates, everyConnection(p))
			failure := fmt.Sprintf("connections from %s to %s are %s: %s", p.From, a, p.Outcome, p.Reason)
			if p.Outcome == model.Denied {
				denials = append(denials, failure)
			} else {
				failures = append(failures, failure)
			}
		}
	}
	if verdict == Failing && len(fates) == 1 {
		return verdict, fates
	}
	// It is the purpose of loadBalancerSourceRanges to deny clients. So only one denial is mentioned, after the real
	// faults.
	return verdict, append(failures, denials[:min(len(denials), 1)]...)
}

func everyConnection(p Path) string {
	return fmt.Sprintf("every connection is %s: %s", p.Outcome, p.Reason)
}

// judgeNoAddress gives the verdict on a Service that has no rules for the target, and says why it has none.
func (d *description) judgeNoAddress() (Verdict, string) {
	rules := d.state.Rules
	if d.nodePorts && d.target.Port == rules.Plan.Service.HealthCheckNodePort && len(rules.Frontends) > 0 {
		if d.localReady() == 0 {
			return Failing, d.healthCheck()
		}
		return OK, d.healthCheck()
	}
	about := func(addrs ...netip.Addr) bool {
		return len(rules.Frontends) == 0 || d.target.Addr.IsValid() && slices.Contains(addrs, d.target.Addr)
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
	return Failing, fmt.Sprintf("spec.ipFamilies has no %s that this node serves", model.FamilyOf(cmp.Or(d.from, d.target.Addr)))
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
