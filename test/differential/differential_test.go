//go:build e2e

package differential

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

var (
	firstSeed = flag.Uint64("seed", 1, "seed of the first cluster")
	clusters  = flag.Uint64("clusters", uint64(len(modes)*len(detectors)), "number of clusters, each with the next seed")
	size      = flag.Int("services", 8, "number of Services in a cluster, up to 200")
)

func TestMain(m *testing.M) { sandbox.Main(m) }

func TestAgainstKubeProxy(t *testing.T) {
	c := cluster.Start(t)
	for seed := *firstSeed; seed < *firstSeed+*clusters; seed++ {
		if !t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { play(t, c.For(t), seed) }) {
			t.Logf("to repeat: go test -tags e2e ./test/differential -seed=%d -clusters=1 -services=%d", seed, *size)
		}
	}
}

// world is two networks that differ only in their proxy.
type world struct {
	*testing.T
	cluster      *cluster.Cluster
	ours, theirs *network
	settings     settings
	neighbours   neighbours
	barrier      lab.Service
	zoned        lab.Service // shows whether a proxy knows its zone
}

// play compares a fresh start, and then a change of every Service under the running proxies.
func play(t *testing.T, c *cluster.Cluster, seed uint64) {
	w := &world{T: t, cluster: c, ours: newNetwork(t, lab.NFTProxy), theirs: newNetwork(t, lab.KubeProxy)}
	g := generator{Rand: rand.New(rand.NewPCG(seed, 0)), net: w.ours}
	w.settings = g.settings(seed)
	w.ours.node.Zone = pick(g, thisZone, thisZone, thisZone, "")
	if w.settings.mode == lab.IPTablesMode {
		w.neighbours = g.neighbours()
		g.firewall = w.neighbours.hasFirewall()
	}
	t.Logf("zone %q, flags %s, neighbours %v", w.ours.node.Zone, w.settings.flags(), w.neighbours)
	w.barrier = lab.Service{Name: "barrier", ClusterIP: lab.ClusterIP(*size), Ports: []lab.Port{{Port: 1000}}, Endpoints: w.ours.endpoints[:1]}
	near, far := w.ours.endpoints[0], w.ours.endpoints[2]
	near.ForZone, far.ForZone = thisZone, otherZone
	w.zoned = lab.Service{Name: "zoned", ClusterIP: lab.ClusterIP(*size + 2), Ports: []lab.Port{{Port: firstPort}}, Endpoints: []lab.Endpoint{near, far}}

	services := g.services(*size)
	c.Apply(slices.Concat(allObjects(services), w.zoned.Objects(), []lab.Object{w.ours.node.Object()})...)
	t.Cleanup(func() { c.Delete(slices.Concat(allObjects(services), w.zoned.Objects(), w.barrier.Objects())...) })
	w.start()
	w.settle()
	w.check("at the start", services)

	services = g.services(*size)
	c.Apply(allObjects(services)...)
	w.settle()
	w.check("after changes", services)
}

func allObjects(services []service) (objects []lab.Object) {
	for _, s := range services {
		objects = append(objects, s.objects()...)
	}
	return objects
}

func (w *world) networks() []*network { return []*network{w.ours, w.theirs} }

func (w *world) start() {
	args := append(w.settings.flags(), w.cluster.Flag())
	for _, n := range w.networks() {
		w.neighbours.startBefore(n)
		n.proxy = n.node.LaunchProxy(n.program, args...)
	}
	for _, n := range w.networks() {
		n.proxy.AwaitReady()
		w.awaitFacts(n)
		w.neighbours.startAfter(n)
	}
}

