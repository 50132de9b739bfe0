package ruleset

import (
	"cmp"
	"fmt"
	"net/netip"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
)

// Reasons of the problems that arise between Services.
const (
	ReasonContested  = "AddressContested"
	ReasonHashBudget = "HashBudgetExceeded"
)

// claim is a Service's wish for a frontend or a whole address.
type claim struct {
	service *model.Service
	kind    plan.Kind
}

// compare puts the winner first, by facts that every node sees alike.
func (c claim) compare(o claim) int {
	return cmp.Or(cmp.Compare(c.kind, o.kind), cmp.Compare(c.service.Created, o.service.Created),
		c.service.Name.Compare(o.service.Name))
}

// claimList is a list with the winner first. It is linked since nearly all have
// one claim, and a registry then holds one word for each key, not a slice's three.
type claimList struct {
	claim
	next *claimList
}

func (l *claimList) visit(f func(model.Name)) {
	for ; l != nil; l = l.next {
		f(l.service.Name)
	}
}

// registry holds the claims on each key.
type registry[K comparable] map[K]*claimList

// put adds or withdraws a claim, and calls affected for the other claimants.
func (r registry[K]) put(key K, c claim, add bool, affected func(model.Name)) {
	list := r[key]
	list.visit(affected)
	at := &list
	for *at != nil && (*at).compare(c) < 0 {
		at = &(*at).next
	}
	if add {
		*at = &claimList{c, *at}
	} else if *at != nil && (*at).compare(c) == 0 {
		*at = (*at).next
	}
	if list == nil {
		delete(r, key)
	} else {
		r[key] = list
	}
}

// claims settles who owns what.
type claims struct {
	frontends  registry[model.Frontend]
	clusterIPs registry[netip.Addr]
	// externalIPs is kept to find those whom a new ClusterIP displaces.
	externalIPs registry[netip.Addr]
}

func (c *claims) put(p *plan.Plan, add bool, affected func(model.Name)) {
	if p == nil {
		return
	}
	for i := range p.Ports {
		for _, f := range p.Ports[i].Frontends {
			c.frontends.put(f.Frontend, claim{p.Service, f.Kind}, add, affected)
		}
	}
	for _, addr := range p.Service.ClusterIPs {
		c.clusterIPs.put(addr, claim{p.Service, plan.ClusterIP}, add, affected)
		c.externalIPs[addr].visit(affected)
	}
	for _, addr := range p.Service.ExternalIPs {
		c.externalIPs.put(addr, claim{p.Service, plan.ExternalIP}, add, func(model.Name) {})
	}
}

// Loss is a frontend that a Service asks for and does not get.
type Loss struct {
	plan.Frontend
	Problem model.Problem
}

// loss reports whether f goes to another Service.
func (c *claims) loss(service *model.Service, f plan.Frontend) (Loss, bool) {
	if owner := c.clusterIPs[f.Addr]; f.Kind == plan.ExternalIP && owner != nil {
		return Loss{f, model.Problem{
			Reason:  plan.ReasonUnusableAddress,
			Addr:    f.Addr,
			Message: fmt.Sprintf("spec.externalIPs: %s is the ClusterIP of Service %s, and gets no rules", f.Addr, owner.service.Name),
		}}, true
	}
	winner := c.frontends[f.Frontend]
	if winner.service.Name == service.Name {
		return Loss{}, false
	}
	why := "whose name sorts first"
	if winner.kind != f.Kind {
		why = "whose " + winner.kind.String() + " address it is"
	} else if winner.service.Created != service.Created {
		why = "which is older"
	}
	return Loss{f, model.Problem{
		Reason:  ReasonContested,
		Message: fmt.Sprintf("%s %s goes to Service %s, %s", f.Kind, f.Frontend, winner.service.Name, why),
	}}, true
}
