package deadnodes

import (
	"context"
	"iter"
	"net/netip"
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// A walk through all endpoints is followed by a rest that is restFactor times as long.
const restFactor = 20

// apiService has endpoints with no nodeName, which are often Nodes' own addresses.
var apiService = model.Name{Namespace: "default", Name: "kubernetes"}

// census is what one walk through all endpoints found. Walks are rare, so that no
// index has to be kept up while all is well.
type census struct {
	// nodes holds those with endpoints that serve, and this one.
	nodes map[string]bool
	// suspects gives each suspected node one of its suspected endpoints.
	suspects map[string]netip.Addr
	// apiServers holds the addresses of apiService.
	apiServers []netip.Addr
}

// owners gives the node of each address of a Node. It is never modified.
type owners map[netip.Addr]string

// locate yields the endpoints that serve, each with its node. One whose node is unknown is left out.
func (o owners) locate(all []*model.EndpointSlice) iter.Seq2[string, netip.Addr] {
	return func(yield func(string, netip.Addr) bool) {
		for _, s := range all {
			for i := range s.Endpoints {
				e := &s.Endpoints[i]
				node := e.Node
				if node == "" {
					node = o[e.Addr]
				}
				if node != "" && (e.Ready || e.Serving) && !yield(node, e.Addr) {
					return
				}
			}
		}
	}
}

func (o owners) count(all []*model.EndpointSlice, self string, suspects map[netip.Addr]bool) census {
	c := census{nodes: map[string]bool{self: true}, suspects: map[string]netip.Addr{}}
	for node, endpoint := range o.locate(all) {
		c.nodes[node] = true
		if suspects[endpoint] {
			c.suspects[node] = endpoint
		}
	}
	for _, s := range all {
		if s.Service == apiService.Name && s.Name.Namespace == apiService.Namespace {
			for _, e := range s.Endpoints {
				c.apiServers = append(c.apiServers, e.Addr)
			}
		}
	}
	return c
}

// endpointsOf lists the endpoints of some nodes, each once.
func (o owners) endpointsOf(all []*model.EndpointSlice, nodes []string) map[string][]netip.Addr {
	if len(nodes) == 0 {
		return nil
	}
	endpoints := map[string][]netip.Addr{}
	for _, node := range nodes {
		endpoints[node] = nil
	}
	for node, endpoint := range o.locate(all) {
		if list, wanted := endpoints[node]; wanted {
			endpoints[node] = append(list, endpoint)
		}
	}
	for node, list := range endpoints {
		slices.SortFunc(list, netip.Addr.Compare)
		endpoints[node] = slices.Compact(list)
	}
	return endpoints
}

// takeCensus tells the ledger which nodes have endpoints.
func (w *Worker) takeCensus(context.Context) (rest time.Duration, next time.Time) {
	var began time.Time
	var o owners
	w.inspect(func(l *ledger, now time.Time) { began, o = now, l.owners })
	self, all := w.Self(), w.Slices()
	c := o.count(all, self, nil)
	var silent []string
	w.update(func(l *ledger, now time.Time) {
		l.takeCensus(self, c, now)
		silent = l.silentNodes()
	})
	w.noteEndpoints(o.endpointsOf(all, silent))
	w.directory.Wake()
	w.rollCall.Wake()
	return max(restFactor*time.Since(began), 100*time.Millisecond), next
}

func (w *Worker) noteEndpoints(byNode map[string][]netip.Addr) {
	w.inspect(func(l *ledger, now time.Time) { l.noteEndpoints(byNode, now) })
}
