package daemon

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/nftables"

	"github.com/nftproxy/nftproxy/test/lab"
)

// damages are nft scripts for the table of one family. Each breaks the ClusterIP
// of a Service whose one endpoint is pod a.
var damages = []struct{ name, script string }{
	{"ruleset flushed", "flush ruleset\n" + lab.CNITable},
	{"table deleted", "delete table $TABLE"},
	{"table flushed", "flush table $TABLE"},
	{"table dormant", "add table $TABLE { flags dormant; }"},
	{"element deleted", "delete element $TABLE pools.$GEN { $VIP . udp . 80, $VIP . tcp . 80 }"},
	{"map flushed", "flush map $TABLE backends.$GEN"},
	{"chain emptied", "flush chain $TABLE services.$GEN"},
	{"base chain deleted", "flush chain $TABLE nat-prerouting; delete chain $TABLE nat-prerouting"},
	{"base chain renamed", "flush chain $TABLE nat-prerouting; rename chain $TABLE nat-prerouting other"},
	{"base chain at another priority", "flush chain $TABLE nat-prerouting; delete chain $TABLE nat-prerouting\n" +
		"add chain $TABLE nat-prerouting { type nat hook prerouting priority 5; }"},
	{"base chain made ordinary", "flush chain $TABLE nat-prerouting; delete chain $TABLE nat-prerouting; add chain $TABLE nat-prerouting"},
	{"bogus element", "add element $TABLE restricted.$GEN { $VIP . udp . 80, $VIP . tcp . 80 }"},
	{"rule inserted", "insert rule $TABLE nat-prerouting meta l4proto { tcp, udp } dnat to $OTHER:8080"},
	{"drop policy", "add chain $TABLE filter-forward { policy drop; }"},
	{"foreign base chain", "add chain $TABLE foreign { type filter hook forward priority -5; policy drop; }"},
	{"foreign objects that refer to ours", "add chain $TABLE trap\n" +
		"add rule $TABLE trap jump services.$GEN\n" +
		"add map $TABLE ways { type inet_service : verdict; elements = { 1 : jump trap }; }\n" +
		"insert rule $TABLE nat-prerouting tcp dport vmap @ways; insert rule $TABLE nat-prerouting jump { drop; }"},
}

var servingGeneration = regexp.MustCompile(`jump services\.(\d+)`)

func currentGeneration(r *lab.Rig) string {
	r.Helper()
	return servingGeneration.FindStringSubmatch(r.Node.NFTListing())[1]
}

func TestOutsideEditsAreRepaired(t *testing.T) {
	t.Parallel()
	for i, damage := range damages {
		t.Run(damage.name, func(t *testing.T) {
			r, f := lab.NewRig(t), lab.Families[i%2]
			s := lab.NewService(1, r.A)
			s.SourceRanges = lab.ClusterCIDR.Strings() // so that the set of restricted addresses is in use
			r.TrackConnections()
			r.Apply(s)
			r.Start(lab.NFTablesMode)
			intact, to := r.Node.Ruleset(), s.ClusterIP.At(f, lab.ServicePort)
			script := strings.NewReplacer(
				"$TABLE", [...]string{"ip", "ip6"}[f]+" kube-proxy", "$GEN", currentGeneration(r), "$VIP", to.Addr().String(),
				"$OTHER:8080", r.B.IP.At(f, lab.PodPort).String(),
			).Replace(damage.script)

			var pinned *lab.Pinned
			r.Frozen(func() {
				r.Node.NFT(script)
				pinned = r.Client.Pin(to)
				if pinned.Last().Pod == "a" {
					t.Fatal("the edit did no harm")
				}
			})
			pinned.AwaitPod("a")
			r.WantPod(r.Client, r.Frontends(s), "a")
			r.AwaitRuleset(intact)
			r.AwaitMetric(1, lab.RepairsMetric, `reason="foreign_write"`)
			r.WantLoggedOnce(`reason="foreign_write" process="nft"`)
			r.WantQuietLog()
		})
	}
}

