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
	t.Run("every feature", func(t *testing.T) {
		r := lab.NewRig(t, lab.NFTablesMode, "--nodeport-addresses=192.168.0.0/24,fd00::/64,localhost",
			"--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix="+lab.PodInterfacePrefix)
		services := everyFeature(r)
		r.Apply(services...)
		r.Start()
		r.Choices(services[:3]...) // for affinity records
		wantListed(r, services)
	})
	t.Run("iptables mode", func(t *testing.T) {
		r := lab.NewRig(t, lab.IPTablesMode)
		services := smallFeatures(r)[:6]
		r.Apply(services...)
		r.Start().Stop()
		wantListed(r, services)
	})
}

// aboutIPTables matches what nft says of kube-proxy's chains too. It finds the MASQUERADE of only one family.
var aboutIPTables = regexp.MustCompile(`is managed by iptables-nft|XT target MASQUERADE not found`)

func wantListed(r *lab.Rig, services []lab.Service) {
	r.Helper()
	var declarations [][]string
	for _, nft := range oldNFT {
		declarations = append(declarations, declaration.FindAllString(listWith(r, nft, services), -1))
		if got, want := declarations[len(declarations)-1], declarations[0]; len(got) == 0 || !slices.Equal(got, want) {
			r.Errorf("%s lists\n%q, and %s\n%q", nft, got, oldNFT[0], want)
		}
	}
}

var declaration = regexp.MustCompile(`(?m)^\s*(table|chain|set|map) .*\{`)

func listWith(r *lab.Rig, nft string, services []lab.Service) (text string) {
	r.Helper()
	list := func(args ...string) string {
		r.Helper()
		got := r.Exec(lab.Tool(r, nft), args...)
		// nft only remarks on the tables of iptables. It complains of what it cannot decode.
		for line := range strings.Lines(got.Stderr) {
			if line != lab.NoMapUpdates && !aboutIPTables.MatchString(line) {
				r.Errorf("%s %q says %s", nft, args, line)
			}
		}
		if got.Status != 0 {
			r.Fatalf("%s %q: status %d", nft, args, got.Status)
		}
		return strings.ReplaceAll(got.Stdout, lab.NoMapUpdates, "")
	}
	if tables := list("list", "tables"); !proxyTable.MatchString(tables) {
		r.Errorf("%s lists the tables\n%s", nft, tables)
	}
	text, asJSON := list("list", "ruleset"), list("--json", "list", "ruleset")
	if !json.Valid([]byte(asJSON)) {
		r.Errorf("%s prints invalid JSON", nft)
	}
	for _, s := range services {
		for _, ip := range s.ClusterIP.Strings() {
			if !strings.Contains(text, ip+" . tcp . 80") || !strings.Contains(asJSON, `"`+ip+`"`) {
				r.Errorf("%s does not list %s", nft, ip)
			}
		}
	}
	return text
}
