package ruleset

import (
	"bytes"
	"errors"
	"flag"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

var update = flag.Bool("update", false, "rewrite the golden files")

// TestGolden shows any change of the rules in a diff. Accept one with -update.
func TestGolden(t *testing.T) {
	plain, balancer, sticky := service(1), service(2), service(3)
	balancer.LoadBalancerIPs, balancer.Ports[0].NodePort = []netip.Addr{ip(203, 0, 1)}, 30080
	balancer.Restricted, balancer.SourceRanges = true, []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}
	balancer.ExternalLocal, balancer.Counted = true, true
	sticky.Affinity = time.Hour

	for name, behavior := range map[string]model.Behavior{"golden": {Gated: true}, "golden-nftables-mode": {StrictFilter: true}} {
		s := NewState()
		s.Configure(&Settings{
			Behavior: behavior, Families: ipv4Only, MasqueradeBit: 14, Sample: true,
			PodCIDR:       model.PerFamily[netip.Prefix]{netip.MustParsePrefix("10.244.0.0/16")},
			NodePorts:     []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0")},
			ServiceCIDRs:  []netip.Prefix{netip.MustParsePrefix("10.96.0.0/12")},
			RouteLocalnet: behavior.Gated, Relay: model.PerFamily[bool]{behavior.StrictFilter},
		})
		for _, p := range []*plan.Plan{planOf(plain, "n", span(1, 10)...), planOf(balancer, "n", 1), planOf(sticky, "n", 1, 2)} {
			s.Put(p.Service.Name, p)
		}
		var all rule.Delta
		for part := range s.Prepare().Everything() {
			all.AddSets, all.PutChains = append(all.AddSets, part.AddSets...), append(all.PutChains, part.PutChains...)
			all.Add = append(all.Add, part.Add...)
		}
		if behavior.StrictFilter { // only the chains that differ
			changed, _ := changedChains(buildChains(&Settings{
				Behavior: model.Behavior{Gated: true}, Families: ipv4Only, MasqueradeBit: 14, Sample: true,
				PodCIDR: s.settings.PodCIDR, NodePorts: s.settings.NodePorts, RouteLocalnet: true,
			}, s.Prepare().uses.features.after(nil)), all.PutChains)
			all = rule.Delta{PutChains: changed}
		}
		all.Table = s.settings.Table()
		var got bytes.Buffer
		path := filepath.Join("testdata", name+".nft")
		err := rule.Print(&got, &all, 1)
		if *update {
			err = errors.Join(err, os.WriteFile(path, got.Bytes(), 0o644))
		}
		want, readErr := os.ReadFile(path)
		if err := errors.Join(err, readErr); err != nil {
			t.Fatal(err)
		}
		if diff := cmp.Diff(string(want), got.String()); diff != "" {
			t.Errorf("%s (-want +got):\n%s", path, diff)
		}
	}
}
