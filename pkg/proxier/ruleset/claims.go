package ruleset

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
)

// Reasons of the problems that arise between Services.
const (
	ReasonContested  = "AddressContested"
	ReasonHashBudget = "HashBudgetExceeded"
)

// claim says that a Service asks for a frontend, or for a whole address.
type claim struct {
	service *model.Service
	kind    plan.Kind
}

// compare puts the winner first: the lower kind, then the older Service, then the name that sorts first. Every node
// sees those facts alike, so all choose the same winner.
func (c claim) compare(o claim) int {
	return cmp.Or(cmp.Compare(c.kind, o.kind), cmp.Compare(c.service.Created, o.service.Created),
		c.service.Name.Compare(o.service.Name))
}

// registry holds the claims on each key. Nearly every key has one.
type registry[K comparable] struct {
	// first holds the winner of each key, as of the last call of settle.
	first map[K]claim
	// contests holds all claims on each key that has several, with how often each was made. A key stays here until
	// settle finds that one claim is left.
	contests map[K]map[claim]int
	// unsettled holds the contested keys whose winner has changed, or may have.
	unsettled map[K]struct{}
}

func newRegistry[K comparable]() registry[K] {
	return registry[K]{map[K]claim{}, map[K]map[claim]int{}, map[K]struct{}{}}
}

// put adds or withdraws a claim. It leaves finding the winner to settle, so that its cost does not grow with the
// number of Services that claim the key.
func (r registry[K]) put(key K, c claim, add bool) {
	winner, taken := r.first[key]
	contest := r.contests[key]
	switch {
	case !taken:
		r.first[key] = c
		return
	case contest == nil && !add:
		delete(r.first, key)
		return
	case contest == nil:
		contest = map[claim]int{winner: 1}
		r.contests[key] = contest
	}
	if add {
		contest[c]++
	} else {
		contest[c]--
	}
	if contest[c] == 0 {
		delete(contest, c)
	}
	if c.compare(winner) <= 0 || len(contest) <= 1 {
		r.unsettled[key] = struct{}{}
	}
}

// settle finds the winners, and calls affected for the claimants of each key that has a new one.
func (r registry[K]) settle(affected func(model.Name)) {
	for key := range r.unsettled {
		delete(r.unsettled, key)
		contest := r.contests[key]
		if len(contest) == 0 {
			delete(r.first, key)
			delete(r.contests, key)
			continue
		}
		winner := slices.MinFunc(slices.Collect(maps.Keys(contest)), claim.compare)
		if winner.compare(r.first[key]) != 0 {
			r.visit(key, affected)
		}
		r.first[key] = winner
		if len(contest) == 1 && contest[winner] == 1 {
			delete(r.contests, key)
		}
	}
}

// visit calls f for each Service that claims a key.
func (r registry[K]) visit(key K, f func(model.Name)) {
	if c, taken := r.first[key]; taken && r.contests[key] == nil {
		f(c.service.Name)
	}
	for c := range r.contests[key] {
		f(c.service.Name)
	}
}

// claims decides which Service gets a frontend that several ask for. The API server does not prevent that for
// externalIPs and load balancer addresses, and a map in the kernel can hold a key only once.
//
// [State.Put] registers the claims of each plan, and settle then finds the winners. When a frontend gets a new
// winner, all its claimants are compiled again, and the losers get a [Loss]. An externalIP also loses to a ClusterIP
// on all ports, even those that the ClusterIP's Service does not use.
type claims struct {
	frontends  registry[model.Frontend]
	clusterIPs registry[netip.Addr]
	// externalIPs finds the Services to compile again when a ClusterIP with the same address comes or goes.
	externalIPs registry[netip.Addr]
}

func newClaims() claims {
	return claims{newRegistry[model.Frontend](), newRegistry[netip.Addr](), newRegistry[netip.Addr]()}
}

// replace withdraws the claims of a Service's old plan, and adds those of the next. Either may be nil.
func (c *claims) replace(old, next *plan.Plan, affected func(model.Name)) {
	// Most changes touch only endpoints, and leave the claims as they are.
	if old != nil && next != nil && old.Service == next.Service &&
		slices.EqualFunc(old.Ports, next.Ports, func(a, b plan.Port) bool { return slices.Equal(a.Frontends, b.Frontends) }) {
		return
	}
	c.put(old, false, affected)
	c.put(next, true, affected)
}

func (c *claims) put(p *plan.Plan, add bool, affected func(model.Name)) {
	if p == nil {
		return
	}
	for i := range p.Ports {
		for _, f := range p.Ports[i].Frontends {
			c.frontends.put(f.Frontend, claim{p.Service, f.Kind}, add)
		}
	}
	for _, addr := range p.Service.ClusterIPs {
		c.clusterIPs.put(addr, claim{p.Service, plan.ClusterIP}, add)
		c.externalIPs.visit(addr, affected)
	}
	for _, addr := range p.Service.ExternalIPs {
		c.externalIPs.put(addr, claim{p.Service, plan.ExternalIP}, add)
	}
}

// settle calls affected for the Services that may have won or lost something.
func (c *claims) settle(affected func(model.Name)) {
	c.frontends.settle(affected)
	c.clusterIPs.settle(func(model.Name) {})
	c.externalIPs.settle(func(model.Name) {})
}

// Loss is a frontend that a Service asks for and does not get.
type Loss struct {
	plan.Frontend
	Problem model.Problem
}

// loss reports whether f goes to another Service.
func (c *claims) loss(service *model.Service, f plan.Frontend) (Loss, bool) {
	if owner, taken := c.clusterIPs.first[f.Addr]; f.Kind == plan.ExternalIP && taken {
		return Loss{f, model.Problem{
			Reason:  plan.ReasonUnusableAddress,
			Addr:    f.Addr,
			Message: fmt.Sprintf("spec.externalIPs: %s is the ClusterIP of Service %s, and gets no rules", f.Addr, owner.service.Name),
		}}, true
	}
	winner := c.frontends.first[f.Frontend]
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
