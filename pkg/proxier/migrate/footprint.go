package migrate

import (
	"context"
	"errors"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
)

// canaryChain is an empty chain that kube-proxy's iptables mode makes in three tables. It polls the one in mangle,
// and syncs if that has gone: https://github.com/kubernetes/kubernetes/pull/81517
const canaryChain = "KUBE-PROXY-CANARY"

// Footprint is what kube-proxy's iptables and ipvs modes have in the kernel, in one family. A kube-proxy that
// starts second cannot bind its ports, since nftproxy has them, so this is the only sign of it.
type Footprint struct {
	// Started says that the canary chain is there. iptables mode makes it at the start, before it binds a port.
	Started bool
	// Synced says that the nat chain for NodePorts is there. Each of kube-proxy's syncs makes it, and we never do.
	Synced bool
	// Serving says that packets meet kube-proxy's Service rules in KUBE-SERVICES. Gate says that they meet our
	// gate there.
	Serving, Gate bool
}

// NewSince reports whether f has something of kube-proxy's that before lacks.
func (f Footprint) NewSince(before Footprint) bool {
	return f.Started && !before.Started || f.Synced && !before.Synced
}

// ReadFootprint looks in both back ends. It is cheap unless kube-proxy's rules are there.
func ReadFootprint(conn *iptables.Conn, family model.Family) (f Footprint, err error) {
	for _, backend := range iptables.Backends {
		mangle, mangleErr := conn.Read(iptables.ID{Backend: backend, Family: family, Name: iptables.Mangle}, canaryChain)
		nat, natErr := conn.Read(iptables.ID{Backend: backend, Family: family, Name: iptables.NAT},
			iptables.Prerouting, firewall.GateChain, nodePortChain, ipvsNodePortChain)
		f.Started = f.Started || mangle.Has(canaryChain)
		f.Synced = f.Synced || nat.Has(nodePortChain) || nat.Has(ipvsNodePortChain)
		f.Serving = f.Serving || firewall.HasKubeProxyRules(nat)
		f.Gate = f.Gate || firewall.HasGate(nat)
		err = errors.Join(err, mangleErr, natErr)
	}
	return f, err
}

// RequestSync makes a kube-proxy in iptables mode sync within its syncPeriod, by deleting [canaryChain]. It has no
// effect on the other modes.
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
