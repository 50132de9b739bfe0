package ruleset

import (
	"errors"
	"flag"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

var update = flag.Bool("update", false, "rewrite the golden files")

// example is a node with a ClusterIP Service and a load balancer.
type example struct {
	settings      Settings
	web, balancer *model.Service
}

// TestGolden shows any change of the rules in a diff. Accept one with -update.
//
// golden.nft has the rules that every node has, in nftables mode. Each other file has
// the sets and chains that one feature adds or changes.
func TestGolden(t *testing.T) {
	base := printExample(t, func(*example) {})
	compareWithGolden(t, "golden.nft", base)

	for name, change := range map[string]func(*example){
		"iptables-mode": func(e *example) {
			e.settings.Behavior = model.Behavior{Gated: true}
			e.settings.RouteLocalnet = true
		},
		"affinity": func(e *example) { e.balancer.Affinity = time.Hour },
		"counters": func(e *example) { e.balancer.Counted = true },
		"hashing":  func(e *example) { e.web.Balance = model.BalanceSourceHash },
		"source-ranges": func(e *example) {
			e.balancer.Restricted = true
			e.balancer.SourceRanges = []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}
		},
		"weights": func(e *example) { e.web.SlowStart = time.Minute },
	} {
		own := slices.DeleteFunc(printExample(t, change), func(block string) bool { return slices.Contains(base, block) })
		compareWithGolden(t, name+".nft", own)
	}
}

// printExample returns the text of each set and chain. It leaves out the sets that
// nothing uses, and the elements of the two that are long and say little.
func printExample(t *testing.T, change func(*example)) (blocks []string) {
	e := example{web: service(1), balancer: service(2), settings: Settings{
		Behavior: model.Behavior{StrictFilter: true}, Families: ipv4Only, MasqueradeBit: 14, Sample: true, Retry: true,
		PodCIDR:      model.PerFamily[netip.Prefix]{netip.MustParsePrefix("10.244.0.0/16")},
		NodePorts:    []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0")},
		ServiceCIDRs: []netip.Prefix{netip.MustParsePrefix("10.96.0.0/12")},
	}}
	e.balancer.LoadBalancerIPs = []netip.Addr{ip(203, 0, 1)}
	e.balancer.Ports[0].NodePort = 30080
	e.balancer.ExternalLocal = true
	change(&e)

	s, web := NewState(), inputOf(e.web, "n", 1, 2, 3)
	if e.web.SlowStart > 0 {
		web.Observed.Warming = map[netip.Addr]uint8{ip(10, 244, 3): 1}
	}
	s.Configure(&e.settings)
	s.Put(e.web.Name, plan.Build(web))
	s.Put(e.balancer.Name, planOf(e.balancer, "n", 4))

	all := s.Prepare().Whole()
	all.Add = slices.DeleteFunc(all.Add, func(c elementChange) bool {
		return c.Object.Set == equalDigits || c.Object.Set == tableMaps[hashedTable] && c.Object.Number > 3
	})
	var printed strings.Builder
	if err := rule.Print(&printed, all, 1); err != nil {
		t.Fatal(err)
	}
	_, text, _ := strings.Cut(strings.TrimSuffix(printed.String(), "\n\n}\n"), "\n")
	words := strings.Fields(text)
	return slices.DeleteFunc(strings.Split(text, "\n\n"), func(block string) bool {
		header := strings.Fields(block)
		return header[0] != "chain" && !slices.Contains(words, "@"+header[1]) && !strings.Contains(block, "elements =")
	})
}

func compareWithGolden(t *testing.T, name string, blocks []string) {
	path, got := filepath.Join("testdata", name), strings.Join(blocks, "\n\n")+"\n"
	var err error
	if *update {
		err = os.WriteFile(path, []byte(got), 0o644)
	}
	want, readErr := os.ReadFile(path)
	if err := errors.Join(err, readErr); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(string(want), got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", path, diff)
	}
}
