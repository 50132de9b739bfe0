package main

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

// The machine's speed drifts by more than proxies differ. So each gets a node of its own, and all take
// short turns in shuffled rounds. Two of the nodes are alike, and show how much of a difference is chance.
const (
	minRounds = 200
	// A flush takes longer than a round, as it walks the whole machine's table.
	roundsPerFlush = 10
	// closeEnough is how near the twins must be, as a share of the bare node's rate.
	closeEnough = 0.005
)

// A path is one kind of traffic.
type path string

const (
	viaClusterIP path = "ClusterIP"
	viaNodePort  path = "NodePort"
	overUDP      path = "UDP"
	toNoService  path = "Pod to pod"
	thereAndBack path = "Round trips"
)

var paths = []path{viaClusterIP, viaNodePort, overUDP, toNoService, thereAndBack}

// setup is what one of the nodes runs.
type setup struct {
	title string
	peer  peerName
	flags []string
	// beside is a trait of one more Service, which gets no traffic.
	beside trait
}

var (
	ours, twin = setup{title: "nftproxy, nftables", peer: nftproxy}, setup{title: "The same again", peer: nftproxy}
	theirs     = setup{title: "kube-proxy " + kubeProxyVersion + ", nftables", peer: nftables}
	noRetries  = setup{title: "With `--retry-refused=false`", peer: nftproxy, flags: []string{"--retry-refused=false"}}

	setups = []setup{
		{title: "Floor", peer: floor}, theirs, ours, twin, noRetries,
		{title: "With `--avoid-dead-nodes=false`", peer: nftproxy, flags: []string{"--avoid-dead-nodes=false"}},
		{title: "Beside a Service with affinity", peer: nftproxy, beside: affinity},
		{title: "Beside one with source ranges", peer: nftproxy, beside: ranges},
		{title: "Beside one with hashing", peer: nftproxy, beside: hashed},
		{title: "Beside one with counters", peer: nftproxy, beside: counted},
		{title: "kube-proxy " + kubeProxyVersion + ", iptables", peer: iptables},
		{title: "nftproxy, iptables", peer: gated},
	}
)

// pathResults holds the rate on each path as a share of a bare node's, by the title of a setup.
type pathResults struct {
	Rounds int                         `json:"rounds"`
	Shares map[string]map[path]float64 `json:"shares"`
}

// disagreement returns the largest difference between the twins.
func (r *pathResults) disagreement() (most float64) {
	for p, share := range r.Shares[ours.title] {
		most = max(most, math.Abs(share-r.Shares[twin.title][p]))
	}
	return most
}

// lane is a node in the rounds.
type lane struct {
	title   string
	net     *network
	targets map[path][]target
	seconds map[path][]float64 // of each round
}

func (s *settings) measurePaths(t lab.TB, api *cluster.Cluster, w *workload) *pathResults {
	exposed := w.exposed()
	var objects []lab.Object
	for _, svc := range exposed {
		objects = append(objects, svc.objects()...)
	}
	bare := &lane{title: "A bare node", net: newNetwork(t)}
	api.Apply(append(objects, bare.net.node.Object())...)
	defer api.Delete(objects...)

	targets := w.pathTargets(exposed, bare.net.node.IP)
	bare.targets = map[path][]target{}
	for p, list := range targets {
		bare.targets[p] = straightToPods(list)
	}
	lanes := []*lane{bare}
	for _, setup := range setups {
		i := slices.IndexFunc(s.peers, func(p peer) bool { return p.name == setup.peer })
		if i < 0 {
			continue
		}
		t.Logf("  %s", setup.title)
		l, source := &lane{title: setup.title, net: newNetwork(t), targets: targets}, api.Flag()
		if setup.beside != "" {
			ofCluster := []lab.Object{l.net.node.Object(), lab.ServiceCIDRObject()}
			source = lab.NewFiles(t, slices.Concat(w.objects(), objects, w.bystander(setup.beside), ofCluster)...).Flag()
		}
		if setup.peer == floor {
			l.useOneRule(w)
		} else if !l.start(s.peers[i], append(setup.flags, source, "--cluster-cidr="+lab.ClusterCIDR.String()), s.limit) {
			t.Logf("  gave up after %v", s.limit)
			continue
		}
		lanes = append(lanes, l)
	}
	awaitCalm(t, s.calm)
	return runRounds(lanes, s.roundsFor)
}

