package xtables

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/mdlayher/netlink"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

const (
	dropBoth = ":INPUT DROP\n:FORWARD DROP\n"

	opened = `
-N KUBE-FORWARD
-N KUBE-NODEPORTS
-A INPUT -m comment --comment "kubernetes health check service ports" -j KUBE-NODEPORTS
-A FORWARD -m comment --comment "kubernetes forwarding rules" -j KUBE-FORWARD
-A KUBE-FORWARD -m mark --mark 0x4000/0x4000 -m comment --comment "nftproxy: Service traffic marked 0x4000" -j ACCEPT
-A KUBE-FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -m comment --comment "nftproxy: established connections" -j ACCEPT
-A KUBE-NODEPORTS -p tcp -m tcp --dport 31000 -m comment --comment "nftproxy: health check node port 31000" -j ACCEPT`
)

func everything(ports ...uint16) Accept {
	return Accept{Families: model.PerFamily[bool]{true, true}, Mark: 0x4000, HealthPorts: model.PerFamily[[]uint16]{ports, ports}}
}

func apply(want Accept) error {
	a := NewAcceptor()
	a.Set(want)
	return a.Sync()
}

func TestOpenFirewallIsLeftAlone(t *testing.T) {
	fresh(t)
	wantNoCommit(t, func() error { return apply(everything(31000)) })

	iptables(t, "-A FORWARD -s 192.0.2.1 -j DROP")
	iptables(t, "-A INPUT -m conntrack --ctstate INVALID -j REJECT")
	wantNoCommit(t, func() error { return apply(everything(31000)) })
	if closed, err := ClosedHooks(); len(closed) > 0 || err != nil {
		t.Errorf("ClosedHooks() = %v, %v; want none", closed, err)
	}
}

func TestRulesAreListedAndRemoved(t *testing.T) {
	removers := map[string]func() error{
		"cleanup":          Cleanup,
		"no longer wanted": func() error { return apply(Accept{}) },
		"policy opened": func() error {
			for _, family := range model.Families {
				restore(t, family, filterTable, ":INPUT ACCEPT\n:FORWARD ACCEPT")
			}
			return apply(everything(31000))
		},
	}
	for name, remove := range removers {
		t.Run(name, func(t *testing.T) {
			fresh(t)
			for _, family := range model.Families {
				restore(t, family, filterTable, dropBoth)
			}
			check(t, apply(everything(31000, 31000)))
			for _, family := range model.Families {
				wantListing(t, family, filterTable, opened)
			}
			wantNoCommit(t, func() error { return apply(everything(31000)) })
			wantNoCommit(t, NewAcceptor().Sync)

			check(t, remove())
			for _, family := range model.Families {
				wantListing(t, family, filterTable, "")
			}
			wantNoCommit(t, Cleanup)
		})
	}
}

func TestCatchAllRuleCountsAsDropPolicy(t *testing.T) {
	for _, catchAll := range []string{"-j DROP", "-m comment --comment last -j REJECT --reject-with icmp-host-prohibited"} {
		fresh(t)
		iptables(t, "-A FORWARD "+catchAll)
		check(t, apply(everything(31000)))
		if got := listing(t, model.IPv4, filterTable); !strings.Contains(got, "-j KUBE-FORWARD\n-A FORWARD "+catchAll) {
			t.Errorf("no jump ahead of %q:\n%s", catchAll, got)
		}
		want := []Hook{{model.IPv4, "FORWARD", true}}
		if got, err := ClosedHooks(); !slices.Equal(got, want) || err != nil {
			t.Errorf("ClosedHooks() = %v, %v; want %v", got, err, want)
		}
	}
}

func TestSavedRulesLoadAgain(t *testing.T) {
	fresh(t)
	restore(t, model.IPv4, filterTable, dropBoth)
	check(t, apply(everything(31000)))
	byIPTables, byNFT := run(t, "", "iptables-nft-save"), run(t, "", "nft", "list", "ruleset")

	fresh(t)
	run(t, byIPTables, "iptables-nft-restore")
	wantNoCommit(t, func() error { return apply(everything(31000)) })
	wantListing(t, model.IPv4, filterTable, opened)

	// nft loads the conntrack match in a form that iptables cannot list.
	fresh(t)
	run(t, byNFT, "nft", "-f", "-")
	check(t, apply(everything(31000)))
	wantListing(t, model.IPv4, filterTable, opened)
}

