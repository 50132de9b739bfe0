package xtables

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// leave loads chains of the shape that kube-proxy's iptables mode leaves, with
// three for each Service.
func leave(t testing.TB, family model.Family, services int) {
	t.Helper()
	restore(t, family, mangleTable, ":KUBE-PROXY-CANARY -")
	restore(t, family, filterTable, `
:KUBE-SERVICES -
:KUBE-FORWARD -
:KUBE-NODEPORTS -
-A OUTPUT -m conntrack --ctstate NEW -j KUBE-SERVICES
-A FORWARD -m comment --comment "kubernetes forwarding rules" -j KUBE-FORWARD
-A INPUT -m comment --comment "kubernetes health check service ports" -j KUBE-NODEPORTS
-A KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP
-A KUBE-NODEPORTS -p tcp --dport 32000 -j ACCEPT`)
	restore(t, family, natTable, `
:KUBE-SERVICES -
:KUBE-POSTROUTING -
:KUBE-MARK-MASQ -
-A PREROUTING -j KUBE-SERVICES
-A OUTPUT -j KUBE-SERVICES
-A POSTROUTING -j KUBE-POSTROUTING
-A KUBE-MARK-MASQ -j MARK --or-mark 0x4000
-A KUBE-POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE`)
	var lines strings.Builder
	for i := range services {
		fmt.Fprintf(&lines, `:KUBE-SVC-%[1]d -
:KUBE-SEP-%[1]dA -
:KUBE-SEP-%[1]dB -
-A KUBE-SERVICES -p tcp --dport 80 -j KUBE-SVC-%[1]d
-A KUBE-SVC-%[1]d -m statistic --mode random --probability 0.5 -j KUBE-SEP-%[1]dA
-A KUBE-SVC-%[1]d -j KUBE-SEP-%[1]dB
-A KUBE-SEP-%[1]dA -j KUBE-MARK-MASQ
-A KUBE-SEP-%[1]dB -j KUBE-MARK-MASQ
`, i)
		// Without root, iptables cannot send much at a time.
		if step := max(50, services/10); (i+1)%step == 0 || i+1 == services {
			restore(t, family, natTable, lines.String())
			lines.Reset()
		}
	}
}

func wantFound(t *testing.T, want model.PerFamily[int]) {
	t.Helper()
	if got, err := FindLeftovers(); got != want || err != nil {
		t.Errorf("FindLeftovers() = %v, %v; want %v", got, err, want)
	}
}

func wantNothingLeft(t *testing.T) {
	t.Helper()
	wantNoCommit(t, func() error {
		wantFound(t, model.PerFamily[int]{})
		return RemoveLeftovers(t.Context())
	})
}

func TestOnlyKubeProxysChainsGo(t *testing.T) {
	fresh(t)
	wantNothingLeft(t)
	others := map[string]string{
		mangleTable: ":KUBE-IPTABLES-HINT -\n:KUBE-KUBELET-CANARY -\n:KUBE-SERVICES -",
		filterTable: ":KUBE-FIREWALL -\n:KUBE-SVC-OTHER -\n:KUBE-ROUTER-INPUT -\n-A INPUT -j KUBE-FIREWALL\n-A KUBE-FIREWALL -m mark --mark 1 -j DROP",
		natTable:    ":DOCKER -\n:KUBE-KUBELET-CANARY -\n-A PREROUTING -m comment --comment KUBE-SERVICES -j DOCKER",
	}
	want := make(map[string]string)
	for _, family := range model.Families {
		for table, lines := range others {
			restore(t, family, table, lines)
			want[table] = listing(t, family, table)
		}
	}
	run(t, "table ip other { chain KUBE-SERVICES {}; chain KUBE-SEP-1A {}; }", "nft", "-f", "-")
	wantNothingLeft(t)

	leave(t, model.IPv4, 300)
	leave(t, model.IPv6, 1)
	wantNoCommit(t, func() error { wantFound(t, model.PerFamily[int]{907, 10}); return nil })
	check(t, RemoveLeftovers(t.Context()))
	for _, family := range model.Families {
		for table := range others {
			wantListing(t, family, table, want[table])
		}
	}
	run(t, "", "nft", "list", "chain", "ip", "other", "KUBE-SEP-1A")
	wantNothingLeft(t)
}

