package foreign

import (
	"net/netip"
	"os/exec"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

// load replaces the ruleset through the real tools, and returns its IPv4 base chains.
func load(t *testing.T, script string) (*Reader, []BaseChain) {
	t.Helper()
	if out, err := exec.Command("sh", "-ec", "nft flush ruleset; iptables-legacy -F; iptables-legacy -X; "+script).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
	r := NewReader()
	t.Cleanup(r.Close)
	chains, err := r.BaseChains(model.IPv4)
	if err != nil {
		t.Fatal(err)
	}
	return r, chains
}

func forward(rules, others string) string {
	return "nft 'table inet fw { chain c { type filter hook forward priority 0; " + rules + "; }; " + others + " }'"
}

func TestRulesReadAsTheyWereWritten(t *testing.T) {
	old := lab.Tool(t, "iptables-nft-debian11") // it writes ports as xt matches
	for _, c := range [][2]string{
		{old + " -A FORWARD -p tcp --sport 1:9 ! --dport 80 --syn -j DROP", "th sport 1-9 th dport != 80 [tcp flags] drop"},
		{old + " -t raw -A OUTPUT -p udp --dport 53 -j CT --notrack", "th dport 53 NOTRACK"},
		{forward("ip saddr 10.1.0.0/20 ip daddr != 10.2.0.0/16 counter drop", ""),
			"nftables table inet fw, chain c, handle 2 (meta nfproto ipv4 ip saddr 10.1.0.0/20 ip daddr != 10.2.0.0/16 drop)"},
		{forward("ip saddr 10.0.0.1 ip daddr 10.0.0.2 tcp sport 1 tcp dport 2 drop", ""),
			"ip saddr 10.0.0.1 ip daddr 10.0.0.2 meta l4proto tcp th sport 1 th dport 2 drop"},
		{forward("ip ttl 1 drop", ""), "meta nfproto ipv4 [payload]"},
		{"nft 'table ip t { chain c { type filter hook output priority 0; ip ttl 1 drop; }; }'", "([payload]"},
		{forward("ip6 saddr fd00::/8 drop", ""), "ip6 saddr fd00::/8 drop"},
		{forward("ip daddr . tcp dport { 10.0.0.1 . 80, 10.0.0.2 . 81 } drop", ""), "[...] . th dport { ... } drop"},
		{forward("ip6 daddr fd00::1 tcp dport { 80, 443 } reject", ""),
			"ip6 daddr fd00::1 meta l4proto tcp th dport { 80, 443 } reject"},
		{forward(`iifname "cali*" oifname "eth0" udp sport 1-99 drop comment "no DNS"`, ""),
			`iifname "cali*" oifname "eth0" meta l4proto udp th sport 1-99 drop comment "no DNS"`},
		{forward("ct state new,invalid meta mark & 0x10 == 0x10 limit rate 1/second accept", ""),
			"ct state invalid,new meta mark & 0x10 0x10 [limit] accept"},
		{"nft 'table ip t { chain c { type nat hook output priority 0; ip daddr 10.0.0.1 tcp dport 80 dnat to 10.0.0.2:81; }; }'",
			"dnat to 10.0.0.2:81"},
		{"iptables-nft -A FORWARD -d 10.0.0.0/8 -p tcp ! --dport 80 -m conntrack --ctstate NEW -m comment --comment why -j REJECT",
			`iptables-nft table filter, chain FORWARD, rule 1 (`},
		{"iptables-nft -A FORWARD -p tcp ! --dport 80 -m conntrack --ctstate NEW -m comment --comment why -j REJECT",
			`meta l4proto tcp th dport != 80 ct state new REJECT comment "why"`},
		{"iptables-nft -t raw -A OUTPUT -p udp --dport 53 -m addrtype --dst-type LOCAL -j NOTRACK",
			"th dport 53 [-m addrtype] NOTRACK"},
	} {
		r, chains := load(t, c[0])
		rules, err := r.Rules(chains[0].Chain)
		if err != nil || len(rules) != 1 || !strings.Contains(rules[0].String(), c[1]) {
			t.Errorf("%s:\n got %v, %v\nwant %s", c[0], rules, err, c[1])
		}
	}
}

func TestFate(t *testing.T) {
	const usual = `ct state { established, related } accept; iifname "lo" accept; meta l4proto icmp accept; ct state invalid drop; `
	packet := Packet{Protocol: model.TCP, Destination: netip.MustParseAddrPort("10.0.0.1:80"), Translated: true}
	for _, c := range []struct {
		script, stoppedBy string
		exceptions        bool
	}{
		{forward("policy drop", ""), "policy drop", false},
		{forward(usual+"jump zones; reject with icmpx type admin-prohibited", "chain zones { };"), "reject", false},
		{forward(usual+"ct status dnat accept; reject", ""), "", false},
		{forward(usual+`iifname "cni0" jump zone; reject`, "chain zone { accept; };"), "reject", true},
		{forward(usual+`iifname "cni0" jump zone; reject`, "chain zone { drop; };"), "reject", false},
		{forward("jump last", "chain last { drop; };"), "drop", false},
		{forward("jump last", "chain last { ip saddr 10.1.0.0/16 return; drop; };"), "drop", true},
		{forward("goto last; drop", "chain last { };"), "", false},
		{forward("policy drop; ct state vmap { established : accept, invalid : drop }", ""), "policy drop", false},
		{forward("policy drop; ct state vmap { new : accept, invalid : drop }", ""), "", false},
		{forward("ip saddr 10.1.0.0/16 drop; tcp dport 81 drop; ip daddr 10.0.1.0/24 drop; ip6 daddr ::/1 drop", ""),
			"", false},
		{forward("ip daddr 10.0.0.0/23 tcp dport < 1024 drop", ""), "drop", false},
		{"iptables-nft -A FORWARD -m conntrack --ctstate ESTABLISHED -j ACCEPT; iptables-nft -A FORWARD -m conntrack --ctstate NEW -j REJECT",
			"REJECT", false},
		{"iptables-nft -P FORWARD DROP; iptables-nft -A FORWARD -m conntrack --ctstate DNAT -j ACCEPT", "", false},
		{"iptables-legacy -N LAST; iptables-legacy -A LAST -j DROP; iptables-legacy -A FORWARD -i cni0 -j ACCEPT; iptables-legacy -A FORWARD -j LAST",
			"drop", true},
	} {
		r, chains := load(t, c.script)
		fate, err := r.Fate(chains[0], packet)
		stopped := fate.Rule != nil
		if err != nil || stopped != (c.stoppedBy != "") || stopped && (!strings.HasSuffix(fate.Rule.Text, c.stoppedBy) || fate.Exceptions != c.exceptions) {
			t.Errorf("%s:\ngot %v, exceptions %t, %v; want %q, %t",
				c.script, fate.Rule, fate.Exceptions, err, c.stoppedBy, c.exceptions)
		}
	}
}

func TestADormantTableIsLeftOut(t *testing.T) {
	if _, chains := load(t, forward("policy drop", "flags dormant;")); len(chains) != 0 {
		t.Errorf("got %v", chains)
	}
}