func TestChangesAreApplied(t *testing.T) {
	fresh(t)
	restore(t, model.IPv4, filterTable, dropBoth)
	var every []uint16
	for port := uint16(30000); port <= 32767; port++ {
		every = append(every, port)
	}
	before := everything(every...)
	before.Mark = 1 << 31
	check(t, apply(before))
	got := listing(t, model.IPv4, filterTable)
	if n := strings.Count(got, "--dport"); n != len(every) || !strings.Contains(got, "--mark 0x80000000/0x80000000") {
		t.Errorf("%d ports, want %d and the top bit as the mark:\n%.600s", n, len(every), got)
	}

	iptables(t, "-I KUBE-NODEPORTS -j DROP")
	check(t, apply(everything(31000)))
	lines := func(s string) []string { return slices.Sorted(strings.SplitSeq(strings.TrimSpace(s), "\n")) }
	if got := listing(t, model.IPv4, filterTable); !slices.Equal(lines(got), lines(opened)) {
		t.Errorf("got\n%.2000s\nwant, in any order:%s", got, opened)
	}
}

func TestChainThatOthersJumpToIsOnlyEmptied(t *testing.T) {
	fresh(t)
	iptables(t, "-P FORWARD DROP")
	check(t, apply(everything()))
	restore(t, model.IPv4, filterTable, ":OTHER -\n-A OTHER -j KUBE-FORWARD")
	check(t, Cleanup())
	wantListing(t, model.IPv4, filterTable, "-N KUBE-FORWARD\n-N OTHER\n-A OTHER -j KUBE-FORWARD")
}

func TestRunFollowsTheFirewall(t *testing.T) {
	fresh(t)
	a := NewAcceptor()
	a.Set(everything(31000))
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan struct{})
	go func() { a.Run(ctx); close(done) }()
	await := func(what string) {
		lab.Eventually(t, what, func() error {
			if got := listing(t, model.IPv4, filterTable); got != strings.TrimSpace(opened) {
				return errors.New(got)
			}
			return nil
		})
	}

	restore(t, model.IPv4, filterTable, dropBoth)
	a.Recheck()
	await("rules after the policy turns to drop")

	iptables(t, "-F")
	for range 10000 {
		a.Recheck()
	}
	await("rules after a flush")

	cancel()
	<-done
	wantListing(t, model.IPv4, filterTable, opened)
}

// A firewall that is reloaded while we plan reuses the handles that we read.
func TestEditSparesRuleWithReusedHandle(t *testing.T) {
	fresh(t)
	iptables(t, "-A FORWARD -m comment --comment old")
	var plans int
	check(t, eachTable([]string{filterTable}, func(table table) error {
		_, err := table.edit(func() (changes []netlink.Message, err error) {
			hook, err := table.chain("FORWARD")
			for _, r := range hook.rules {
				if r.comment == "old" {
					changes = append(changes, table.deleteRule("FORWARD", r))
				}
			}
			if plans++; plans == 1 {
				fresh(t)
				iptables(t, "-A FORWARD -m comment --comment new")
			}
			return changes, err
		})
		return err
	}))
	wantListing(t, model.IPv4, filterTable, "-A FORWARD -m comment --comment new")
}

func TestPacketsPassAClosedFirewall(t *testing.T) {
	l := lab.New(t)
	node := l.AddNode("node")
	pod, client := node.AddPod("pod"), l.AddClient("client", node)
	const health, other = 31000, 31001
	for _, f := range lab.Families {
		node.Serve("node", node.IP.At(f, health), node.IP.At(f, other))
		node.Run(tool[f], "-P", "FORWARD", "DROP")
		node.Run(tool[f], "-P", "INPUT", "DROP")
		node.Run(tool[f], "-A", "INPUT", "-p", "icmpv6", "-j", "ACCEPT")
		node.Run(tool[f], "-t", "mangle", "-A", "PREROUTING", "-p", "tcp", "--syn", "--dport", "8080", "-j", "MARK", "--set-mark", "0x4001")
	}
	check(t, node.NS.Do(func() error { return apply(everything(health)) }))

	for _, f := range lab.Families {
		t.Run(f.String(), func(t *testing.T) {
			t.Parallel()
			client.AwaitPod(lab.TCP, pod.IP.At(f, lab.PodPort), "pod")
			client.AwaitPod(lab.TCP, node.IP.At(f, health), "node")
			check(t, client.Probe(lab.TCP, pod.IP.At(f, lab.OtherPodPort)).Want(lab.Dropped))
			check(t, client.Probe(lab.TCP, node.IP.At(f, other)).Want(lab.Dropped))
		})
	}
}

func BenchmarkCheckThatFindsAllInOrder(b *testing.B) {
	fresh(b)
	restore(b, model.IPv4, filterTable, dropBoth)
	for b.Loop() {
		check(b, apply(everything(31000, 31001, 31002)))
	}
}