func TestEditsDuringRepairsAreRepairedToo(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A)
	r.Apply(append(manyServices(100, 10), s)...)
	r.Start(lab.NFTablesMode)
	intact := r.Node.Ruleset()

	kernel := dialKernel(r)
	for i := range 40 {
		kernel.FlushRuleset()
		r.Must(kernel.Flush())
		time.Sleep(time.Duration(i) * time.Millisecond) // to meet each stage of a load
	}
	r.AwaitPod(r.Client, r.Frontends(s), "a")
	r.AwaitRuleset(intact)
	r.AwaitMetric(0, lab.ProblemsMetric)
}

func dialKernel(r *lab.Rig) *nftables.Conn {
	r.Helper()
	kernel, err := nftables.New(nftables.WithNetNSFd(r.Node.NS.Fd()))
	r.Must(err)
	return kernel
}

// manyServices returns Services whose endpoints do not exist.
func manyServices(n, endpointsEach int) (services []lab.Service) {
	for i := range n {
		s := lab.Service{Name: fmt.Sprint("many-", i), ClusterIP: lab.ClusterIP(1000 + i)}
		s.Endpoints = lab.AbsentEndpoints(endpointsEach)
		services = append(services, s)
	}
	return services
}

func TestOtherTablesAndIdleTimeCauseNoWrite(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A)
	r.Apply(s)
	r.Start("--iptables-sync-period=200ms")
	const syncs, written = "kubeproxy_sync_proxy_rules_duration_seconds_count", "nftproxy_elements_written_total"
	before, generation := r.Proxy.Metrics(), currentGeneration(r)

	r.Must(commitToOtherTables(t.Context(), dialKernel(r), 200))

	after := r.Proxy.Metrics()
	for _, name := range []string{syncs, written, lab.RepairsMetric} {
		if after.Sum(name) != before.Sum(name) {
			t.Errorf("%s went from %v to %v", name, before.Sum(name), after.Sum(name))
		}
	}
	if now := currentGeneration(r); now != generation {
		t.Errorf("the rules were rewritten: generation %s, then %s", generation, now)
	}
	r.Must(r.Health(http.StatusOK, http.StatusOK, http.StatusOK))
}

// commitToOtherTables commits 100 times a second, as a busy CNI plugin does.
func commitToOtherTables(ctx context.Context, kernel *nftables.Conn, commits int) error {
	tables := []*nftables.Table{
		{Family: nftables.TableFamilyIPv4, Name: "filter"},
		{Family: nftables.TableFamilyIPv6, Name: "nftproxy-not"},
		{Family: nftables.TableFamilyINet, Name: "nftproxy"},
	}
	tick := time.Tick(time.Second / 100)
	for i := 0; i < commits && ctx.Err() == nil; i++ {
		<-tick
		kernel.AddChain(&nftables.Chain{Table: kernel.AddTable(tables[i%len(tables)]), Name: fmt.Sprint("chain-", i)})
		if err := kernel.Flush(); err != nil {
			return err
		}
	}
	return nil
}

func TestLoadsSucceedBesideABusyNeighbour(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A)
	r.Apply(append(manyServices(500, 10), s)...)
	ctx, stop := context.WithCancel(t.Context())
	kernel, neighbour := dialKernel(r), make(chan error, 1)
	go func() { neighbour <- commitToOtherTables(ctx, kernel, 6000) }()
	r.Start()

	flusher := dialKernel(r)
	flusher.FlushChain(&nftables.Chain{Table: &nftables.Table{Family: nftables.TableFamilyIPv4, Name: "nftproxy"}, Name: "nat-prerouting"})
	r.Must(flusher.Flush())
	r.AwaitPod(r.Client, r.Frontends(s), "a")
	s.Endpoints = lab.Endpoints(r.B)
	r.Apply(s)
	r.AwaitPod(r.Client, r.Frontends(s), "b")

	stop()
	r.Must(<-neighbour)
	r.AwaitMetric(1, lab.RepairsMetric)
	r.AwaitMetric(2, lab.FullSyncsMetric, `ip_family="IPv4"`)
	r.WantQuietLog()
}

