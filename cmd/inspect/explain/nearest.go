package explain

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/cmd/inspect/target"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

const maxMatches = 5

// candidate is a Service or a frontend to suggest for a target that no Service has. A lower distance is a closer match.
type candidate struct {
	distance, tieBreak int
	service            model.Name
	frontend           model.Frontend
}

func (c candidate) compare(o candidate) int {
	return cmp.Or(c.distance-o.distance, c.tieBreak-o.tieBreak, c.service.Compare(o.service), c.frontend.Compare(o.frontend))
}

// shortlist holds the best candidates, in order.
type shortlist []candidate

func (s *shortlist) offer(c candidate) {
	if i, _ := slices.BinarySearchFunc(*s, c, candidate.compare); i < maxMatches {
		*s = slices.Insert((*s)[:min(len(*s), maxMatches-1)], i, c)
	}
}

// matches returns the candidates whose distance is within one of the best.
func (s shortlist) matches() (list []Match) {
	for _, c := range s {
		if c.distance > s[0].distance+1 {
			break
		}
		m := Match{Service: c.service}
		if c.frontend.Port != 0 {
			m.Address = c.frontend.String()
		}
		list = append(list, m)
	}
	return list
}

func nearestNames(name model.Name, services []*ruleset.ServiceRules) []Match {
	var best shortlist
	for _, p := range services {
		other := p.Plan.Service.Name
		c := candidate{distance: target.Edits(name.Name, other.Name), service: other}
		if strings.Contains(other.Name, name.Name) {
			c.distance = min(c.distance, 1)
		}
		if name.Namespace != "" && name.Namespace != other.Namespace {
			c.distance, c.tieBreak = c.distance+1, target.Edits(name.Namespace, other.Namespace)
		}
		best.offer(c)
	}
	return best.matches()
}

func nearestAddresses(t target.Target, services []*ruleset.ServiceRules) []Match {
	var best shortlist
	for _, p := range services {
		for i := range p.Frontends {
			f := p.Frontends[i].Key()
			c := candidate{service: p.Plan.Service.Name, frontend: f}
			if t.Port != 0 && t.Port != f.Port {
				c.distance, c.tieBreak = 2, max(int(t.Port)-int(f.Port), int(f.Port)-int(t.Port))
			}
			switch {
			case !t.HasFamily(f.Family()):
				continue
			case f.IsNodePort() != !t.Addr.IsValid():
				// One is a NodePort and the other is not. The user may still have meant it: a bare port may be a
				// Service's port, and an unknown IP may be another node's.
				c.distance += 3
			case t.Addr.IsValid():
				c.distance += 2 * differingBytes(t.Addr, f.Addr)
			}
			best.offer(c)
		}
	}
	return best.matches()
}

// nearestPorts suggests the ports that a Service has. rules is nil if the Service was deleted during the query.
func nearestPorts(rules *ruleset.ServiceRules) []Match {
	if rules == nil {
		return nil
	}
	var best shortlist
	for _, port := range rules.Plan.Ports {
		if len(port.Frontends) > 0 {
			best.offer(candidate{service: rules.Plan.Service.Name, frontend: port.Frontends[0].Frontend})
		}
	}
	return best.matches()
}

func differingBytes(a, b netip.Addr) (n int) {
	x, y := a.As16(), b.As16()
	for i := range x {
		if x[i] != y[i] {
			n++
		}
	}
	return n
}
