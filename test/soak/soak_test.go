//go:build soak

package soak

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

var (
	duration = flag.Duration("duration", 10*time.Minute, "how long the soaks keep up their traffic")
	seed     = flag.Uint64("seed", rand.Uint64(), "repeats the random choices of an earlier run")
)

const (
	idleServices = 1000 // so that a load takes several transactions
	killEvery    = 5 * time.Second
	outageEvery  = time.Minute
	// leastPerSecond is 100,000 connections in ten minutes.
	leastPerSecond = 100_000.0 / 600
)

// world is two nodes. The victim's proxy is killed again and again; the
// survivor's never is, so that a leak has time to show.
type world struct {
	*testing.T
	cluster          *cluster.Cluster
	survivor, victim *lab.Proxy
	apps             []*app
	clients          []*lab.Host // outside and pods, of both nodes
	marker           lab.Service
	traffic          *traffic
	random           *rand.Rand

	updates, kills, outages int
	longestCatchUp          time.Duration
}

// app is a Service that has two of its four pods running, one on each node.
type app struct {
	lab.Service
	pods []*lab.Pod // the oldest running pod first
}

func TestSoak(t *testing.T) {
	t.Logf("-seed=%d", *seed)
	w := newWorld(t)
	w.traffic = startTraffic(w.routes(w.apps...), *duration+10*time.Minute)
	var held []*lab.Conn
	for _, client := range w.clients {
		held = append(held, client.Hold(w.marker.ClusterIP.At(lab.IPv4, port)))
	}

	// Whatever is allocated on first use must not pass for a leak.
	w.rollAll()
	w.outage()
	w.rollAll()
	start := map[*lab.Proxy]footprint{w.survivor: baseline(t, w.survivor), w.victim: baseline(t, w.victim)}

	began, warmUp := time.Now(), w.traffic.count()
	for lastKill, lastOutage := began, began; time.Since(began) < *duration; {
		kill := time.Since(lastKill) > killEvery
		w.roll(w.apps[w.random.IntN(len(w.apps))], kill)
		if kill {
			lastKill = time.Now()
		}
		if time.Since(lastOutage) > outageEvery {
			lastOutage = time.Now()
			w.outage()
		}
	}
	w.rollAll()
	made := w.traffic.count() - warmUp
	for _, p := range []*lab.Proxy{w.survivor, w.victim} {
		wantNoLeak(t, p, start[p])
	}
	w.traffic.stop()
	for _, conn := range held {
		lab.Eventually(t, "a connection held throughout", func() error { return conn.Ask().WantPod(conn.First.Pod) })
	}
	w.report(made)
}

// report takes the connections made between the two measurements.
func (w *world) report(made int) {
	tr, repeated := w.traffic, 0
	for _, client := range w.clients {
		repeated += repeatedSYNs(w.T, client)
	}
	w.Logf("%d pods replaced, %d SIGKILLs, %d API server restarts (caught up within %v)",
		w.updates, w.kills, w.outages, w.longestCatchUp.Round(time.Millisecond))
	w.Logf("%d connections made (%d with those before and after), %d lost, %d SYNs repeated; %d took over %v, the longest %v",
		made, tr.made, len(tr.losses), repeated, tr.slow, slowAfter, tr.longest.Round(time.Millisecond))
	if len(tr.losses)+repeated > 0 {
		w.Errorf("packets were lost: %q", tr.losses[:min(len(tr.losses), 20)])
	}
	if least := int(leastPerSecond * duration.Seconds()); made < least {
		w.Errorf("%d connections prove too little, want %d", made, least)
	}
}

func newWorld(t *testing.T) *world {
	l := lab.New(t)
	nodes := []*lab.Node{l.AddNode("survivor"), l.AddNode("victim")}
	w := &world{T: t, cluster: cluster.New(t), random: rand.New(rand.NewPCG(*seed, 0))}
	for _, n := range nodes {
		w.clients = append(w.clients, l.AddClient("outside-"+n.Name, n), n.AddPod("client-"+n.Name).Host)
	}
	w.marker = lab.Service{Name: "marker", ClusterIP: lab.ClusterIP(0), Endpoints: lab.Endpoints(nodes[0].AddPod("marker"))}
	w.marker.Ports = []lab.Port{{Name: "changing", Protocol: lab.UDP, Port: 1000}, {Name: "held", Port: port}}
	for i, s := range []lab.Service{
		{Name: "plain"},
		{Name: "local", ExternalLocal: true, HealthCheckNodePort: 31000, SourceRanges: []string{"192.168.0.0/24", "fd00::/64", "10.244.0.0/16", "fd00:244::/32"}},
		{Name: "sticky", AffinitySeconds: 600, Annotations: map[string]string{model.MetricsAnnotation: "true"}},
		{Name: "hashed", Annotations: map[string]string{model.BalanceAnnotation: string(model.BalanceSourceHash)}},
	} {
		w.addApp(i+1, s, nodes)
	}

	w.cluster.Seed(lab.ObjectsOf(absentServices(100, idleServices, 5)...)...)
	w.cluster.StartAPIServer()
	w.cluster.Apply(append(w.marker.Objects(), nodes[0].Object(), nodes[1].Object())...)
	for _, a := range w.apps {
		w.cluster.Apply(a.Objects()...)
	}
	w.survivor, w.victim = startProxy(nodes[0], w.cluster.Flag()), startProxy(nodes[1], w.cluster.Flag(), "--proxy-mode=nftables")
	w.settle()
	return w
}

