package migrate

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
	"github.com/nftproxy/nftproxy/test/lab"
)

// othersRules has names that are close to kube-proxy's, or its very names in another table.
const othersRules = `*mangle
:KUBE-IPTABLES-HINT -
:KUBE-SERVICES -
COMMIT
*filter
:KUBE-FIREWALL -
:KUBE-FORWARD -
:KUBE-SVC-OTHER -
-A INPUT -j KUBE-FIREWALL
-A FORWARD -j KUBE-FORWARD
-A KUBE-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT
COMMIT
*nat
:DOCKER -
:KUBE-KUBELET-CANARY -
:KUBE-MARK-MASQ -
-A PREROUTING -m comment --comment KUBE-SERVICES -j DOCKER
-A KUBE-MARK-MASQ -j MARK --or-mark 0x4000
COMMIT
`

// leave loads chains of the shape that iptables mode leaves: four, and two for each Service.
func leave(node *lab.Node, backend lab.Backend, services int) {
	node.Restore(backend, `*mangle
:KUBE-PROXY-CANARY -
COMMIT
*filter
:KUBE-SERVICES -
-A OUTPUT -m conntrack --ctstate NEW -j KUBE-SERVICES
COMMIT
*nat
:KUBE-SERVICES -
:KUBE-POSTROUTING -
-A PREROUTING -j KUBE-SERVICES
-A OUTPUT -j KUBE-SERVICES
-A POSTROUTING -j KUBE-POSTROUTING
-A KUBE-POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE
COMMIT
`)
	var rules strings.Builder
	for i := range services {
		fmt.Fprintf(&rules, `:KUBE-SVC-%[1]d -
:KUBE-SEP-%[1]d -
-A KUBE-SERVICES -p tcp --dport 80 -j KUBE-SVC-%[1]d
-A KUBE-SVC-%[1]d -j KUBE-SEP-%[1]d
-A KUBE-SEP-%[1]d -j KUBE-MARK-MASQ
`, i)
		if (i+1)%max(100, services/5) == 0 || i+1 == services { // without root, iptables cannot send much at a time
			node.Restore(backend, "*nat\n"+rules.String()+"COMMIT\n")
			rules.Reset()
		}
	}
}

func eachBackend(t *testing.T, test func(*testing.T, *lab.Node, lab.Backend)) {
	for _, backend := range lab.Backends {
		t.Run(string(backend), func(t *testing.T) {
			node := lab.New(t).AddNode("node")
			node.Restore(backend, othersRules)
			test(t, node, backend)
		})
	}
}

func wantFound(t *testing.T, node *lab.Node, exclude []netip.Prefix, want ...string) {
	t.Helper()
	lab.Must(t, node.NS.Do(func() error {
		got, err := Find(exclude, false)
		if !slices.Equal(got, want) {
			t.Errorf("found %q, want %q", got, want)
		}
		return err
	}))
}

// takeOver does what the daemon does in nftables mode, where the firewall worker comes first.
func takeOver(ctx context.Context, exclude []netip.Prefix, families ...model.Family) error {
	s := Successor{Exclude: exclude, Mark: 0x4000, Binds: func(netip.Addr) bool { return false }}
	var conn iptables.Conn
	defer conn.Close()
	for _, family := range families {
		s.Families[family] = true
		for _, backend := range iptables.Backends {
			for _, name := range []string{firewall.GateChain, firewall.MasqueradeChain} {
				chain := iptables.OwnedChain{Name: name, Hooks: iptables.Builtins[:]}
				id := iptables.ID{Backend: backend, Family: family, Name: iptables.NAT}
				if _, err := conn.Edit(ctx, id, chain.Chains(), chain.Remove); err != nil {
					return err
				}
			}
		}
	}
	return s.takeOver(ctx)
}

func takeOverAll(t *testing.T, node *lab.Node, exclude []netip.Prefix) {
	t.Helper()
	lab.Must(t, node.NS.Do(func() error { return takeOver(t.Context(), exclude, model.Families[:]...) }))
	wantFound(t, node, exclude)
}

func TestOnlyKubeProxysChainsGo(t *testing.T) {
	eachBackend(t, func(t *testing.T, node *lab.Node, backend lab.Backend) {
		wantServing := func(want bool) {
			lab.Must(t, node.NS.Do(func() error {
				var conn iptables.Conn
				defer conn.Close()
				traces, err := ReadFootprint(&conn, model.IPv4)
				if traces.Serving != want {
					t.Errorf("the traces are %+v, want Serving to be %v", traces, want)
				}
				return err
			}))
		}
		before := node.IPTables(backend)
		wantFound(t, node, nil)
		wantServing(false)

		leave(node, backend, 400)
		chains := "802 iptables-" + string(backend) + " chains"
		wantFound(t, node, nil, chains+" (IPv4)", chains+" (IPv6)")
		wantServing(true)

		takeOverAll(t, node, nil)
		wantServing(false)
		if diff := cmp.Diff(before, node.IPTables(backend)); diff != "" {
			t.Errorf("rules (-want +got):\n%s", diff)
		}
	})
}

