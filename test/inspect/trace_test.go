package inspect

import (
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/cmd/inspect/journey"
	"github.com/nftproxy/nftproxy/test/lab"
)

// keepConnecting has a client make connections until the test ends.
func keepConnecting(r *lab.Rig, from *lab.Host, protocol lab.Protocol, to netip.AddrPort) {
	traffic := from.StartTraffic(lab.Probe{Protocol: protocol, To: to}, 10, 1200)
	r.Cleanup(func() { traffic.Stop() })
}

// awaitAnswer runs a command, with no other program on its PATH, until it has the status and says all the texts.
func awaitAnswer(r *lab.Rig, args []string, status int, texts ...string) (got lab.Result) {
	r.Helper()
	if args[0] == "trace" {
		lab.NeedOwnedTables(r.T)
	}
	lab.Eventually(r, fmt.Sprintf("status %d and %q", status, texts), func() error {
		got = r.Exec("env", slices.Concat([]string{"PATH=", lab.NFTProxy.Path(r)}, args)...)
		if got.Status != status || slices.ContainsFunc(texts, func(text string) bool { return !got.Has(text) }) {
			return errors.New(got.String())
		}
		return nil
	})
	r.Log(got)
	return got
}

func tracing(target string, flags ...string) []string {
	return append([]string{"trace", target, "--for=500ms"}, flags...)
}

func foreignChain(kind, hook string, priority int, rule string) string {
	return fmt.Sprintf("table inet other { chain c { type %s hook %s priority %d; %s; }; }", kind, hook, priority, rule)
}

func TestTraceFindsNoFaultWhereThereIsNone(t *testing.T) {
	r := lab.NewRig(t)
	bridged, hostPod := r.Node.AddBridgedPod("bridged"), r.Node.AddHostPod("host")
	s := lab.NewService(1, r.A, bridged, hostPod)
	r.Apply(s)
	r.Start()
	clients := []*lab.Host{r.Client, r.Node.Host, r.Outside, bridged.Host}
	for _, from := range clients {
		for _, to := range slices.Concat(s.ClusterIP.Both(lab.ServicePort), r.Node.IP.Both(s.NodePort())) {
			for _, protocol := range []lab.Protocol{lab.TCP, lab.UDP, lab.SCTP} {
				traffic := from.StartTraffic(lab.Probe{Protocol: protocol, To: to}, 1, 100)
				t.Cleanup(func() { traffic.Stop() })
			}
		}
	}
	r.Node.NFT(foreignChain("filter", "prerouting", -600, "meta nftrace set 1")) // somebody else's trace
	got := awaitAnswer(r, []string{"trace", s.Name, "--for=3s", "-o", "json"}, 0)
	if report := lab.Decode[journey.Report](got); len(report.Paths) < 10 {
		t.Errorf("want many paths: %v", got)
	}
}

