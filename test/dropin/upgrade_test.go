package dropin

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

// localAccepted lets in traffic under externalTrafficPolicy Local, for which no proxy has an accept rule.
const localAccepted = `*filter
-A FORWARD -m mark ! --mark 0x4000/0x4000 -m conntrack --ctstate DNAT -j ACCEPT
COMMIT
`

func TestUpgradeKeepsConnectionsAndAffinity(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ mode, firewall string }{
		"iptables mode":                   {lab.IPTablesMode, ""},
		"iptables mode behind a firewall": {lab.IPTablesMode, lab.ClosedFirewall + localAccepted},
		"nftables mode":                   {lab.NFTablesMode, ""},
	} {
		for _, release := range lab.Releases {
			t.Run(name+" from "+string(release), func(t *testing.T) {
				r := lab.NewRig(t, c.mode)
				r.Node.Restore(lab.IPTablesNFT, c.firewall)
				upgrade(r, release)
				want := map[string]string{lab.IPTablesMode: "nftproxy", lab.NFTablesMode: "kube-proxy"}[c.mode]
				if got := proxyTables(r); got != "ip "+want+", ip6 "+want {
					t.Errorf("the tables are %s", got)
				}
			})
		}
	}
}

var proxyTable = regexp.MustCompile(`ip6? \S*proxy\S*`)

// proxyTables lists the tables of either proxy.
func proxyTables(r *lab.Rig) string {
	return strings.Join(slices.Sorted(slices.Values(proxyTable.FindAllString(r.Node.NFT("list tables"), -1))), ", ")
}

func upgrade(r *lab.Rig, release lab.Program) {
	web := lab.NewService(1, r.A, r.B, r.C)
	web.SourceRanges = []string{"192.168.0.0/24", "fd00::/64"}
	sticky := lab.NewService(2, r.A, r.B, r.C)
	sticky.AffinitySeconds = 600
	// Outside clients have a pool of their own here, as one endpoint is said to be on another node.
	local := lab.NewService(3, r.A, r.B, r.C).WithHealthCheck()
	local.Endpoints[2].Node = "elsewhere"
	local.AffinitySeconds = 3600
	hashed := lab.NewService(4, r.A, r.B, r.C)
	hashed.Ports = append(hashed.Ports[:1], otherPort) // which had a table each, and now share one
	hashed.Annotations = map[string]string{model.BalanceAnnotation: string(model.BalanceSourceHash)}
	r.Apply(web, sticky, local, hashed)
	r.StartProgram(release)
	r.AwaitPod(r.Outside, r.Frontends(web), "a", "b", "c")

	chosen := r.Choices(sticky, local, hashed)
	load := r.StartLoad(web)
	// These clients go on connecting, so they would meet a moment without their records. The others are idle.
	var busy []*lab.Traffic
	for _, f := range lab.Families {
		probe := lab.Probe{Protocol: lab.UDP, To: local.LoadBalancerIP.At(f, lab.ServicePort), Timeout: lab.Patience}
		busy = append(busy, r.Client.StartSerialTraffic(probe, 200, 20_000), r.Outside.StartSerialTraffic(probe, 200, 20_000))
	}

	r.Proxy.Stop()
	load.Flow()
	r.Start()
	r.WantChoices("after the upgrade", chosen, sticky, local, hashed)
	r.WantNoPod(r.Client, web.LoadBalancerIP.Both(lab.ServicePort))
	r.WantQuietLog()
	load.Flow()
	r.Proxy.Restart()
	r.WantChoices("after the next restart", chosen, sticky, local, hashed)
	load.WantNoLoss("upgrade")
	for _, traffic := range busy {
		if report := traffic.Stop(); report.Lost > 0 || len(report.ByPod) != 1 {
			r.Errorf("a busy client with affinity made %v", report)
		}
	}

	// The records are the new version's own: they go with their endpoint.
	newcomer := r.Node.AddPod("newcomer")
	sticky.Endpoints = lab.Endpoints(newcomer)
	r.Apply(sticky)
	r.AwaitPod(r.Client, r.Frontends(sticky), "newcomer")
}

func TestAChangeOfModeKeepsConnectionsAndAffinity(t *testing.T) {
	r := lab.NewRig(t)
	web, sticky := lab.NewService(1, r.A, r.B), lab.NewService(2, r.A, r.B, r.C)
	sticky.AffinitySeconds = 600
	r.Apply(web, sticky)
	config := r.NewConfig("mode: iptables", lab.RenameOver)
	r.Start(config.Flag())
	chosen, load := r.Choices(sticky), r.StartLoad(web)
	for _, step := range []struct{ mode, table string }{{"nftables", "kube-proxy"}, {"ipvs", "nftproxy"}} {
		config.Reload("mode: "+step.mode, "success")
		r.WantChoices("in mode "+step.mode, chosen, sticky)
		lab.Eventually(t, "the other table to go", func() error {
			if got := proxyTables(r); got != "ip "+step.table+", ip6 "+step.table {
				return fmt.Errorf("the tables are %s", got)
			}
			return nil
		})
		load.Flow()
	}
	load.WantNoLoss("the changes of mode")
	r.WantQuietLog()
}
