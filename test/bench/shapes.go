package main

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// A clusterName describes a cluster, such as "20x2+ports=2+ranges=300": its
// Services, the endpoints of each, and the traits that they all have.
type clusterName string

// A series is one kind of cluster, at a usual size and at ten times that.
type series struct {
	title        string
	usual, large clusterName
}

// catalogue is what -sizes=shapes measures.
var catalogue = []series{
	{"Plain", "1000x2", "10000x2"},
	{"`ClientIP` affinity", "600x3+affinity", "6000x3+affinity"},
	{"Source ranges", "480x2+ranges=10", "4800x2+ranges=10"},
	{"Long source ranges", "20x2+ports=2+ranges=300", "200x2+ports=2+ranges=300"},
	{"Local load balancers", "250x5+local", "2500x5+local"},
	{"Hashed", "50x10+hashed", "500x10+hashed"},
	{"Many ports", "10x10+ports=100", "100x10+ports=100"},
	{"Hashed, many ports", "1x10+ports=100+hashed", "10x10+ports=100+hashed"},
	{"One huge Service", "1x800", "1x8000"},
	{"IPv6", "500x5+ipv6", "5000x5+ipv6"},
	{"Full conntrack table", "1000x10+flows=24000", "1000x10+flows=240000"},
	{"NodePorts", "250x2+nodeports", "2500x2+nodeports"},
	{"Distinct affinity timeouts", "200x3+timeouts", "2000x3+timeouts"},
	{"Weighted slices", "100x10+weighted", "1000x10+weighted"},
	{"One light pod in a large pool", "10x500+ports=5+weighted", "100x500+ports=5+weighted"},
	{"Weights, many ports", "15x100+ports=100+weighted", "150x100+ports=100+weighted"},
	{"Canaries", "100x10+split", "1000x10+split"},
	{"Slow start", "1x800+slowstart", "1x8000+slowstart"},
	{"Load balancers", "200x10+balancers", "2000x10+balancers"},
	{"One contested address", "500x2+contested", "5000x2+contested"},
	{"Affinity, many ports", "5x50+ports=20+affinity", "50x50+ports=20+affinity"},
	{"Counted", "500x2+counted", "5000x2+counted"},
}

// A trait sets a cluster apart from IPv4 ClusterIP Services of one port.
type trait string

const (
	affinity  trait = "affinity"
	timeouts  trait = "timeouts" // affinity, with another timeout for each Service
	ranges    trait = "ranges"   // load balancers with N source ranges
	local     trait = "local"    // load balancers with a Local policy and a health check port
	nodePorts trait = "nodeports"
	ports     trait = "ports" // N ports
	hashed    trait = "hashed"
	weighted  trait = "weighted"
	split     trait = "split" // one pod of each Service is a canary
	slowStart trait = "slowstart"
	balancers trait = "balancers" // load balancers with NodePorts
	contested trait = "contested" // all have the same externalIP
	counted   trait = "counted"
	ipv6      trait = "ipv6"
	flows     trait = "flows" // UDP Services, with N conntrack entries among them
)

var traits = []trait{
	affinity, timeouts, ranges, local, nodePorts, ports, hashed, weighted, split, slowStart, balancers, contested, counted, ipv6, flows,
}

// The limits of the address plan, and of the API server's range of NodePorts.
const maxServices, maxEndpoints, maxNodePorts = 100_000, 2_000_000, 2700

// shape is a parsed clusterName.
type shape struct {
	name                clusterName
	services, endpoints int
	traits              map[trait]int // 1 for a trait without a number
}

func (s shape) has(t trait) bool { return s.traits[t] > 0 }

var (
	sizePattern  = regexp.MustCompile(`^([1-9]\d{0,6})x([1-9]\d{0,6})$`)
	traitPattern = regexp.MustCompile(`^(\w+)(?:=([1-9]\d{0,5}))?$`)
)

func parseShape(text string) (shape, error) {
	words := strings.Split(text, "+")
	size := sizePattern.FindStringSubmatch(words[0])
	if size == nil {
		return shape{}, fmt.Errorf("size %q is not like 10000x2, 600x3+affinity or 20x2+ports=2+ranges=300", text)
	}
	s := shape{name: clusterName(text), traits: map[trait]int{}}
	s.services, _ = strconv.Atoi(size[1]) // the patterns admit only small numbers
	s.endpoints, _ = strconv.Atoi(size[2])
	for _, word := range words[1:] {
		parts := traitPattern.FindStringSubmatch(word)
		if parts == nil || !slices.Contains(traits, trait(parts[1])) {
			return shape{}, fmt.Errorf("size %s: %q is not one of %v", text, word, traits)
		}
		number, _ := strconv.Atoi(parts[2])
		s.traits[trait(parts[1])] = max(number, 1)
	}
	allocated := s.services * (s.traits[local] + (s.traits[nodePorts]+s.traits[balancers])*max(s.traits[ports], 1))
	if s.services > maxServices || s.services*s.endpoints > maxEndpoints || allocated > maxNodePorts {
		return shape{}, fmt.Errorf("size %s is past a limit: %d Services, %d endpoints, %d NodePorts",
			text, maxServices, maxEndpoints, maxNodePorts)
	}
	return s, nil
}

// catalogued lists the catalogue's clusters, but for the first large one, which gets the whole trial.
func catalogued() (names []string) {
	for _, s := range catalogue {
		names = append(names, string(s.usual), string(s.large))
	}
	return slices.Delete(names, 1, 2)
}
