package doctor

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// These are the faults that a test cannot give a real kernel, or not safely.
func TestJudge(t *testing.T) {
	both := model.PerFamily[bool]{true, true}
	docker := host.Bridge{Name: "docker0", Addresses: []netip.Addr{netip.MustParseAddr("172.17.0.1")}, Containers: 1}
	forward := Barrier{Forward: true, Managed: true, Accepting: true, PodsPass: true}
	barrier := func(edit func(*Barrier)) func(*Node, *Needs) {
		return func(n *Node, _ *Needs) {
			n.Barriers = []Barrier{forward}
			edit(&n.Barriers[0])
		}
	}
	route := func(prefix string, gateway netip.Addr) func(*Node, *Needs) {
		return func(n *Node, _ *Needs) {
			n.Networks = []host.Network{{Prefix: netip.MustParsePrefix(prefix), Gateway: gateway}}
		}
	}
	lack := func(family model.Family, need ruleset.Need) []ruleset.Lack {
		return []ruleset.Lack{{Module: ruleset.Module{Need: need}, Family: family}}
	}
	router, elsewhere := netip.MustParseAddr("192.168.0.1"), []netip.Prefix{netip.MustParsePrefix("10.9.0.0/24")}
	for name, c := range map[string]struct {
		edit    func(*Node, *Needs)
		level   Level
		message string
	}{
		"healthy": {func(*Node, *Needs) {}, OK, ""},
		"old kernel": {func(n *Node, _ *Needs) {
			n.ReleaseErr = &host.Unfit{Cause: "kernel 4.19 is too old",
				Fix: "upgrade"}
		}, Fail, "kernel 4.19 is too old"},
		"roomy table":     {func(n *Node, _ *Needs) { n.Flows = 749 }, OK, ""},
		"crowded table":   {func(n *Node, _ *Needs) { n.Flows = 750 }, Warn, "750 of 1000"},
		"full table":      {func(n *Node, _ *Needs) { n.Flows = 900 }, Fail, "nearly full"},
		"unlimited table": {func(n *Node, _ *Needs) { n.FlowLimit = 0 }, OK, ""},
		"sysctl to be set": {func(n *Node, _ *Needs) { n.Untuned, n.Daemon = []host.Setting{{Have: 1, Want: 2}}, nil },
			Note, "will set it to 2"},
		"sysctl not set": {func(n *Node, _ *Needs) { n.Untuned = []host.Setting{{Have: 1, Want: 2}} }, Warn, "asks for 2"},
		"no NAT": {func(n *Node, _ *Needs) { n.Lacks = lack(model.IPv4, ruleset.ForFamily) }, Fail,
			"refuses the basic rules"},
		"no NAT in an unused family":        {func(n *Node, _ *Needs) { n.Lacks = lack(model.IPv6, ruleset.ForFamily) }, OK, ""},
		"no fib":                            {func(n *Node, _ *Needs) { n.Lacks = lack(model.IPv4, ruleset.ForAddresses) }, Note, "local address"},
		"a NAT chain at iptables' priority": {func(n *Node, _ *Needs) { n.Ties = []string{"mine"} }, Note, "mine runs before"},
		"no hashing": {func(n *Node, _ *Needs) { n.Lacks = lack(model.IPv4, ruleset.ForHashing) },
			Warn, "refuses source hashing"},
		"unused family": {func(n *Node, _ *Needs) { n.Forwards[model.IPv6] = false }, OK, ""},
		"used family": {func(n *Node, needs *Needs) { n.Forwards[model.IPv6], needs.Families = false, both }, Fail,
			"ipv6.conf.all.forwarding"},
		"IPv6-only node": {func(n *Node, needs *Needs) {
			n.Forwards, n.Addresses = model.PerFamily[bool]{model.IPv6: true}, []netip.Addr{netip.MustParseAddr("fd00::1")}
			needs.Node.IPs = n.Addresses
		}, OK, ""},
		"maybe a pod bridge": {func(n *Node, _ *Needs) { n.Bridges = []host.Bridge{docker} }, Warn, "docker0"},
		"not a pod bridge": {func(n *Node, needs *Needs) {
			n.Bridges, needs.Settings.PodCIDR[model.IPv4] = []host.Bridge{docker}, netip.MustParsePrefix("10.244.0.0/16")
		}, OK, ""},
		"firewall opened":      {barrier(func(*Barrier) {}), OK, ""},
		"firewall not opened":  {barrier(func(b *Barrier) { b.Accepting = false }), Fail, "are missing"},
		"firewall opened late": {barrier(func(b *Barrier) { b.Accepting, b.Shadowed = false, true }), Fail, "too late"},
		"firewall may stop pods": {barrier(func(b *Barrier) { b.PodsPass, b.Exceptions = false, true }), Unknown,
			"cannot tell"},
		"unreadable firewall":   {func(n *Node, _ *Needs) { n.BarriersErr = unix.EPERM }, Unknown, "cannot tell"},
		"old failed inserts":    {func(n *Node, _ *Needs) { n.InsertFailed = 900 }, OK, ""},
		"a failed insert":       {func(n *Node, _ *Needs) { n.InsertsFailing = 1 }, Warn, "insert_failed rose by 1"},
		"failing inserts":       {func(n *Node, _ *Needs) { n.InsertsFailing = 50 }, Fail, "insert_failed rose by 50"},
		"few source ports left": {func(n *Node, _ *Needs) { n.Busiest.Flows = 50000 }, Warn, "running out"},
		"failing syncs":         {func(n *Node, _ *Needs) { n.Daemon.SyncError = "no memory" }, Fail, "no memory"},
		"a mute daemon": {func(n *Node, _ *Needs) { n.Daemon, n.DaemonErr = nil, unix.ETIMEDOUT }, Unknown,
			"timed out"},
		"no API server": {func(_ *Node, needs *Needs) { needs.Node, needs.NodeErr = nil, "timeout" }, Unknown,
			"cannot tell whether there is a Node"},
		"another's Node": {func(_ *Node, needs *Needs) { needs.Node.IPs = []netip.Addr{router} }, Warn,
			"another machine's"},
		"manifests, no Node": {func(_ *Node, needs *Needs) { needs.Node, needs.NeedsNode = nil, false }, OK, ""},
		"ignored pod CIDR": {func(_ *Node, needs *Needs) {
			needs.Settings.PodCIDR[model.IPv4], needs.Node.PodCIDRs = netip.MustParsePrefix("10.244.0.0/16"), elsewhere
		}, OK, ""},
		"route to all Services": {route("10.96.0.0/12", router), OK, ""},
		"route to a ClusterIP":  {route("10.96.0.1/32", router), OK, ""},
		"wider route":           {route("10.0.0.0/8", router), OK, ""},
		"wider link":            {route("10.0.0.0/8", netip.Addr{}), Warn, "overlaps the route to 10.0.0.0/8"},
		"Calico, before a swap": {func(n *Node, _ *Needs) { n.Calico, n.Daemon = true, nil }, OK, ""},
		"Calico, before nftables mode": {func(n *Node, needs *Needs) { n.Calico, n.Daemon, needs.Settings.Gated = true, nil, false },
			Warn, "Calico 3.32"},
		"Calico, afterwards": {func(n *Node, _ *Needs) { n.Calico = true }, OK, ""},
	} {
		node := &Node{
			Daemon: &Daemon{Synced: true}, Families: both, Forwards: both,
			Addresses: []netip.Addr{netip.MustParseAddr("192.168.0.11")}, Flows: 1, FlowLimit: 1000,
		}
		needs := Needs{
			Settings:   &ruleset.Settings{ServiceCIDRs: []netip.Prefix{netip.MustParsePrefix("10.96.0.0/12")}},
			HasObjects: true, NeedsNode: true, Node: &model.Node{IPs: node.Addresses},
			LocalPods: []netip.Addr{netip.MustParseAddr("10.244.1.2")}, ClusterIPs: []netip.Addr{netip.MustParseAddr("10.96.0.1")},
		}
		needs.Settings.Gated = true
		c.edit(node, &needs)
		report := NewReport("", Judge(node, needs))
		got := slices.DeleteFunc(report.Findings, func(f Finding) bool {
			return f.Level == OK || f.Check == "proxy" && f.Level == Note
		})
		switch {
		case report.Fit != (c.level != Fail):
			t.Errorf("%s: fit is %t", name, report.Fit)
		case c.level == OK && len(got) == 0:
		case len(got) != 1 || got[0].Level != c.level || !strings.Contains(got[0].Message, c.message) || got[0].Fix == "":
			t.Errorf("%s: got %+v, want one %s that says %q and has a fix", name, got, c.level, c.message)
		}
	}
}