func (w *world) addApp(n int, s lab.Service, nodes []*lab.Node) {
	a := &app{Service: s}
	a.ClusterIP, a.LoadBalancerIP = lab.ClusterIP(n), lab.LoadBalancerIP(n)
	nodePort := uint16(30000 + n)
	a.Ports = []lab.Port{{Name: "tcp", Protocol: lab.TCP, NodePort: nodePort}, {Name: "udp", Protocol: lab.UDP, NodePort: nodePort}}
	for i := range 4 {
		a.pods = append(a.pods, nodes[i%2].AddPod(fmt.Sprint(a.Name, "-", i)))
	}
	a.Endpoints = lab.Endpoints(a.pods[:2]...)
	w.power(a.pods[2], false)
	w.power(a.pods[3], false)
	w.apps = append(w.apps, a)
}

func (w *world) routes(apps ...*app) (routes []route) {
	for i, from := range w.clients {
		node := []*lab.Proxy{w.survivor, w.victim}[i/2].Node
		for _, a := range apps {
			for _, p := range a.Ports {
				for _, f := range lab.Families {
					for _, to := range []netip.AddrPort{a.ClusterIP.At(f, port), a.LoadBalancerIP.At(f, port), node.IP.At(f, p.NodePort)} {
						routes = append(routes, route{from, p.Protocol, to})
					}
				}
			}
		}
	}
	w.random.Shuffle(len(routes), func(i, j int) { routes[i], routes[j] = routes[j], routes[i] })
	return routes
}

// power starts or stops a pod. One that is stopped drops every packet, so a
// rule that outlives it loses connections.
func (w *world) power(pod *lab.Pod, on bool) {
	script := "table inet off { chain input { type filter hook input priority 0; policy drop; }; }"
	if on {
		script = "delete table inet off"
	}
	pod.Run(lab.Tool(w, "nft"), script)
}

func (w *world) rollAll() {
	for _, a := range w.apps {
		w.roll(a, false)
	}
}

// roll replaces an app's oldest pod as a Deployment does: the old one drains
// until every node has stopped choosing it. A Service lives for as long.
func (w *world) roll(a *app, kill bool) {
	w.updates++
	old, stays, next := a.pods[0], a.pods[1], a.pods[2]
	passing := lab.Service{
		Name: fmt.Sprint("passing-", w.updates), ClusterIP: lab.ClusterIP(2000 + w.updates%10_000),
		AffinitySeconds: 60, Annotations: map[string]string{model.MetricsAnnotation: "true"}, Endpoints: lab.Endpoints(next),
	}
	w.power(next, true)
	a.Endpoints = append(lab.Endpoints(stays, next), old.Endpoint().In(lab.Draining))
	w.cluster.Apply(append(a.Slices(), passing.Objects()...)...)
	if kill {
		w.kill()
	}
	w.settle()
	w.awaitAvoided(a, old)
	w.traffic.drain()

	w.power(old, false)
	a.Endpoints, a.pods = a.Endpoints[:2], append(slices.Clone(a.pods[1:]), old)
	w.cluster.Apply(a.Slices()...)
	w.cluster.Delete(passing.Objects()...)
	w.settle()
}

// awaitAvoided waits for a pod's affinity records, which go just after its rules.
func (w *world) awaitAvoided(a *app, pod *lab.Pod) {
	if a.AffinitySeconds == 0 {
		return
	}
	for _, r := range w.routes(a) {
		lab.Eventually(w, "clients to leave "+pod.Name, func() error {
			return r.from.Send(lab.Probe{Protocol: r.protocol, To: r.to, Timeout: lostAfter}).WantPod(a.pods[1].Name, a.pods[2].Name)
		})
	}
}

// kill strikes during an update, just after a start-up, and at any moment of one.
func (w *world) kill() {
	began := time.Now()
	w.victim.Restart()
	startUp := time.Since(began)
	w.victim.Kill()
	w.victim.Relaunch()
	time.Sleep(time.Duration(w.random.Float64() * float64(startUp)))
	w.victim.Restart()
	w.kills += 3
}

// outage restarts the API server, and the victim while that is away.
func (w *world) outage() {
	w.cluster.StopAPIServer()
	w.victim.Kill()
	w.victim.Relaunch()
	w.cluster.StartAPIServer([]string{cluster.StreamingLists, cluster.NoStreamingLists}[w.outages%2])
	back := time.Now()
	w.settle()
	w.longestCatchUp = max(w.longestCatchUp, time.Since(back))
	w.outages++
	w.kills++
}

// settle waits until both proxies have acted on all that has been written.
// Watches keep order, so one more change to a Service and its slices shows it.
func (w *world) settle() {
	p := &w.marker.Ports[0]
	p.Port = 1000 + (p.Port+1)%10
	p.Name = fmt.Sprint("port-", p.Port)
	w.cluster.Apply(w.marker.Objects()...)
	for _, proxy := range []*lab.Proxy{w.survivor, w.victim} {
		for _, f := range lab.Families {
			proxy.Node.AwaitPod(lab.UDP, w.marker.ClusterIP.At(f, p.Port), "marker")
		}
	}
}