func TestOthersJumpsStay(t *testing.T) {
	fresh(t)
	leave(t, model.IPv4, 2)
	restore(t, model.IPv4, natTable, `
:CNI-DN-1 -
-A CNI-DN-1 -j KUBE-MARK-MASQ
-A CNI-DN-1 -j KUBE-SERVICES
-A CNI-DN-1 -j KUBE-SVC-1
-A PREROUTING -p udp -j KUBE-MARK-MASQ`)
	check(t, RemoveLeftovers(t.Context()))
	wantListing(t, model.IPv4, natTable, `
-N CNI-DN-1
-N KUBE-MARK-MASQ
-N KUBE-SERVICES
-N KUBE-SVC-1
-A PREROUTING -p udp -j KUBE-MARK-MASQ
-A CNI-DN-1 -j KUBE-MARK-MASQ
-A CNI-DN-1 -j KUBE-SERVICES
-A CNI-DN-1 -j KUBE-SVC-1
-A KUBE-MARK-MASQ -j MARK --set-xmark 0x4000/0x4000`)
	wantNothingLeft(t)
}

func TestAcceptRulesReplaceKubeProxys(t *testing.T) {
	fresh(t)
	leave(t, model.IPv4, 1)
	restore(t, model.IPv4, filterTable, dropBoth)
	wantNoCommit(t, Cleanup)
	check(t, apply(everything(31000)))
	check(t, RemoveLeftovers(t.Context()))
	wantListing(t, model.IPv4, filterTable, opened)
	wantNothingLeft(t)
}

func TestInterruptedRemovalResumes(t *testing.T) {
	fresh(t)
	leave(t, model.IPv4, 2)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := RemoveLeftovers(ctx); !errors.Is(err, context.Canceled) {
		t.Fatalf("RemoveLeftovers() = %v, want it cancelled", err)
	}
	wantFound(t, model.PerFamily[int]{13, 0})
	check(t, RemoveLeftovers(t.Context()))
	wantListing(t, model.IPv4, natTable, "")
}

func TestBusyNeighbour(t *testing.T) {
	fresh(t)
	leave(t, model.IPv4, 500)
	restore(t, model.IPv4, filterTable, dropBoth)
	run(t, "", "nft", "add", "table", "ip", "other")
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	check(t, err)
	defer conn.Close()

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	var neighbour sync.WaitGroup
	neighbour.Go(func() {
		other := table{conn, model.IPv4, "other"}
		for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
			if err := other.commit(anyGeneration, []netlink.Message{other.addChain("c"), other.deleteChain("c")}); err != nil {
				t.Error(err)
			}
		}
	})
	err = errors.Join(apply(everything(31000)), RemoveLeftovers(t.Context()))
	cancel()
	neighbour.Wait()
	check(t, err)
	wantListing(t, model.IPv4, natTable, "")
	wantListing(t, model.IPv4, filterTable, opened)
}

func BenchmarkRemove30000Chains(b *testing.B) {
	for b.Loop() {
		b.StopTimer()
		leave(b, model.IPv4, 10000)
		b.StartTimer()
		check(b, RemoveLeftovers(b.Context()))
	}
}

func BenchmarkFindNothing(b *testing.B) {
	fresh(b)
	for b.Loop() {
		_, err := FindLeftovers()
		check(b, err)
	}
}

func FuzzDecode(f *testing.F) {
	t := table{name: filterTable}
	for _, r := range []newRule{acceptMark(1), acceptEstablished(), acceptHealthPort(1), jump("x", "y")} {
		f.Add(t.addRule("c", 0, r).Data)
	}
	f.Add(t.addChain("c").Data)
	f.Fuzz(func(t *testing.T, message []byte) {
		original := slices.Clone(message)
		_, _ = decodeGeneration(message)
		_, _ = decodeChain(message)
		r, _ := decodeRule(message)
		if !slices.Equal(message, original) || !strings.Contains(string(message), r.comment) || r.accepts && r.refuses {
			t.Errorf("decoding %x gave %+v", original, r)
		}
	})
}
