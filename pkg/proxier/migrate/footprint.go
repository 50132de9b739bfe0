package migrate

import (
	"context"
	"errors"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const canaryChain = "KUBE-PROXY-CANARY"

// Footprint is what kube-proxy's iptables and ipvs modes have in the kernel, in one family. A
// kube-proxy that starts while nftproxy holds its ports shows by nothing else.
type Footprint struct {
	// Started says that its canary chain is there, which iptables mode makes
	// before it binds a port.
	Started bool
	// Loaded says that its Service chain is in use and has rules, which both modes write last.
	Loaded bool
}

// Any reports whether there is anything at all.
func (f Footprint) Any() bool { return f.Started || f.Loaded }

// NewSince reports whether f has something that before lacks.
func (f Footprint) NewSince(before Footprint) bool {
	return f.Started && !before.Started || f.Loaded && !before.Loaded
}

// ReadFootprint looks in both back ends. It is cheap unless kube-proxy's rules are there.
func ReadFootprint(conn *iptables.Conn, family model.Family) (f Footprint, err error) {
	for _, backend := range iptables.Backends {
		mangle, mangleErr := conn.Read(iptables.ID{Backend: backend, Family: family, Name: iptables.Mangle}, canaryChain)
		nat, natErr := conn.Read(iptables.ID{Backend: backend, Family: family, Name: iptables.NAT}, iptables.Prerouting, servicesChain)
		f.Started = f.Started || mangle.Has(canaryChain)
		hooked := slices.ContainsFunc(nat.Chains[iptables.Prerouting].Rules, iptables.OwnedChain{Name: servicesChain}.IsJump)
		f.Loaded = f.Loaded || hooked && len(nat.Chains[servicesChain].Rules) > 0
		err = errors.Join(err, mangleErr, natErr)
	}
	return f, err
}

// RequestSync has a kube-proxy in iptables mode sync within its syncPeriod, by
// deleting the empty chain with which it notices a flush. Other modes have none.
func RequestSync(ctx context.Context, conn *iptables.Conn, family model.Family) (failures error) {
	plan := func(t iptables.Table) []iptables.Change {
		if !t.Has(canaryChain) {
			return nil
		}
		return []iptables.Change{iptables.DeleteChain(canaryChain)}
	}
	for _, backend := range iptables.Backends {
		for _, table := range []string{iptables.Filter, iptables.NAT, iptables.Mangle} {
			_, err := conn.Edit(ctx, iptables.ID{Backend: backend, Family: family, Name: table}, []string{canaryChain}, plan)
			failures = errors.Join(failures, err)
		}
	}
	return failures
}
