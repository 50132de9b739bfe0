package plan

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Two of the reasons for leaving an endpoint out of a pool.
const (
	// NotOnThisNode is the Local pool's reason. It names no traffic policy, since which one applies depends on the
	// frontend.
	NotOnThisNode = "nodeName is not this node"
	NodeSetAside  = "its node does not answer, and is set aside"
)

// Reasons records what a plan leaves out. A nil Reasons records nothing.
type Reasons struct {
	// Excluded lists endpoints of a port that are not in one of its pools.
	Excluded []Exclusion
	// Unmatched lists endpoints that belong to no port at all.
	Unmatched []Unmatched
	// Notes cover addresses and slices that are not used.
	Notes []Note
}

// Note says why something is not used.
type Note struct {
	Text string
	// Addrs are the addresses of the Service that it is about.
	Addrs []netip.Addr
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

// leftOut records the addresses and slices that planning ignores before it chooses any pool.
func (r *Reasons) leftOut(in Input) {
	if r == nil {
		return
	}
	svc, node := in.Service, in.Node
	var has model.PerFamily[bool]
	for _, a := range svc.ClusterIPs {
		family := model.FamilyOf(a)
		has[family] = true
		if !node.Families[family] {
			r.note(fmt.Sprintf("spec.clusterIPs: %s is not served, because this node has no %s", a, family), a)
		}
	}
	for _, a := range slices.Concat(svc.LoadBalancerIPs, svc.ExternalIPs) {
		if family := model.FamilyOf(a); !has[family] {
			r.note(fmt.Sprintf("%s gets no rules, because spec.ipFamilies has no %s", a, family), a)
		}
	}
	for _, a := range svc.ProxyModeIPs {
		r.note(fmt.Sprintf("status.loadBalancer.ingress: %s gets no rules, because its ipMode is Proxy", a), a)
	}
	if len(svc.ExternalIPs) > 0 && !node.ExternalIPs {
		r.note("spec.externalIPs get no rules, because the feature gate AllowServiceExternalIPs is off", svc.ExternalIPs...)
	}
	if len(in.Slices) == 0 {
		r.note("no EndpointSlice has the label kubernetes.io/service-name=" + svc.Name.Name + "; check spec.selector")
	}
	for _, s := range in.Slices {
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

func (r *Reasons) note(text string, addrs ...netip.Addr) {
	r.Notes = append(r.Notes, Note{text, addrs})
}
