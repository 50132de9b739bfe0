package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
)

// poolKey identifies a pool within a Service.
type poolKey struct {
	port   model.ServicePort
	family model.Family
	pool   plan.Pool
}

func groupExclusions(why *plan.Reasons) map[poolKey][]plan.Exclusion {
	groups := map[poolKey][]plan.Exclusion{}
	for _, e := range why.Excluded {
		key := poolKey{e.Port, model.FamilyOf(e.Target.Addr()), e.Pool}
		groups[key] = append(groups[key], e)
	}
	return groups
}

// pool returns a pool's name. The first call for a pool also adds it to the report.
func (d *description) pool(port *plan.Port, which plan.Pool) string {
	key := poolKey{port.ServicePort, port.Family, which}
	if name, listed := d.poolNames[key]; listed {
		return name
	}
	svc := d.state.Rules.Plan.Service
	backends := port.Backends(which)
	pool := Pool{Name: cmp.Or(port.Name, strconv.Itoa(int(port.Port))), Protocol: port.Protocol, Endpoints: backends.Targets()}
	if len(svc.ClusterIPs) > 1 {
		pool.Name += "/" + port.Family.String()
	}
	if which == plan.LocalPool {
		pool.Name += "/" + which.String()
	}
	if slices.ContainsFunc(backends, func(b plan.Backend) bool { return b.Weight != plan.FullWeight }) {
		for i, share := range backends.Shares() {
			pool.Weights = append(pool.Weights, rounded(float64(backends[i].Weight)))
			pool.Percents = append(pool.Percents, rounded(100*share))
		}
	}
	if len(svc.Split) > 0 && !d.state.Rules.Plan.Hashed && len(pool.Endpoints) > 0 {
		d.note("%s gives %s", model.SplitAnnotation, describeSplit(svc.Split, backends))
	}
	for _, e := range d.excluded[key] {
		if e.Reason == plan.NotOnThisNode {
			e.Reason += ", and " + localPolicies(svc)
		}
		pool.Unused = append(pool.Unused, Unused{
			IP: e.Target.Addr(), Port: e.Target.Port(), Node: e.Node, Reason: e.Reason, SetAside: e.Reason == plan.NodeSetAside,
		})
	}
	d.Pools = append(d.Pools, pool)
	d.poolNames[key] = pool.Name
	return pool.Name
}

// rounded keeps three significant digits.
func rounded(value float64) float64 {
	value, _ = strconv.ParseFloat(strconv.FormatFloat(value, 'g', 3, 64), 64)
	return value
}

// describeSplit words the shares of a traffic split that are in force. They differ from the annotation's if one of its
// groups has no endpoint.
func describeSplit(split []model.Share, pool plan.Backends) string {
	shares, pods := make([]float64, len(split)+1), make([]int, len(split)+1)
	for i, share := range pool.Shares() {
		shares[pool[i].Group] += share
		pods[pool[i].Group]++
	}
	parts := make([]string, len(shares))
	for group := range parts {
		name := "the others"
		if group < len(split) {
			name = split[group].Prefix + "*"
		}
		parts[group] = fmt.Sprintf("%g%% to %s (%s)", rounded(100*shares[group]), name, model.Count(pods[group], "endpoint"))
	}
	return strings.Join(parts, ", ")
}

func localPolicies(svc *model.Service) string {
	internal, external := policyField(plan.ClusterIP), policyField(plan.NodePort)
	switch {
	case !svc.ExternalLocal:
		return internal + " is Local"
	case !svc.InternalLocal:
		return external + " is Local"
	}
	return internal + " and " + external + " are Local"
}

// whyEmpty says why a port has no usable endpoint on any node.
func (d *description) whyEmpty(port *plan.Port) string {
	if d.emptyBecause[port] == "" {
		d.emptyBecause[port] = d.planAlone(port)
	}
	return d.emptyBecause[port]
}

// planAlone finds the reason for whyEmpty. The Service's own plan also has reasons that are about other ports, traffic
// policies or topology, and those would mislead. So this plans a Service that has only this port and none of those
// settings.
func (d *description) planAlone(port *plan.Port) string {
	relevant := slices.DeleteFunc(slices.Clone(d.state.Slices), func(s *model.EndpointSlice) bool {
		return s.Ignored == "" && s.Family != port.Family
	})
	if len(relevant) == 0 && len(d.state.Slices) > 0 {
		return fmt.Sprintf("no EndpointSlice has addressType %s", port.Family)
	}
	alone := &model.Service{
		Name: d.Name, Ports: []model.ServicePort{port.ServicePort}, ClusterIPs: []netip.Addr{port.Frontends[0].Addr},
	}
	p, why := plan.Explain(plan.Input{Service: alone, Slices: relevant, Node: d.host.Node})
	switch {
	case len(p.Ports) == 0 || p.Ports[0].HasEndpoints:
		return "its endpoints have not reached the kernel"
	case len(why.Excluded) > 0:
		conditions := screen.Distinct(why.Excluded, func(e plan.Exclusion) string { return e.Reason })
		return "no endpoint is usable (" + strings.Join(conditions, "; or ") + ")"
	case len(why.Unmatched) > 0:
		return why.Unmatched[0].Reason
	case len(why.Notes) > 0:
		return why.Notes[0].Text
	}
	return "it has no endpoints"
}
