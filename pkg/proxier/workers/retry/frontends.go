package retry

import (
	"net/netip"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// rebuildPause bounds the cost of the index: the next build waits this many times as long as the last one took.
const rebuildPause = 10

// frontendIndex finds the address and port that a client dialled, of which the rules log only the
// [ruleset.FrontendHash]. It is built anew when it has no good answer, so syncs never pay for it.
type frontendIndex struct {
	byHash    map[uint32][]netip.AddrPort
	notBefore time.Time
}

// find returns the frontend whose connection refuser has refused, or nil rules if it cannot tell.
//
// The hash alone is not enough. Two frontends may have the same, and the client of one would then be
// sent to a pod of the other. So find looks for the frontend that has refuser among its endpoints.
func (x *frontendIndex) find(rules Rules, hash uint32, refuser netip.AddrPort, now time.Time) (netip.AddrPort, *ruleset.FrontendRules) {
	dialled, r := x.withEndpoint(rules, hash, refuser)
	if r == nil && !now.Before(x.notBefore) {
		x.build(rules)
		x.notBefore = now.Add(rebuildPause * time.Since(now))
		dialled, r = x.withEndpoint(rules, hash, refuser)
	}
	// An exiting pod may have left its Service since it refused.
	if r == nil && len(x.byHash[hash]) == 1 {
		dialled = x.byHash[hash][0]
		r = rules.Match(tcpFrontend(dialled))
	}
	return dialled, r
}

func (x *frontendIndex) withEndpoint(rules Rules, hash uint32, endpoint netip.AddrPort) (netip.AddrPort, *ruleset.FrontendRules) {
	for _, dialled := range x.byHash[hash] {
		if r := rules.Match(tcpFrontend(dialled)); r != nil {
			if _, found := r.Port.Serving.Index(endpoint); found {
				return dialled, r
			}
		}
	}
	return netip.AddrPort{}, nil
}

func tcpFrontend(dialled netip.AddrPort) model.Frontend {
	return model.Frontend{Addr: dialled.Addr(), Protocol: model.TCP, Port: dialled.Port()}
}

// build lists every TCP frontend. A NodePort is listed under each of the node's addresses that answers it.
func (x *frontendIndex) build(rules Rules) {
	x.byHash = map[uint32][]netip.AddrPort{}
	add := func(addr netip.Addr, port uint16) {
		dialled := netip.AddrPortFrom(addr, port)
		hash := ruleset.FrontendHash(dialled)
		x.byHash[hash] = append(x.byHash[hash], dialled)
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
				if model.FamilyOf(addr) == f.Family() && host.AnswersNodePorts(addr) {
					add(addr, f.Port)
				}
			}
		}
	}
}