// A table with the flag owner refuses all other writers while its owner lives,
// and goes with it, unannounced.
func TestFailedSyncsAreRetriedAndShowInHealth(t *testing.T) {
	lab.NeedOwnedTables(t)
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A)
	r.Apply(s)
	r.Start("--iptables-sync-period=500ms")

	nft := exec.Command(lab.Tool(t, "nft"), "--interactive")
	commands, err := nft.StdinPipe()
	r.Must(err)
	owner := r.Node.Start("nft", nft)
	_, err = io.WriteString(commands, "delete table ip6 nftproxy; add table ip6 nftproxy { flags owner; }\n")
	r.Must(err)

	r.AwaitMetricAbove(2, "kubeproxy_sync_proxy_rules_nftables_sync_failures_total", `ip_family="IPv6"`)
	lab.Eventually(t, "health to fail", func() error {
		return r.Health(http.StatusServiceUnavailable, http.StatusServiceUnavailable, http.StatusServiceUnavailable)
	})
	r.WantPod(r.Client, s.ClusterIP.Both(lab.ServicePort)[:1], "a")

	owner.Kill()
	r.AwaitPod(r.Client, r.Frontends(s), "a")
	lab.Eventually(t, "health to recover", func() error { return r.Health(http.StatusOK, http.StatusOK, http.StatusOK) })
}

func TestASecondInstanceWaitsAndThenTakesOver(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A)
	r.Apply(s)
	r.Start()
	intact := r.Node.Ruleset()

	s.Endpoints = lab.Endpoints(r.B)
	second := r.Node.LaunchProxy(lab.NFTProxy, lab.NewFiles(t, s.Objects()...).Flag())
	second.AwaitLog("another nftproxy is running in this network namespace")
	traffic := r.Client.StartTraffic(lab.Probe{Protocol: lab.UDP, To: s.ClusterIP.At(lab.IPv4, lab.ServicePort), Timeout: lab.Patience}, 200, 10_000)
	traffic.AwaitMore(t, 100)
	if report := traffic.Stop(); report.ByPod["a"] != report.Made {
		t.Errorf("while the second instance waits: %v", report)
	}
	r.Must(r.Node.Ruleset().Want(intact))
	r.AwaitMetric(0, lab.RepairsMetric)

	r.Proxy.Signal(syscall.SIGKILL)
	r.Proxy = second
	r.AwaitPod(r.Client, r.Frontends(s), "b")
	second.AwaitReady()
	r.WantLoggedOnce("does not hand over")
}

// The foreign tables use what the proxy has no decoder for.
const foreignTables = `
table inet firewall {
	quota monthly { over 25 mbytes }
	limit slow { rate 400/minute }
	set pairs { type ether_addr . ipv4_addr; flags interval; elements = { 02:00:00:00:00:01 . 192.0.2.0/24 }; }
	chain input { type filter hook input priority 5; tcp option maxseg size 1-500 @th,16,16 9 quota name monthly drop; }
}
table ip nat {
	chain services { meta mark set numgen inc mod 2 offset 7; }
}
table inet nftproxy {
	chain nat-prerouting { counter; }
}
`

func TestNoToolsAreNeededAndForeignTablesStay(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A)
	r.Apply(s)
	r.Node.NFT(foreignTables)
	foreign := r.Node.Ruleset()

	r.StartUnder([]string{"env", "-i", "PATH=" + t.TempDir()})
	r.WantPod(r.Outside, r.Frontends(s), "a")
	s.Endpoints = lab.Endpoints(r.B)
	r.Apply(s)
	r.Node.NFT("delete table ip nftproxy")
	r.AwaitPod(r.Outside, r.Frontends(s), "b")

	r.Proxy.Stop()
	now := r.Node.Ruleset()
	for _, line := range foreign {
		if !slices.Contains(now, line) {
			t.Errorf("another program's tables no longer have %s", line)
		}
	}
	r.Must(now.Matching(`"inet"`).Want(foreign.Matching(`"inet"`)))
}