func TestAFamilyThatIsNotServedKeepsKubeProxysChains(t *testing.T) {
	eachBackend(t, func(t *testing.T, node *lab.Node, backend lab.Backend) {
		leave(node, backend, 2)
		want := lab.Ruleset(node.IPTables(backend)).Matching("IPv6 ")
		lab.Must(t, node.NS.Do(func() error { return takeOver(t.Context(), nil, model.IPv4) }))
		wantFound(t, node, nil, "6 iptables-"+string(backend)+" chains (IPv6)")
		lab.Must(t, lab.Ruleset(node.IPTables(backend)).Matching("IPv6 ").Want(want))
	})
}

func TestChainsThatOthersJumpToAreEmptied(t *testing.T) {
	eachBackend(t, func(t *testing.T, node *lab.Node, backend lab.Backend) {
		const jumps = "*nat\n-A DOCKER -j KUBE-SERVICES\n-A DOCKER -j KUBE-SVC-1\nCOMMIT\n"
		other := lab.New(t).AddNode("other")
		other.Restore(backend, othersRules+"*nat\n:KUBE-SERVICES -\n:KUBE-SVC-1 -\nCOMMIT\n"+jumps)

		leave(node, backend, 2)
		node.Restore(backend, jumps)
		takeOverAll(t, node, nil)
		if diff := cmp.Diff(other.IPTables(backend), node.IPTables(backend)); diff != "" {
			t.Errorf("rules (-want +got):\n%s", diff)
		}
	})
}

// expiring is a context that ends after it has been asked a number of times.
type expiring struct {
	context.Context
	left int
}

func (c *expiring) Err() error {
	c.left--
	if c.left < 0 {
		return context.Canceled
	}
	return nil
}

func TestInterruptedRemovalResumes(t *testing.T) {
	node := lab.New(t).AddNode("node")
	node.Restore(lab.IPTablesNFT, othersRules)
	before := node.IPTables(lab.IPTablesNFT)
	for commits := range 4 {
		leave(node, lab.IPTablesNFT, 2)
		err := node.NS.Do(func() error { return takeOver(&expiring{t.Context(), commits}, nil, model.Families[:]...) })
		if !errors.Is(err, context.Canceled) {
			t.Fatalf("after %d commits, got %v", commits, err)
		}
		takeOverAll(t, node, nil)
		if diff := cmp.Diff(before, node.IPTables(lab.IPTablesNFT)); diff != "" {
			t.Errorf("interrupted after %d commits (-want +got):\n%s", commits, diff)
		}
	}
}

func TestIPVSModesDeviceAndSetsGo(t *testing.T) {
	node := lab.New(t).AddNode("node")
	node.Run("ip", "link", "add", "kube-ipvs0", "type", "bridge")
	node.Feed(`create KUBE-CLUSTER-IP hash:ip,port
add KUBE-CLUSTER-IP 10.96.0.10,udp:53
create KUBE-6-EXTERNAL-IP hash:ip,port family inet6
add KUBE-6-EXTERNAL-IP fd00::1,sctp:9
create KUBE-6-NODE-PORT-TCP bitmap:port range 0-65535
add KUBE-6-NODE-PORT-TCP 30080
create KUBE-6-LOAD-BALANCER-SOURCE-CID hash:ip,port,net family inet6
create KUBE-DST-OTHER hash:ip
`, "ipset", "restore")
	node.Restore(lab.IPTablesNFT, `*filter
:KUBE-IPVS-FILTER -
-A INPUT -j KUBE-IPVS-FILTER
-A KUBE-IPVS-FILTER -m set --match-set KUBE-CLUSTER-IP dst,dst -j RETURN
COMMIT
`, lab.IPv4)
	lab.Must(t, node.NS.Do(func() error {
		_, frontends, err := findIPSets()
		var got []string
		for f := range frontends {
			got = append(got, f.String())
		}
		slices.Sort(got)
		if want := []string{"10.96.0.10:53/UDP", "[::]:30080/TCP", "[fd00::1]:9/SCTP"}; !slices.Equal(got, want) {
			t.Errorf("the sets list %v, want %v", got, want)
		}
		return err
	}))

	wantFound(t, node, nil, "1 iptables-nft chain (IPv4)", "device kube-ipvs0", "4 ipsets")
	takeOverAll(t, node, nil)
	if got := node.Run("ipset", "list", "-name"); got != "KUBE-DST-OTHER\n" {
		t.Errorf("ipsets: %q, want only the other program's", got)
	}
}

func BenchmarkRemove20000ChainsOfEachFamily(b *testing.B) {
	for _, backend := range lab.Backends {
		b.Run(string(backend), func(b *testing.B) {
			node := lab.New(b).AddNode("node")
			node.Restore(backend, othersRules)
			for b.Loop() {
				b.StopTimer()
				leave(node, backend, 10_000)
				b.StartTimer()
				lab.Must(b, node.NS.Do(func() error { return takeOver(b.Context(), nil, model.Families[:]...) }))
			}
		})
	}
}