func TestTraceNamesWhatStopsAConnection(t *testing.T) {
	lab.NeedOwnedTables(t)
	t.Parallel()
	nft := func(script string) func(*lab.Rig) { return func(r *lab.Rig) { r.Node.NFT(script) } }
	shell := func(line string) func(*lab.Rig) { return func(r *lab.Rig) { r.Node.Run("sh", "-ec", line) } }
	fromNode := func(r *lab.Rig) *lab.Host { return r.Node.Host }
	for name, c := range map[string]struct {
		fault  func(*lab.Rig)
		from   func(*lab.Rig) *lab.Host
		family lab.Family
		want   []string
	}{
		"a chain's policy": {fault: nft(foreignChain("filter", "forward", 5, "policy drop")), family: lab.IPv6,
			want: []string{"DROPPED", "nftproxy chose [fd00:244:1::2]:8080",
				"nftables table inet other, chain c (policy drop)"}},
		"iptables-nft": {fault: shell("iptables-nft -N GUARD; iptables-nft -A FORWARD -j GUARD; iptables-nft -A GUARD -p udp -j DROP; " +
			"iptables-nft -A GUARD -p tcp --dport 8080 -m comment --comment closed -j REJECT"),
			want: []string{"rejected by iptables-nft table filter, chain GUARD, rule 2 (", `th dport 8080 REJECT comment "closed"`, "iptables-nft -t filter -L GUARD"}},
		"legacy iptables": {fault: shell("iptables-legacy -w -A FORWARD -p tcp -j DROP"),
			want: []string{"DROPPED", "the likely cause is iptables-legacy table filter, chain FORWARD"}},
		"a queue": {fault: shell("iptables-nft -A FORWARD -p tcp -j NFQUEUE --queue-num 7"),
			want: []string{"handed to another program", "NFQUEUE"}},
		"a reply, before conntrack": {fault: nft(foreignChain("filter", "prerouting", -300, "tcp sport 8080 drop")),
			want: []string{"REPLY-DROPPED", "th sport 8080 drop"}},
		"notrack": {fault: shell("ip addr add 10.96.1.1/32 dev lo; iptables-nft -t raw -A PREROUTING -d 10.96.1.1 -j NOTRACK"),
			want: []string{"DIVERTED", "hidden from conntrack", "iptables-nft table raw, chain PREROUTING, rule 1"}},
		"a blackhole": {fault: shell("ip route replace blackhole 10.244.1.2/32"),
			want: []string{"NO-ROUTE", "no route to 10.244.1.2 (a blackhole route covers it)"}},
		"a blackhole, for the node": {fault: shell("ip route replace blackhole 10.244.1.2/32"), from: fromNode,
			want: []string{"NO-ROUTE", "no route to 10.244.1.2"}},
		"no forwarding": {fault: shell("echo 0 > /proc/sys/net/ipv4/ip_forward"), want: []string{"does not forward IPv4"}},
		"the pod's firewall": {fault: func(r *lab.Rig) {
			r.A.NFT(foreignChain("filter", "input", 0, "tcp dport 8080 reject with icmpx admin-prohibited"))
		},
			family: lab.IPv6, want: []string{"REJECTED", "by a firewall or network policy on the endpoint itself"}},
		"our own rule": {fault: func(r *lab.Rig) {
			s := lab.NewService(1)
			s.Endpoints = []lab.Endpoint{r.A.Endpoint().In(lab.NotReady)}
			r.Apply(s)
		}, want: []string{"DROPPED", "stopped by nftproxy: every connection is rejected", "conditions.ready is false"}},
	} {
		t.Run(name, func(t *testing.T) {
			r := lab.NewRig(t, lab.NFTablesMode)
			s := lab.NewService(1, r.A)
			r.Apply(s)
			r.Start()
			c.fault(r)
			from := r.Client
			if c.from != nil {
				from = c.from(r)
			}
			keepConnecting(r, from, lab.TCP, s.ClusterIP.At(c.family, lab.ServicePort))
			awaitAnswer(r, tracing(s.Name), badNews, c.want...).WantNo("ANSWERED")
		})
	}
}

func TestTraceKeepsToItsClientsAndItsRate(t *testing.T) {
	lab.NeedOwnedTables(t)
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A)
	r.Apply(s)
	r.Start()
	to := s.ClusterIP.At(lab.IPv4, lab.ServicePort)
	keepConnecting(r, r.Outside, lab.TCP, to)
	busy := r.Client.StartSerialTraffic(lab.Probe{To: to}, 200, 20000)
	defer busy.Stop()

	client := r.Client.IP[lab.IPv4]
	lab.Eventually(t, "a sample of one client's connections", func() error {
		before := busy.Made()
		got := r.Command("trace", to.String(), "--for=2s", "--from", client.String()+",fd00::9", "-o", "json")
		p := lab.Decode[journey.Report](got).Paths
		const limit = 20 + 3*20 // a burst, and a second's leeway
		if made := busy.Made() - before; len(p) != 1 || p[0].Client != client || p[0].Count > limit || made < 2*limit {
			return fmt.Errorf("of %d connections: %v", made, got)
		}
		return nil
	})
	r.Command(tracing(s.Name, "--from", "192.0.2.1")...).Want(badNews, "No new connection")
	r.Command("trace", s.Name, "--for=1h").Want(1, "at most 10m")
	r.Command("trace", "default/absent").Want(1, "no address to trace")
}

func TestAKilledTraceLeavesNothing(t *testing.T) {
	lab.NeedOwnedTables(t)
	r := lab.NewRig(t)
	r.Apply(lab.NewService(1, r.A))
	r.Start(lab.NFTablesMode)
	before := r.Node.NFTListing()
	p := r.Node.Start("trace", exec.Command(lab.NFTProxy.Path(t), "trace", "service-1", "--for=1m"))
	p.Await(lab.Patience, func() error {
		if !strings.Contains(r.Node.NFTListing(), "nftrace set 1") {
			return errors.New("no trace rule")
		}
		return nil
	})
	r.Node.Run(lab.Tool(t, "nft-debian11"), "list", "ruleset") // the host's own tool must still work
	p.Kill()
	if after := r.Node.NFTListing(); after != before {
		t.Errorf("the ruleset was\n%s\nand is\n%s", before, after)
	}
	r.Command("status").Want(0, "repairs none")
}
