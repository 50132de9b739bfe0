package migrate

import (
	"context"
	"errors"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
)

const canaryChain = "KUBE-PROXY-CANARY"

// Footprint is what kube-proxy's iptables and ipvs modes have in the kernel, in one family. A
// kube-proxy that starts while nftproxy holds its ports shows by nothing else.
type Footprint struct {
	// Started says that its canary chain is there, which iptables mode makes before it binds a port.
	Started bool
	// Synced says that its chain for NodePorts is there, which each sync makes, and we do not.
	Synced bool
	// Serving says that packets meet its Service rules, and Gate that they meet our gate there instead.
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
