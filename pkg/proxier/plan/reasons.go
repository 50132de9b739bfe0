package plan

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// NotOnThisNode is the reason for leaving a remote endpoint out of the Local
// pool. Which traffic policy is responsible depends on the frontend.
const NotOnThisNode = "nodeName is not this node"

// Reasons records what a plan leaves out. A nil Reasons records nothing.
type Reasons struct {
	// Excluded lists endpoints of a port that are not in one of its pools.
	Excluded []Exclusion
	// Unmatched lists endpoints that belong to no port at all.
	Unmatched []Unmatched
	// Notes cover addresses and slices that are not used.
	Notes []string
}

// Exclusion is an endpoint that one pool of one port leaves out.
type Exclusion struct {
	Port   model.ServicePort
	Pool   Pool
	Target netip.AddrPort
	Node   string
	Reason string
}

// Unmatched is an endpoint whose slice joins no Service port.
type Unmatched struct {
	Addr   netip.Addr
	Slice  string
	Reason string
}

func (r *Reasons) excluded(port *Port, pool Pool, all []candidate, in selector) {
	if r == nil {
		return
	}
	for _, c := range all {
		if reason := in(c); reason != "" {
			r.Excluded = append(r.Excluded, Exclusion{port.ServicePort, pool, c.target(), c.Node, reason})
		}
	}
}

// leftOut records the input that planning passes over without a choice.
func (r *Reasons) leftOut(svc *model.Service, endpointSlices []*model.EndpointSlice, node Node) {
	if r == nil {
		return
	}
	var has model.PerFamily[bool]
	for _, a := range svc.ClusterIPs {
		family := model.FamilyOf(a)
		if has[family] = true; !node.Families[family] {
			r.note(fmt.Sprintf("spec.clusterIPs: %s is not served, because this node has no %s", a, family))
		}
	}
	for _, a := range slices.Concat(svc.LoadBalancerIPs, svc.ExternalIPs) {
		if family := model.FamilyOf(a); !has[family] {
			r.note(fmt.Sprintf("%s gets no rules, because spec.ipFamilies has no %s", a, family))
		}
	}
	for _, a := range svc.ProxyModeIPs {
		r.note(fmt.Sprintf("status.loadBalancer.ingress: %s gets no rules, because its ipMode is Proxy", a))
	}
	if len(svc.ExternalIPs) > 0 && !node.ExternalIPs {
		r.note("spec.externalIPs get no rules, because the feature gate AllowServiceExternalIPs is off")
	}
	if len(endpointSlices) == 0 {
		r.note("no EndpointSlice has the label kubernetes.io/service-name=" + svc.Name.Name + "; check spec.selector")
	}
	for _, s := range endpointSlices {
		r.slice(svc, s, has[s.Family])
	}
}

func (r *Reasons) slice(svc *model.Service, s *model.EndpointSlice, familyServed bool) {
	switch {
	case s.Ignored != "":
		r.note("EndpointSlice " + s.Name.Name + " is ignored: " + s.Ignored)
		return
	case len(s.Endpoints) == 0:
		r.note("EndpointSlice " + s.Name.Name + " has no endpoints; check spec.selector")
		return
	case !familyServed:
		r.unmatched(s, fmt.Sprintf("addressType is %s, which spec.ipFamilies lacks", s.Family))
		return
	}

	offered, keys := make([]string, len(s.Ports)), map[portKey]bool{}
	for i, sp := range s.Ports {
		offered[i] = fmt.Sprintf("%q/%s", sp.Name, sp.Protocol)
		keys[portKey{sp.Name, sp.Protocol}] = true
	}
	for _, port := range svc.Ports {
		if !keys[portKey{port.Name, port.Protocol}] {
			r.unmatched(s, fmt.Sprintf("no ports[].name and protocol of the slice match Service port %q/%s; it has [%s]",
				port.Name, port.Protocol, strings.Join(offered, " ")))
		}
	}
}

func (r *Reasons) unmatched(s *model.EndpointSlice, reason string) {
	for _, e := range s.Endpoints {
		r.Unmatched = append(r.Unmatched, Unmatched{e.Addr, s.Name.Name, reason})
	}
}

func (r *Reasons) note(text string) { r.Notes = append(r.Notes, text) }
