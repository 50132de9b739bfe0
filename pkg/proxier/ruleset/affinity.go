package ruleset

import (
	"hash/fnv"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// Records is a map from clients to the endpoints that they stick to. There is
// one for each pool of a Service port, so that a record is honoured only where
// its endpoint may be used, and for each target port, because nft cannot list a
// map that packets fill with both an IPv6 address and a port.
type Records struct {
	Set      *rule.Set
	Family   model.Family
	Protocol model.Protocol
	// Members, which is sorted, holds the endpoints that a record may name.
	Members []netip.Addr
	Timeout time.Duration

	id uint32 // in the members set
}

// addAffinity gives a port its maps, a chain for each pool that repeats a
// recorded choice, and a chain that records one.
func (p *Program) addAffinity(port *plan.Port) {
	svc := p.Plan.Service
	protocol := rule.IsProtocol{Protocol: port.Protocol}
	record := &rule.Chain{Name: recordChain(svc.Name, port)}
	for _, pool := range [...]plan.Pool{plan.ClusterPool, plan.LocalPool} {
		recall := &rule.Chain{Name: recallChain(svc.Name, port, pool)}
		byPort := map[uint16][]netip.Addr{}
		for _, target := range port.Targets(pool) {
			byPort[target.Port()] = append(byPort[target.Port()], target.Addr())
		}
		for _, number := range slices.Sorted(maps.Keys(byPort)) {
			r := newRecords(recordsName(svc.Name, port, pool, number), port, byPort[number], svc.Affinity)
			p.Records = append(p.Records, r)
			recall.Rules = append(recall.Rules, rule.Rule{
				protocol, rule.DNAT{Key: rule.Key{{Source: rule.SourceAddr}}, Map: r.Set, Port: number},
			})
			record.Rules = append(record.Rules, rule.Rule{
				rule.IsPort{Port: number},
				rule.In{Key: rule.Key{{Source: rule.Constant, N: r.id}, {Source: rule.DestAddr}}, Set: members},
				rule.Remember{Map: r.Set, Timeout: svc.Affinity},
			})
		}
		if recall.Rules != nil {
			p.chains = append(p.chains, chainChange{Object: recall, Family: port.Family, Service: &svc.Name})
		}
	}
	p.chains = append(p.chains, chainChange{Object: record, Family: port.Family, Service: &svc.Name})
}

func newRecords(name string, port *plan.Port, addrs []netip.Addr, timeout time.Duration) *Records {
	// Maps with one id would share members. That does no harm, as a map is
	// offered only endpoints that its own Service port chose.
	id := fnv.New32a()
	id.Write([]byte(name))
	return &Records{
		Set:    &rule.Set{Name: name, Key: []rule.Column{rule.AddrColumn}, Value: []rule.Column{rule.TargetAddrColumn}, Records: true},
		Family: port.Family, Protocol: port.Protocol, Members: addrs, Timeout: timeout, id: id.Sum32() >> 1,
	}
}
