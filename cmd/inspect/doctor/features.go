package doctor

import (
	"net/netip"
	"time"

	"github.com/nftproxy/nftproxy/pkg/config"
	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// Refusal is a feature whose rules the kernel does not take.
type Refusal struct {
	Feature string
	// Essential is set if no Service works without it.
	Essential bool
	Modules   string
	Err       error
}

// features are tried with the very rules that a Service using each would get.
// The first is what every Service needs.
var features = []struct {
	name, modules string
	use           func(*model.Service)
}{
	{"the basic rules", "nf_conntrack nft_ct nft_chain_nat nft_nat nft_masq nft_numgen nft_reject_ipv4 nft_reject_ipv6 nft_fib_ipv4 nft_fib_ipv6", func(*model.Service) {}},
	{"session affinity", "nf_tables", func(s *model.Service) { s.Affinity = time.Hour }},
	{"source hashing", "nft_hash", func(s *model.Service) { s.Balance = model.BalanceSourceHash }},
	{"connection counters", "nft_counter", func(s *model.Service) { s.Counted = true }},
}

// tryFeatures offers the kernel rules in transactions that try never commits.
func tryFeatures(try func(*rule.Delta) error, families model.PerFamily[bool]) (refusals []Refusal, err error) {
	everywhere := options.NodePortAddresses{CIDRs: []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0")}}
	for i, f := range features {
		preview, err := proxier.NewPreview(options.Proxy{NodePorts: everywhere}, proxier.Host{Families: families}, func(h config.Handler) error {
			deliverSample(h, f.use)
			return nil
		})
		if err != nil {
			return refusals, err
		}
		if err := try(apart(preview.Ruleset())); err != nil {
			refusals = append(refusals, Refusal{f.name, i == 0, f.modules, err})
			if i == 0 {
				break
			}
		}
	}
	return refusals, nil
}

// apart renames the base chains. kube-proxy's have the same names, and the
// kernel refuses to declare one again with another priority.
func apart(d *rule.Delta) *rule.Delta {
	for i, c := range d.PutChains {
		if c.Object.Hook != nil {
			renamed := *c.Object
			renamed.Name = "trial-" + renamed.Name
			d.PutChains[i].Object = &renamed
		}
	}
	return d
}

// deliverSample gives h a restricted load balancer on documentation addresses.
func deliverSample(h config.Handler, edit func(*model.Service)) {
	// No real Service has this name, so none shares an affinity map with it.
	name := model.Name{Name: "doctor"}
	svc := &model.Service{Name: name, Ports: []model.ServicePort{{Protocol: model.TCP, Port: 80}}, Restricted: true}
	networks := model.PerFamily[string]{"192.0.2.0/24", "2001:db8::/32"}
	for family, text := range networks {
		network := netip.MustParsePrefix(text)
		first := network.Addr().Next()
		svc.ClusterIPs, svc.LoadBalancerIPs = append(svc.ClusterIPs, first), append(svc.LoadBalancerIPs, first.Next())
		svc.SourceRanges = append(svc.SourceRanges, network)
		h.OnEndpointSliceUpdate(&model.EndpointSlice{
			Name: model.Name{Name: text}, Service: name.Name, Family: model.Family(family),
			Ports:     []model.SlicePort{{Protocol: model.TCP, Port: 80}},
			Endpoints: []model.Endpoint{{Addr: first, Ready: true}, {Addr: first.Next(), Ready: true}},
		})
	}
	edit(svc)
	h.OnServiceUpdate(svc)
	h.OnServicesSynced()
	h.OnEndpointSlicesSynced()
	h.OnNodeSynced()
}
