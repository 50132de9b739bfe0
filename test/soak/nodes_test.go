//go:build soak

package soak

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

func TestNodeFaultsBesideKubeProxy(t *testing.T) { sideBySide(t, *seed, *duration) }

// TestNodeDeaths kills nodes and makes links lossy in turn. It is apart from
// TestSoak, which counts a repeated SYN as a loss.
func TestNodeDeaths(t *testing.T) {
	t.Logf("-seed=%d", *seed)
	random := rand.New(rand.NewPCG(*seed, 0))
	r := lab.NewRig(t, "--profiling")
	pods := []*lab.Pod{r.A}
	for i := range 4 {
		node := r.Lab.AddNode(fmt.Sprint("peer-", i))
		r.Store.Apply(node.Object())
		pods = append(pods, node.AddPod(node.Name))
	}
	plain, hashed, sticky := lab.NewService(1, pods...), lab.NewService(2, pods...), lab.NewService(3, pods...)
	hashed.Annotations = map[string]string{model.BalanceAnnotation: string(model.BalanceSourceHash)}
	sticky.AffinitySeconds = 600
	r.Apply(plain, hashed, sticky)
	proxy := r.Start()
	r.AwaitKnownNodes(len(pods) - 1)

	var routes []route
	for _, s := range []lab.Service{plain, hashed, sticky} {
		for _, to := range r.Frontends(s) {
			routes = append(routes, route{r.Client, lab.TCP, to}, route{r.Outside, lab.TCP, to})
		}
	}
	traffic := startTraffic(routes, *duration+10*time.Minute)

	deaths := 0
	var slowestAside, slowestBack time.Duration
	await := func(node *lab.Node, aside float64) time.Duration {
		began := time.Now()
		r.AwaitMetric(aside, "nftproxy_node_set_aside", `peer="`+node.Name+`"`)
		return time.Since(began)
	}
	round := func() {
		peers := random.Perm(len(pods) - 1)
		dying, lossy := pods[1+peers[0]].Node, pods[1+peers[1]].Node
		traffic.drain()
		r.AwaitKnownNodes(len(pods) - 1)
		mend := lossy.LosePackets(5)
		plugIn := r.Lab.Unplug(dying.Host)
		slowestAside = max(slowestAside, await(dying, 1))
		time.Sleep(time.Duration(random.Float64() * float64(2*time.Second)))
		plugIn()
		slowestBack = max(slowestBack, await(dying, 0))
		mend()
		deaths++
	}

	round() // whatever is allocated on first use must not pass for a leak
	awaitNoDoubt := func() {
		lab.Eventually(t, "the rules that hear replies to go", func() error { return r.Node.Ruleset().Matching("@answered").Want(nil) })
	}
	awaitNoDoubt()
	start := baseline(t, proxy)
	for began := time.Now(); time.Since(began) < *duration/5; {
		round()
	}
	traffic.stop()
	awaitNoDoubt()
	wantNoLeak(t, proxy, start)

	t.Logf("%d deaths: set aside within %v, and back within %v", deaths, slowestAside, slowestBack)
	t.Logf("%d connections, %d lost, %d took over %v", traffic.made, len(traffic.losses), traffic.slow, slowAfter)
	if len(traffic.losses) > 0 {
		t.Errorf("connections were lost: %q", traffic.losses[:min(len(traffic.losses), 20)])
	}
	if verdicts := strings.Count(proxy.Log(), "Setting aside"); verdicts != deaths {
		t.Errorf("%d nodes were set aside for %d deaths", verdicts, deaths)
	}
}