func (l *lane) start(p peer, flags []string, limit time.Duration) bool {
	running := launch(l.net, p, flags...)
	running.peak() // which ends the sampling of its memory
	_, ok := running.serveAll(l.net, slices.Concat(l.targets[viaClusterIP], l.targets[viaNodePort], l.targets[overUDP]), running.launched, limit)
	if !ok {
		running.end()
	}
	return ok
}

// useOneRule sends everything for a Service to one pod.
func (l *lane) useOneRule(w *workload) {
	pod := w.pool(1)
	l.net.node.NFT(fmt.Sprintf(`table %s floor {
		chain prerouting {
			type nat hook prerouting priority dstnat
			meta l4proto { tcp, udp } th dport != %d dnat to %s
		}
	}`, [...]string{lab.IPv4: "ip", lab.IPv6: "ip6"}[w.family], endpointPort, pod[0].IP.At(w.family, endpointPort)))
	targets := map[path][]target{}
	for p, list := range l.targets {
		for _, t := range list {
			if p != toNoService {
				t.pool = pod
			}
			targets[p] = append(targets[p], t)
		}
	}
	l.targets = targets
}

func straightToPods(targets []target) []target {
	targets = slices.Clone(targets)
	for i, t := range targets {
		targets[i].to = t.pool[0].IP.At(lab.FamilyOf(t.to.Addr()), endpointPort)
	}
	return targets
}

// runRounds goes on until the twins agree, or the time is up. The first lane is the bare node.
func runRounds(lanes []*lane, limit time.Duration) *pathResults {
	for _, l := range lanes {
		l.seconds = map[path][]float64{}
	}
	random, shuffled := rand.New(rand.NewPCG(1, 1)), slices.Clone(lanes)
	for start, round := time.Now(), 1; ; round++ {
		// The first flush removes the untranslated attempts from before a proxy's start. kube-proxy leaves those, and a
		// connection from the port of one would be lost.
		if round%roundsPerFlush == 1 {
			for _, l := range lanes {
				l.net.forgetFlows()
			}
		}
		for _, p := range paths {
			random.Shuffle(len(shuffled), func(i, j int) { shuffled[i], shuffled[j] = shuffled[j], shuffled[i] })
			for _, l := range shuffled {
				l.takeTurn(p)
			}
		}
		if late := time.Since(start) > limit; late || round%minRounds == 0 {
			if r := summarize(lanes, round); late || r.disagreement() <= closeEnough {
				return r
			}
		}
	}
}

func (l *lane) takeTurn(p path) {
	targets := l.targets[p]
	if len(targets) == 0 {
		return
	}
	timePath := l.net.timeConnections
	if p == thereAndBack {
		timePath = l.net.timeRoundTrips
	}
	took, err := timePath(targets)
	if err != nil {
		l.net.t.Fatalf("%s, %s: %v", l.title, p, err)
	}
	l.seconds[p] = append(l.seconds[p], took.Seconds())
}

func summarize(lanes []*lane, rounds int) *pathResults {
	r := &pathResults{Rounds: rounds, Shares: map[string]map[path]float64{}}
	for _, l := range lanes[1:] {
		r.Shares[l.title] = map[path]float64{}
		for p, seconds := range l.seconds {
			shares := make([]float64, len(seconds))
			for round, took := range seconds {
				shares[round] = lanes[0].seconds[p][round] / took
			}
			r.Shares[l.title][p] = interquartileMean(shares)
		}
	}
	return r
}

// interquartileMean ignores the turns that something else interrupted.
func interquartileMean(values []float64) (mean float64) {
	slices.Sort(values)
	middle := values[len(values)/4 : len(values)-len(values)/4]
	for _, v := range middle {
		mean += v / float64(len(middle))
	}
	return mean
}
