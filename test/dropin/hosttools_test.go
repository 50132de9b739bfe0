package dropin

import (
	"encoding/json"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

// oldNFT are Debian's builds of nft 0.9.8, 1.0.6 and 1.1.3.
var oldNFT = []string{"nft-debian11", "nft-debian12", "nft-debian13"}

func TestTheHostsNFTListsOurRules(t *testing.T) {
	t.Parallel()
	for name, flags := range map[string][]string{
		"iptables mode": {lab.IPTablesMode},
		"nftables mode": {
			lab.NFTablesMode, "--nodeport-addresses=192.168.0.0/24,fd00::/64,localhost",
			"--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=" + lab.PodInterfacePrefix,
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := lab.NewRig(t, flags...)
			services := everyFeature(r)
			r.Apply(services...)
			r.Start()
			r.Choices(services[:3]...) // for affinity records
			r.Proxy.Stop()             // which may leave one more table
			for _, nft := range oldNFT {
				wantListed(r, nft, services)
			}
		})
	}
}

var declaration = regexp.MustCompile(`(?m)^\s*(table|chain|set|map) .*\{`)

func wantListed(r *lab.Rig, nft string, services []lab.Service) {
	r.Helper()
	list := func(args ...string) string {
		r.Helper()
		got := r.Exec(lab.Tool(r, nft), args...)
		// nft only remarks on the tables of iptables. It complains of what it cannot decode.
		for line := range strings.Lines(got.Stderr) {
			if !strings.Contains(line, "is managed by iptables-nft") {
				r.Errorf("%s %q says %s", nft, args, line)
			}
		}
		if got.Status != 0 {
			r.Fatalf("%s %q: status %d", nft, args, got.Status)
		}
		return got.Stdout
	}
	if tables := list("list", "tables"); !strings.Contains(tables, "table ip6 kube-proxy") {
		r.Errorf("%s lists the tables\n%s", nft, tables)
	}
	text, asJSON := list("list", "ruleset"), list("--json", "list", "ruleset")
	if !json.Valid([]byte(asJSON)) {
		r.Errorf("%s prints invalid JSON", nft)
	}
	want := declaration.FindAllString(r.Node.NFT("list ruleset"), -1)
	if got := declaration.FindAllString(text, -1); !slices.Equal(got, want) {
		r.Errorf("%s lists\n%q, want\n%q", nft, got, want)
	}
	for _, s := range services {
		for _, ip := range s.ClusterIP.Strings() {
			if !strings.Contains(text, ip+" . tcp . 80") || !strings.Contains(asJSON, `"`+ip+`"`) {
				r.Errorf("%s does not list %s", nft, ip)
			}
		}
	}
}
