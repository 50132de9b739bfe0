package explain

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/cmd/inspect/target"
	"github.com/nftproxy/nftproxy/pkg/proxier"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// ErrNotSynced means that the daemon has no rules of its own to explain.
var ErrNotSynced = errors.New("the daemon has not finished its first sync; nftproxy status says why")

// explainer holds the state of one query.
type explainer struct {
	target target.Target
	view   *proxier.View
	live   *Live
	host   proxier.Installed
	// nodePorts is set if the target is a NodePort.
	nodePorts bool
	// named holds the frontends of the port, if the target is a name and a port.
	named map[model.Frontend]bool

	from netip.Addr
	// fromInterface is where the client's packets come in, if that is known.
	fromInterface string
}

// Explain answers q. view is a running daemon's or, if live is nil, a preview's.
func Explain(view *proxier.View, live *Live, q Query) (*Report, error) {
	t, err := q.parse()
	if err != nil {
		return nil, err
	}
	in := &explainer{target: t, view: view, live: live, host: view.Installed(), from: q.From}
	if in.host.Generation == 0 {
		return nil, ErrNotSynced
	}
	if live != nil && q.From.IsValid() {
		in.fromInterface = host.RouteTo(q.From).Interface
	}

	r := &Report{Target: q.Target, From: q.From, Node: in.host.Node.Name}
	for _, name := range in.find() {
		s, err := in.service(name)
		if err != nil {
			return nil, fmt.Errorf("explain %s: %w", name, err)
		}
		if s != nil {
			r.Services = append(r.Services, *s)
		}
	}
	if len(r.Services) == 0 {
		r.Unserved = in.unserved()
	} else if s := &r.Services[0]; in.target.IsAddressAndPort() && len(s.Addresses) == 0 {
		s.Outcome, _ = in.stray()
		if s.Outcome != model.Untouched {
			s.note("connections to %s are %s, unless another program translates them first",
				netip.AddrPortFrom(in.target.Addr, in.target.Port), s.Outcome)
		}
	}
	return r, nil
}

// find names the Services that the target may mean.
func (in *explainer) find() []model.Name {
	switch {
	case in.target.Name.Namespace != "":
		return in.findPort(in.target.Name)
	case in.target.IsName():
		// A bare name must be unique. If several namespaces have it, unserved lists them as the nearest matches.
		if found := in.view.Names(in.hasName); len(found) == 1 {
			return in.findPort(found[0])
		}
		return nil
	}
	wants := func(p *ruleset.ServiceRules) bool { return in.target.IsWantedBy(p.Plan.Service, in.nodePorts) }
	found := in.view.Names(wants)
	// The target is taken for a NodePort only if no Service has it as an address, since the rules look in that order.
	addr := in.target.Addr
	mayBeNodePort := in.target.Port != 0 && (!addr.IsValid() || addr.IsUnspecified() || in.host.Has(addr))
	if len(found) == 0 && mayBeNodePort {
		in.nodePorts = true
		found = in.view.Names(wants)
	}
	// Several Services can claim one address and port. The one that has the rules for it comes first.
	asked := func(r ruleset.FrontendRules) bool { return in.asks(r.Key()) }
	var owners, others []model.Name
	for _, name := range found {
		if p := in.view.Inspect(name).Rules; p != nil && slices.ContainsFunc(p.Frontends, asked) {
			owners = append(owners, name)
		} else {
			others = append(others, name)
		}
	}
	return append(owners, others...)
}

// hasName reports whether a Service has the target's name, in any namespace.
func (in *explainer) hasName(p *ruleset.ServiceRules) bool {
	return p.Plan.Service.Name.Name == in.target.Name.Name
}

