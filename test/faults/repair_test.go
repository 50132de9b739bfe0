package faults

import (
	"context"
	"fmt"
	"io"
	"os/exec"
	"regexp"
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
	{"ruleset flushed", "flush ruleset\n" + cniTable},
	{"table deleted", "delete table $TABLE"},
	{"table flushed", "flush table $TABLE"},
	{"table dormant", "add table $TABLE { flags dormant; }"},
	{"frontend deleted", "delete element $TABLE frontends.$GEN { $VIP . udp . 80, $VIP . tcp . 80 }"},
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

func (r *rig) generation() string {
	r.Helper()
	return servingGeneration.FindStringSubmatch(r.nft("list chain ip kube-proxy nat-output"))[1]
}

func TestOutsideEditsAreRepaired(t *testing.T) {
	t.Parallel()
	for i, damage := range damages {
		t.Run(damage.name, func(t *testing.T) {
			r, f := newRig(t), lab.Families[i%2]
			s := service(1, r.a)
			r.trackConnections()
			r.apply(s)
			r.start(nftablesMode)
			intact, to := r.node.Ruleset(), s.ClusterIP.At(f, port)
			script := strings.NewReplacer(
				"$TABLE", [...]string{"ip", "ip6"}[f]+" kube-proxy", "$GEN", r.generation(), "$VIP", to.Addr().String(),
				"$OTHER:8080", r.b.IP.At(f, lab.PodPort).String(),
			).Replace(damage.script)

			var pinned *lab.Pinned
			r.frozen(func() {
				r.nft(script)
				if pinned = r.client.Pin(to); pinned.Last().Pod == "a" {
					t.Fatal("the edit did no harm")
				}
			})
			pinned.AwaitPod("a")
			r.wantPod(r.client, r.frontends(s), "a")
			r.awaitRuleset(intact)
			r.awaitMetric(1, repairs, `reason="foreign_write"`)
			r.wantLoggedOnce(`reason="foreign_write" process="nft"`)
			r.wantQuietLog()
		})
	}
}

func TestEditsDuringRepairsAreRepairedToo(t *testing.T) {
	r := newRig(t)
	s := service(1, r.a)
	r.apply(append(manyServices(100, 10), s)...)
	r.start(nftablesMode)
	intact := r.node.Ruleset()

	kernel := r.kernel()
	for i := range 40 {
		kernel.FlushRuleset()
		r.must(kernel.Flush())
		time.Sleep(time.Duration(i) * time.Millisecond) // to meet each stage of a load
	}
	r.awaitPod(r.client, r.frontends(s), "a")
	r.awaitRuleset(intact)
	r.awaitMetric(0, problems)
}

func (r *rig) kernel() *nftables.Conn {
	r.Helper()
	kernel, err := nftables.New(nftables.WithNetNSFd(r.node.NS.Fd()))
	r.must(err)
	return kernel
}

// manyServices returns Services whose endpoints do not exist.
func manyServices(n, endpointsEach int) (services []lab.Service) {
	for i := range n {
		s := lab.Service{Name: fmt.Sprint("many-", i), ClusterIP: lab.ClusterIP(1000 + i)}
		s.Endpoints = absentEndpoints(endpointsEach)
		services = append(services, s)
	}
	return services
}

func absentEndpoints(n int) (endpoints []lab.Endpoint) {
	for i := range n {
		endpoints = append(endpoints, lab.Endpoint{IP: lab.ParseIPs("10.128.0.1", "fd00:128::1").Add(i), Node: "elsewhere"})
	}
	return endpoints
}

func TestOtherTablesAndIdleTimeCauseNoWrite(t *testing.T) {
	r := newRig(t)
	s := service(1, r.a)
	r.apply(s)
	r.start("--iptables-sync-period=200ms")
	const syncs, written = "kubeproxy_sync_proxy_rules_duration_seconds_count", "nftproxy_elements_written_total"
	before, generation := r.proxy.Metrics(), r.generation()

	r.must(commitToOtherTables(t.Context(), r.kernel(), 200))

	after := r.proxy.Metrics()
	for _, name := range []string{syncs, written, repairs} {
		if after.Sum(name) != before.Sum(name) {
			t.Errorf("%s went from %v to %v", name, before.Sum(name), after.Sum(name))
		}
	}
	if now := r.generation(); now != generation {
		t.Errorf("the rules were rewritten: generation %s, then %s", generation, now)
	}
	r.must(r.health(ok, ok, ok))
}

// commitToOtherTables commits 100 times a second, as a busy CNI plugin does.
func commitToOtherTables(ctx context.Context, kernel *nftables.Conn, commits int) error {
	tables := []*nftables.Table{
		{Family: nftables.TableFamilyIPv4, Name: "filter"},
		{Family: nftables.TableFamilyIPv6, Name: "kube-proxy-not"},
		{Family: nftables.TableFamilyINet, Name: "kube-proxy"},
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
	r := newRig(t)
	s := service(1, r.a)
	r.apply(append(manyServices(500, 10), s)...)
	ctx, stop := context.WithCancel(t.Context())
	kernel, neighbour := r.kernel(), make(chan error, 1)
	go func() { neighbour <- commitToOtherTables(ctx, kernel, 6000) }()
	r.start()

	flusher := r.kernel()
	flusher.FlushChain(&nftables.Chain{Table: &nftables.Table{Family: nftables.TableFamilyIPv4, Name: "kube-proxy"}, Name: "nat-prerouting"})
	r.must(flusher.Flush())
	r.awaitPod(r.client, r.frontends(s), "a")
	s.Endpoints = lab.Endpoints(r.b)
	r.apply(s)
	r.awaitPod(r.client, r.frontends(s), "b")

	stop()
	r.must(<-neighbour)
	r.awaitMetric(1, repairs)
	r.awaitMetric(2, fullSyncs, `ip_family="IPv4"`)
	r.wantQuietLog()
}

// A table with the flag owner refuses all other writers while its owner lives,
// and goes with it, unannounced.
func TestFailedSyncsAreRetriedAndShowInHealth(t *testing.T) {
	r := newRig(t)
	s := service(1, r.a)
	r.apply(s)
	r.start("--iptables-sync-period=500ms")

	nft := exec.Command(lab.Tool(t, "nft"), "--interactive")
	commands, err := nft.StdinPipe()
	r.must(err)
	owner := r.node.Start("nft", nft)
	_, err = io.WriteString(commands, "delete table ip6 kube-proxy; add table ip6 kube-proxy { flags owner; }\n")
	r.must(err)

	r.awaitMetricAbove(2, "kubeproxy_sync_proxy_rules_nftables_sync_failures_total", `ip_family="IPv6"`)
	lab.Eventually(t, "health to fail", func() error { return r.health(unavailable, unavailable, unavailable) })
	r.wantPod(r.client, both(s.ClusterIP, port)[:1], "a")

	owner.Kill()
	r.awaitPod(r.client, r.frontends(s), "a")
	lab.Eventually(t, "health to recover", func() error { return r.health(ok, ok, ok) })
}

func TestASecondInstanceWaitsAndThenTakesOver(t *testing.T) {
	r := newRig(t)
	s := service(1, r.a)
	r.apply(s)
	r.start()
	intact := r.node.Ruleset()

	s.Endpoints = lab.Endpoints(r.b)
	second := r.node.LaunchProxy(lab.NFTProxy, lab.NewFiles(t, s.Objects()...).Flag())
	second.AwaitLog("another nftproxy is running in this network namespace")
	traffic := r.client.StartTraffic(lab.Probe{Protocol: lab.UDP, To: s.ClusterIP.At(lab.IPv4, port), Timeout: lab.Patience}, 200, 10_000)
	traffic.AwaitMore(t, 100)
	if report := traffic.Stop(); report.ByPod["a"] != report.Made {
		t.Errorf("while the second instance waits: %v", report)
	}
	r.must(r.node.Ruleset().Want(intact))
	r.awaitMetric(0, repairs)

	r.proxy.Signal(syscall.SIGKILL)
	r.proxy = second
	r.awaitPod(r.client, r.frontends(s), "b")
	second.AwaitReady()
	r.wantLoggedOnce("Waiting")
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
table inet kube-proxy {
	chain nat-prerouting { counter; }
}
`

func TestNoToolsAreNeededAndForeignTablesStay(t *testing.T) {
	r := newRig(t)
	s := service(1, r.a)
	r.apply(s)
	r.nft(foreignTables)
	foreign := r.node.Ruleset()

	r.startUnder([]string{"env", "-i", "PATH=" + t.TempDir()})
	r.wantPod(r.outside, r.frontends(s), "a")
	s.Endpoints = lab.Endpoints(r.b)
	r.apply(s)
	r.nft("delete table ip kube-proxy")
	r.awaitPod(r.outside, r.frontends(s), "b")

	r.proxy.Stop()
	r.nft("delete table ip kube-proxy; delete table ip6 kube-proxy")
	r.must(r.node.Ruleset().Want(foreign))
}
