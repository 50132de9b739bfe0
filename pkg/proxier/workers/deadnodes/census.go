package deadnodes

import (
	"context"
	"iter"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// A walk through all endpoints is followed by a rest that is restFactor times as long.
const restFactor = 20

// apiService is the API servers' Service. Each server publishes only its address, which is often a Node's, and no nodeName:
// see doReconcile in https://github.com/kubernetes/kubernetes/blob/master/pkg/controlplane/reconcilers/lease.go.
var apiService = model.Name{Namespace: "default", Name: "kubernetes"}

// endpoint is an address that is ready or serving, and one Service that it belongs to.
type endpoint struct {
	addr    netip.Addr
	service model.Name
}

// census is what one walk through all endpoints found. An index of endpoints by node would cost memory, and time
// at every change. It is seldom needed while all is well, so the worker walks the EndpointSlices instead.
type census struct {
	// nodes holds this node and each that has endpoints, with the pods that its calls are to probe.
	nodes map[string][]endpoint
	// apiServers holds the addresses of apiService.
	apiServers []netip.Addr
}

// chosenPods holds the pods that calls probe, by Service. Each census builds a new one, so it can be read without the lock.
type chosenPods map[model.Name]map[netip.Addr]bool

// owners maps the addresses of Nodes to their names. It is only ever replaced, so it can be read without the lock.
type owners map[netip.Addr]string

// locate yields the endpoints that are ready or serving, each with its node. An endpoint without a nodeName
// belongs to the Node that has its address, and is left out if none has.
func (o owners) locate(all []*model.EndpointSlice) iter.Seq2[string, endpoint] {
	return func(yield func(string, endpoint) bool) {
		for _, s := range all {
			service := model.Name{Namespace: s.Name.Namespace, Name: s.Service}
			for i := range s.Endpoints {
				e := &s.Endpoints[i]
				node := e.Node
				if node == "" {
					node = o[e.Addr]
				}
				if node != "" && (e.Ready || e.Serving) && !yield(node, endpoint{e.Addr, service}) {
					return
				}
			}
		}
	}
}

// count makes a census. It prefers the pods that the last census chose, since a node has to be called
// again whenever the choice changes.
func (o owners) count(all []*model.EndpointSlice, self string, before chosenPods) census {
	c, kept := census{nodes: map[string][]endpoint{self: nil}}, map[string][]endpoint{}
	for node, e := range o.locate(all) {
		pods := c.nodes[node]
		switch {
		case o[e.addr] != "" || node == self: // a host-network pod answers as its node does, and this node is never checked
		case before[e.service][e.addr]:
			kept[node] = choose(kept[node], e)
		default:
			pods = choose(pods, e)
		}
		c.nodes[node] = pods
	}
	for node, pods := range kept {
		for _, e := range c.nodes[node] {
			pods = choose(pods, e)
		}
		c.nodes[node] = pods
	}
	for _, pods := range c.nodes {
		slices.SortFunc(pods, byAddr)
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

func byAddr(a, b endpoint) int { return a.addr.Compare(b.addr) }

func sameAddr(a, b endpoint) bool { return a.addr == b.addr }

func hasAddr(list []endpoint, addr netip.Addr) bool {
	return slices.ContainsFunc(list, func(e endpoint) bool { return e.addr == addr })
}

// choose adds a pod to those of a node that are probed, up to probedPods. Beyond that, a pod from a new namespace
// replaces one whose namespace appears twice. So no single tenant or NetworkPolicy decides whether the pods answer.
func choose(pods []endpoint, e endpoint) []endpoint {
	indexOf := func(namespace string) int {
		return slices.IndexFunc(pods, func(pod endpoint) bool { return pod.service.Namespace == namespace })
	}
	switch {
	case hasAddr(pods, e.addr):
	case len(pods) < probedPods:
		return append(pods, e)
	case indexOf(e.service.Namespace) < 0:
		for i, pod := range pods {
			if indexOf(pod.service.Namespace) < i {
				pods[i] = e
				break
			}
		}
	}
	return pods
}

// lostOne reports whether one of a Service's chosen pods is missing from its slices.
func (o owners) lostOne(chosen map[netip.Addr]bool, all []*model.EndpointSlice) bool {
	if len(chosen) == 0 {
		return false
	}
	missing := maps.Clone(chosen)
	for _, e := range o.locate(all) {
		delete(missing, e.addr)
	}
	return len(missing) > 0
}

// suspicions finds the nodes of endpoints that have left a client waiting.
func (o owners) suspicions(all []*model.EndpointSlice, heard complaints) map[string][]suspicion {
	byNode := map[string][]suspicion{}
	for node, e := range o.locate(all) {
		if c, suspected := heard[e.addr]; suspected {
			byNode[node] = append(byNode[node], suspicion{e, c})
		}
	}
	return byNode
}

// endpointsOf lists the endpoints of some nodes, sorted and with each address once.
func (o owners) endpointsOf(all []*model.EndpointSlice, nodes []string) map[string][]endpoint {
	if len(nodes) == 0 {
		return nil
	}
	endpoints := map[string][]endpoint{}
	for _, node := range nodes {
		endpoints[node] = nil
	}
	for node, e := range o.locate(all) {
		if list, wanted := endpoints[node]; wanted {
			endpoints[node] = append(list, e)
		}
	}
	for node, list := range endpoints {
		slices.SortFunc(list, byAddr)
		endpoints[node] = slices.CompactFunc(list, sameAddr)
	}
	return endpoints
}

// takeCensus is the census task. It walks the EndpointSlices without the lock.
func (w *Worker) takeCensus(context.Context) (rest time.Duration, next time.Time) {
	var began time.Time
	var o owners
	var chosen chosenPods
	w.inspect(func(l *ledger, now time.Time) { began, o, chosen = now, l.owners, l.chosen })
	self, all := w.Self(), w.Slices()
	c := o.count(all, self, chosen)
	var inCheck []string
	w.update(func(l *ledger, now time.Time) {
		l.takeCensus(self, c, now)
		inCheck = l.nodesInCheck()
	})
	w.noteEndpoints(o.endpointsOf(all, inCheck))
	w.directory.Wake()
	w.rollCall.Wake()
	return max(restFactor*time.Since(began), 100*time.Millisecond), next
}

func (w *Worker) noteEndpoints(byNode map[string][]endpoint) {
	w.inspect(func(l *ledger, now time.Time) { l.noteEndpoints(byNode, now) })
}
