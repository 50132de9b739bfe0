package explain

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

const maxMatches = 5

// candidate is a Service or one of its frontends, and how unlike the target it is.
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

// matches leaves out those that are much worse than the best.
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
		c := candidate{distance: edits(name.Name, other.Name), service: other}
		if strings.Contains(other.Name, name.Name) {
			c.distance = min(c.distance, 1)
		}
		if name.Namespace != "" && name.Namespace != other.Namespace {
			c.distance, c.tieBreak = c.distance+1, edits(name.Namespace, other.Namespace)
		}
		best.offer(c)
	}
	return best.matches()
}

func nearestAddresses(t target, services []*ruleset.ServiceRules) []Match {
	var best shortlist
	for _, p := range services {
		for i := range p.Frontends {
			f := p.Frontends[i].Key()
			c := candidate{service: p.Plan.Service.Name, frontend: f}
			if t.port != 0 && t.port != f.Port {
				c.distance, c.tieBreak = 2, max(int(t.port)-int(f.Port), int(f.Port)-int(t.port))
			}
			switch {
			case !t.hasFamily(f.Family()):
				continue
			case f.IsNodePort() != !t.addr.IsValid():
				// A port alone may be a Service port, and any address another node's.
				c.distance += 3
			case t.addr.IsValid():
				c.distance += 2 * differingBytes(t.addr, f.Addr)
			}
			best.offer(c)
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

// edits counts the bytes to add, drop, change or swap to turn one DNS label into another.
func edits(a, b string) int {
	const longest = 63
	b = b[:min(len(b), longest)]
	var rows [3][longest + 1]int // the last three of the table
	for j := range rows[0] {
		rows[0][j] = j
	}
	for i := range len(a) {
		earlier, above, row := &rows[(i+2)%3], &rows[i%3], &rows[(i+1)%3]
		row[0] = i + 1
		for j := range len(b) {
			row[j+1] = min(above[j], above[j+1], row[j]) + 1
			if a[i] == b[j] {
				row[j+1] = above[j]
			} else if i > 0 && j > 0 && a[i] == b[j-1] && a[i-1] == b[j] {
				row[j+1] = min(row[j+1], earlier[j-1]+1)
			}
		}
	}
	return rows[len(a)%3][len(b)]
}
