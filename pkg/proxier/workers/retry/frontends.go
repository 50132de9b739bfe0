package retry

import (
	"net/netip"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// rebuildPause is the least time between two builds of the index, in units of what a build takes.
const rebuildPause = 10

// frontendIndex undoes [ruleset.FrontendHash]. It is built when it has no answer, so syncs never pay for it.
// If two frontends have one hash, the clients of the second are retried on their own timer, and at random.
type frontendIndex struct {
	byHash    map[uint32]netip.AddrPort
	notBefore time.Time
}

// find returns nil rules for a hash that no frontend has.
func (x *frontendIndex) find(rules Rules, hash uint32, now time.Time) (netip.AddrPort, *ruleset.FrontendRules) {
	if _, known := x.byHash[hash]; !known && !now.Before(x.notBefore) {
		x.build(rules)
		x.notBefore = now.Add(rebuildPause * time.Since(now))
	}
	dialled, known := x.byHash[hash]
	if !known {
		return dialled, nil
	}
	return dialled, rules.Match(tcpFrontend(dialled))
}

func tcpFrontend(dialled netip.AddrPort) model.Frontend {
	return model.Frontend{Addr: dialled.Addr(), Protocol: model.TCP, Port: dialled.Port()}
}

func (x *frontendIndex) build(rules Rules) {
	x.byHash = map[uint32]netip.AddrPort{}
	add := func(addr netip.Addr, port uint16) {
		dialled := netip.AddrPortFrom(addr, port)
		x.byHash[ruleset.FrontendHash(dialled)] = dialled
	}
	host := rules.Host()
	for _, service := range rules.Services() {
		for i := range service.Frontends {
			f := service.Frontends[i].Key()
			if f.Protocol != model.TCP {
				continue
			}
			if !f.IsNodePort() {
				add(f.Addr, f.Port)
				continue
			}
			for _, addr := range host.Addresses {
				if model.FamilyOf(addr) == f.Family() && !addr.IsLinkLocalUnicast() && host.AnswersNodePorts(addr) {
					add(addr, f.Port)
				}
			}
		}
	}
}