func TestARefusalNamesItsCause(t *testing.T) {
	for word, want := range map[string]string{
		"masquerade": "modprobe -a nft_masq;", "jhash": "modprobe -a nft_hash;", "log group": "modprobe -a nft_log nfnetlink_log;",
		"counter": "modprobe -a nft_counter;", "fib ": "none:", "iptables": "xt_connmark",
		"delete @": "a newer kernel", // Linux 4.18 has the module, but not this operation of it
	} {
		refuse := func(text string) error {
			if strings.Contains(text, word) {
				return unix.ENOENT
			}
			return nil
		}
		trial := kernelTrial{
			nftables: func(d *rule.Delta) error {
				var text strings.Builder
				return cmp.Or(rule.Print(&text, d, 1), refuse(text.String()))
			},
			iptables: func(model.Family) error { return refuse("iptables") },
		}
		settings, ipv4 := ruleset.Settings{Behavior: model.Behavior{Gated: true}}, model.PerFamily[bool]{model.IPv4: true}
		var f findings
		examination{&Node{Lacks: trial.lacks(settings, ipv4)}, Needs{Families: ipv4}}.features(&f)
		if len(f.list) != 1 || !strings.Contains(f.list[0].Fix, want) {
			t.Errorf("a kernel without %q: got %+v, want %s", word, f.list, want)
		}
	}
}