// findPort handles a target such as web:80, by recording that port's frontends in in.named. It returns the Service's
// name, or nothing if the Service has no such port.
func (in *explainer) findPort(name model.Name) []model.Name {
	rules := in.view.Inspect(name).Rules
	if in.target.Port == 0 && in.target.PortName == "" || rules == nil || len(rules.Plan.Ports) == 0 {
		return []model.Name{name}
	}
	in.target.Name, in.named = name, map[model.Frontend]bool{}
	for _, port := range rules.Plan.Ports {
		for _, f := range port.Frontends {
			if in.target.HasServicePort(port.ServicePort, false) {
				in.named[f.Frontend] = true
			}
		}
	}
	if len(in.named) == 0 {
		return nil
	}
	return []model.Name{name}
}

// asks reports whether the query is about f.
func (in *explainer) asks(f model.Frontend) bool {
	switch {
	case in.from.IsValid() && model.FamilyOf(in.from) != f.Family():
		return false
	case in.target.IsName():
		return in.named == nil || in.named[f]
	}
	return in.target.Covers(f, in.nodePorts)
}

// unserved describes a target that no Service has.
func (in *explainer) unserved() *Unserved {
	if !in.target.IsName() {
		u := &Unserved{Nearest: nearestAddresses(in.target, in.view.Services())}
		u.Outcome, u.Reason = in.stray()
		if !in.target.IsAddressAndPort() {
			u.Outcome = ""
		}
		return u
	}
	if in.named != nil {
		return &Unserved{
			Reason:  fmt.Sprintf("spec.ports of %s has no such port", in.target.Name),
			Nearest: nearestPorts(in.view.Inspect(in.target.Name).Rules),
		}
	}
	u := &Unserved{Reason: "there is no such Service", Nearest: nearestNames(in.target.Name, in.view.Services())}
	if n := len(in.view.Inspect(in.target.Name).Slices); n > 0 {
		u.Reason += ", though it is the kubernetes.io/service-name label of " + model.Count(n, "EndpointSlice")
	}
	if n := len(in.view.Names(in.hasName)); n > 1 && in.target.Name.Namespace == "" {
		u.Reason = fmt.Sprintf("%d namespaces have a Service of that name", n)
	}
	return u
}

// stray says what becomes of a connection that matches no frontend.
func (in *explainer) stray() (model.Outcome, string) {
	if in.nodePorts {
		return model.Untouched, "no Service has that number in spec.ports[].nodePort"
	}
	if in.host.Has(in.target.Addr) {
		return model.Untouched, "it is this node's address; add a port to ask about a NodePort"
	}
	fate := in.view.Trace(ruleset.Packet{To: model.Frontend{Addr: in.target.Addr}})
	outcome, reason := fate.Outcome, "no Service has that address, and it is not this node's"
	switch fate.Cause {
	case ruleset.UnusedPort:
		return outcome, fmt.Sprintf("it is the ClusterIP of %s, whose spec.ports has no such port", fate.Frontend.Service())
	case ruleset.UnusedAddress:
		i := slices.IndexFunc(in.host.ServiceCIDRs, func(p netip.Prefix) bool { return p.Contains(in.target.Addr) })
		reason = fmt.Sprintf("no Service has that address, which is in the ServiceCIDR %s", in.host.ServiceCIDRs[max(i, 0)])
	}
	isTarget := func(b plan.Backend) bool { return b.Addr == in.target.Addr }
	// If the address is an endpoint of several Services, max picks the same one whatever their order.
	endpoint := ""
	for _, p := range in.view.Services() {
		if slices.ContainsFunc(p.Frontends, func(r ruleset.FrontendRules) bool { return r.Addr == in.target.Addr }) {
			reason = fmt.Sprintf("it is an address of %s, whose spec.ports has no such port", p.Plan.Service.Name)
		}
		if slices.ContainsFunc(p.Plan.Ports, func(port plan.Port) bool { return slices.ContainsFunc(port.Serving, isTarget) }) {
			endpoint = max(endpoint,
				fmt.Sprintf("it is an endpoint of %s, and only a Service's own addresses are proxied", p.Plan.Service.Name))
		}
	}
	return outcome, cmp.Or(endpoint, reason)
}
