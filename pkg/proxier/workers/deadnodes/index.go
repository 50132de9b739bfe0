package deadnodes

import (
	"iter"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	// maxWitnesses counts other nodes. This one is a witness too.
	maxWitnesses = 4
	// smallCluster is the most nodes whose addresses are fetched in advance.
	smallCluster = 32
)

// nodeIndex is what the endpoints say about nodes. It is made on suspicion, so that
// no index has to be kept up while all is well.
type nodeIndex struct {
	self  string
	nodes map[string]bool // those with endpoints, and this one
	// suspects gives each suspected node one of its suspected endpoints.
	suspects map[string]netip.Addr
}

func indexNodes(endpoints iter.Seq[model.Endpoint], self string, suspects map[netip.Addr]bool) nodeIndex {
	s := nodeIndex{self: self, nodes: map[string]bool{self: true}, suspects: map[string]netip.Addr{}}
	for e := range endpoints {
		if e.Node == "" || e.Node == self {
			continue
		}
		s.nodes[e.Node] = true
		if suspects[e.Addr] {
			s.suspects[e.Node] = e.Addr
		}
	}
	return s
}

func (s nodeIndex) has(node string) bool { return s.nodes[node] }

// witnesses picks at random, so that no node is the witness of all.
func (s nodeIndex) witnesses(suspect string) []string {
	others := slices.DeleteFunc(slices.Collect(maps.Keys(s.nodes)), func(n string) bool { return n == suspect || n == s.self })
	rand.Shuffle(len(others), func(i, j int) { others[i], others[j] = others[j], others[i] })
	return append(others[:min(len(others), maxWitnesses)], s.self)
}

// fewNodes lists the nodes of a small cluster. It lists none of a large one, or if this node is alone.
func fewNodes(endpoints iter.Seq[model.Endpoint], self string) []string {
	nodes := map[string]bool{self: true}
	for e := range endpoints {
		if e.Node != "" {
			nodes[e.Node] = true
		}
		if len(nodes) > smallCluster {
			return nil
		}
	}
	if len(nodes) == 1 {
		return nil
	}
	return slices.Collect(maps.Keys(nodes))
}