// awaitFacts waits until a proxy acts on the ServiceCIDR and on its node's zone. kube-proxy may start without
// either, and is then restarted. It would notice the ServiceCIDR only at its next full sync. It misses the zone for
// good if the Node's first event comes before it has registered its handler: see NewNodeTopologyConfig in
// https://github.com/kubernetes/kubernetes/blob/v1.34.3/cmd/kube-proxy/app/server.go#L612.
func (w *world) awaitFacts(n *network) {
	var unused []netip.AddrPort
	if w.settings.mode == lab.NFTablesMode {
		unused = lab.ClusterIP(*size + 1).Both(firstPort)
	}
	for _, to := range unused {
		n.addDecoy(to, false)
	}
	lab.Eventually(w, "the ServiceCIDR and the zone", func() error {
		err := w.keepsToZone(n)
		for _, to := range unused {
			err = errors.Join(err, n.node.Send(lab.Probe{To: to, Timeout: quickTimeout}).Want(lab.Dropped))
		}
		if err != nil && n == w.theirs {
			n.proxy.Restart()
		}
		return err
	})
}

// keepsToZone checks that connections go only to the endpoint that is hinted for the node's zone, if it has one.
func (w *world) keepsToZone(n *network) error {
	if w.ours.node.Zone == "" {
		return nil
	}
	for _, to := range w.zoned.ClusterIP.Both(firstPort) {
		for range 20 {
			if err := n.node.Connect(lab.TCP, to).WantPod(w.zoned.Endpoints[0].Pod); err != nil {
				return err
			}
		}
	}
	return nil
}

// settle waits until both proxies have acted on all that was written. Watches
// keep order, so one more change to a Service and to its slices shows it.
func (w *world) settle() {
	port := &w.barrier.Ports[0]
	port.Port++
	port.Name = fmt.Sprint("port-", port.Port)
	w.cluster.Apply(w.barrier.Objects()...)
	for _, n := range w.networks() {
		for _, f := range lab.Families {
			n.node.AwaitPod(lab.TCP, w.barrier.ClusterIP.At(f, port.Port), w.barrier.Endpoints[0].Pod)
		}
	}
}

// batches groups the paths into those that must be tried one after another:
// connections on one path can change a client's affinity on the next.
func (w *world) batches(services []service) (batches [][]path) {
	for _, p := range w.ours.paths(&service{Service: services[0].Service, id: *size + 1}, fromRemotePod) {
		w.theirs.addDecoy(w.theirs.address(p), true) // NodePorts that no Service has
	}
	for i := range services {
		for source := range w.ours.sources {
			var ordered []path
			for _, p := range w.ours.paths(&services[i], source) {
				for _, n := range w.networks() {
					n.addDecoy(n.address(p), p.to.onNode())
				}
				if p.service.plain != nil {
					ordered = append(ordered, p)
				} else {
					batches = append(batches, []path{p})
				}
			}
			batches = append(batches, ordered)
		}
	}
	return batches
}

func (w *world) check(when string, services []service) {
	var (
		group    errgroup.Group
		mu       sync.Mutex
		tally    = map[string]int{}
		failures = map[*service][]string{}
	)
	group.SetLimit(48) // more could overflow a pod's socket buffer
	for _, batch := range w.batches(services) {
		group.Go(func() error {
			for _, p := range batch {
				r, err := w.compare(p)
				mu.Lock()
				tally[kind(r)]++
				if err != nil {
					failures[p.service] = append(failures[p.service], fmt.Sprintf("%s: %v", w.ours.describe(p), err))
				}
				mu.Unlock()
			}
			return nil
		})
	}
	_ = group.Wait() // the errors are in failures

	for s, lines := range failures {
		w.Errorf("%s, %d paths differ for %+v\n%s", when, len(lines), *s, strings.Join(lines[:min(len(lines), 6)], "\n"))
	}
	// Two networks that were broken alike would agree on everything.
	if tally["forwarded"] == 0 || tally[string(lab.Failed)] > 0 {
		w.Errorf("%s, the probes did not work", when)
	}
	w.Logf("%s: paths by result: %v", when, tally)
}

func kind(r result) string {
	if r.forwarded() {
		return "forwarded"
	}
	return r.String()
}
