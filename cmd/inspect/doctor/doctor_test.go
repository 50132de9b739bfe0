package doctor

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// These are the faults that a test cannot give a real kernel, or not safely.
func TestJudge(t *testing.T) {
	both := model.PerFamily[bool]{true, true}
	docker := host.Bridge{Name: "docker0", Addresses: []netip.Addr{netip.MustParseAddr("172.17.0.1")}, Containers: 1}
	forward := Barrier{Families: []model.Family{model.IPv4}, Forward: true, Managed: true}
	for name, c := range map[string]struct {
		edit    func(*Node, *Needs)
		level   Level
		message string
	}{
		"healthy":          {func(*Node, *Needs) {}, OK, ""},
		"old kernel":       {func(n *Node, _ *Needs) { n.ReleaseErr = errors.New("kernel 4.19 is too old: upgrade it") }, Fail, "kernel 4.19 is too old"},
		"roomy table":      {func(n *Node, _ *Needs) { n.Flows = 749 }, OK, ""},
		"crowded table":    {func(n *Node, _ *Needs) { n.Flows = 750 }, Warn, "750 of 1000"},
		"full table":       {func(n *Node, _ *Needs) { n.Flows = 900 }, Fail, "nearly full"},
		"unlimited table":  {func(n *Node, _ *Needs) { n.FlowLimit = 0 }, OK, ""},
		"sysctl to be set": {func(n *Node, _ *Needs) { n.Untuned = []host.Setting{{Have: 1, Want: 2}} }, Note, "will set it to 2"},
		"sysctl not set":   {func(n *Node, _ *Needs) { n.Untuned, n.DaemonRuns = []host.Setting{{Have: 1, Want: 2}}, true }, Warn, "asks for 2"},
		"no NAT":           {func(n *Node, _ *Needs) { n.Refusals = []Refusal{{Feature: "NAT", Essential: true}} }, Fail, "refuses NAT"},
		"no hashing":       {func(n *Node, _ *Needs) { n.Refusals = []Refusal{{Feature: "hashing"}} }, Warn, "refuses hashing"},
		"unused family":    {func(n *Node, _ *Needs) { n.Forwards[model.IPv6] = false }, OK, ""},
		"used family":      {func(n *Node, needs *Needs) { n.Forwards[model.IPv6], needs.Families = false, both }, Fail, "ipv6.conf.all.forwarding"},
		"IPv6-only node": {func(n *Node, _ *Needs) {
			n.Forwards, n.Addresses = model.PerFamily[bool]{model.IPv6: true}, []netip.Addr{netip.MustParseAddr("fd00::1")}
		}, OK, ""},
		"maybe a pod bridge": {func(n *Node, _ *Needs) { n.Bridges = []host.Bridge{docker} }, Warn, "docker0"},
		"not a pod bridge": {func(n *Node, needs *Needs) {
			n.Bridges, needs.Settings.PodCIDR[model.IPv4] = []host.Bridge{docker}, netip.MustParsePrefix("10.244.0.0/16")
		}, OK, ""},
		"firewall to be opened": {func(n *Node, _ *Needs) { n.Barriers = []Barrier{forward} }, OK, ""},
		"firewall not opened":   {func(n *Node, _ *Needs) { n.Barriers, n.DaemonRuns = []Barrier{forward}, true }, Warn, "accept rules are missing"},
		"firewall with rules":   {func(n *Node, needs *Needs) { n.Barriers, needs.Mode = []Barrier{forward}, options.ModeNFTables }, Warn, "its own rules must accept"},
	} {
		node := &Node{Families: both, Forwards: both, Addresses: []netip.Addr{netip.MustParseAddr("192.168.0.11")}, Flows: 1, FlowLimit: 1000}
		needs := Needs{Mode: options.ModeIPTables, Settings: new(ruleset.Settings)}
		c.edit(node, &needs)
		report := NewReport("", Judge(node, needs))
		got := slices.DeleteFunc(report.Findings, func(f Finding) bool { return f.Level == OK })
		switch {
		case report.Fit != (c.level != Fail):
			t.Errorf("%s: fit is %t", name, report.Fit)
		case c.level == OK && len(got) == 0:
		case len(got) != 1 || got[0].Level != c.level || !strings.Contains(got[0].Message, c.message) || got[0].Fix == "":
			t.Errorf("%s: got %+v, want one %s that says %q and has a fix", name, got, c.level, c.message)
		}
	}
}

func TestARefusalNamesItsFeature(t *testing.T) {
	for word, want := range map[string]string{"dnat": "the basic rules", "update @": "session affinity", "jhash": "source hashing", "@count-forwarded": "connection counters"} {
		refusals, err := tryFeatures(func(d *rule.Delta) error {
			var text strings.Builder
			if err := rule.Write(&text, d, 1); err != nil || !strings.Contains(text.String(), word) {
				return err
			}
			return unix.ENOENT
		}, model.PerFamily[bool]{true, true})
		if err != nil || len(refusals) != 1 || refusals[0].Feature != want {
			t.Errorf("a kernel without %q: got %+v, %v; want %s", word, refusals, err, want)
		}
	}
}
