package firewall

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// pass is one look at the tables, and the edits that follow from it. A table that
// cannot be read or written does not hold up the others.
type pass struct {
	conn *iptables.Conn
	tables
	home home
	// opened says of each family that the pass has had to write its gate.
	opened model.PerFamily[bool]
	err    error
}

// newPass reads the tables and chooses the home. For a table that cannot be read it uses what the last pass saw,
// since an empty one could change the home. last may be nil.
func newPass(conn *iptables.Conn, last *pass) *pass {
	last = cmp.Or(last, new(pass))
	p := &pass{conn: conn, tables: tables{}}
	for _, backend := range iptables.Backends {
		for _, family := range model.Families {
			for _, name := range []string{iptables.Filter, iptables.NAT, iptables.Mangle} {
				id := iptables.ID{Backend: backend, Family: family, Name: name}
				table, err := conn.Read(id, relevantChains[name]...)
				if err != nil {
					table = last.tables[id]
				}
				p.tables[id] = table
				p.fail(err)
			}
		}
	}
	p.home = p.tables.home(last.home)
	return p
}

func (p *pass) fail(err error) { p.err = errors.Join(p.err, err) }

func (p *pass) pending(e edit) bool { return len(e.plan(p.tables[e.table])) > 0 }

// apply makes those edits that have something to change. It stops at the first that fails, and also adds that
// error to p.err.
func (p *pass) apply(ctx context.Context, edits ...edit) error {
	for _, e := range edits {
		if !p.pending(e) {
			continue
		}
		changed, err := p.conn.Edit(ctx, e.table, relevantChains[e.table.Name], e.plan)
		if changed {
			klog.V(2).InfoS("Updated iptables", "table", e.table)
		}
		if err != nil {
			p.fail(err)
			return err
		}
	}
	return nil
}

// keep puts a family's chains in their home, and then takes them out of the other back end. It returns an error
// only if the family is left without a gate. It then removes nothing, so that whatever served before goes on
// serving.
func (p *pass) keep(ctx context.Context, family model.Family, wanted policy) error {
	wanted.inherited = p.home.reason == byKubeProxy
	filter, nat := tablesOf(p.home.backend, family)
	err := p.apply(ctx, slices.Concat(
		editsOf(filter, wanted.filterChains(), iptables.OwnedChain.Ensure),
		editsOf(nat, wanted.natChains(), iptables.OwnedChain.Ensure))...)
	if err != nil && !HasGate(p.tables[nat]) {
		return err
	}
	p.opened[family] = err == nil && p.pending(edit{nat, wanted.gateChain().Ensure})
	// The gate is in. Later failures only go to p.err, which makes the runner retry.
	_ = p.apply(ctx, p.keepMarkChains(p.home, family, wanted)...)
	for _, backend := range iptables.Backends {
		_, nat := tablesOf(backend, family)
		if backend == p.home.backend {
			_ = p.apply(ctx, edit{nat, passed.Remove})
		} else {
			_ = p.apply(ctx, append(leave(backend, family), edit{nat, keepPassed})...)
		}
	}
	return nil
}

// shielded lists the addresses that the kernel's rules shield.
func (p *pass) shielded() (addresses []netip.Addr) {
	filter, _ := tablesOf(p.home.backend, model.IPv4)
	for _, r := range p.tables[filter].Chains[RefusalChain].Rules {
		if addr := r.Destination.Addr(); addr.IsValid() && r == shield(addr) {
			addresses = append(addresses, addr)
		}
	}
	return addresses
}

// Home returns the back end that a [Worker] would keep its chains in.
func Home() iptables.Backend {
	conn := new(iptables.Conn)
	defer conn.Close()
	return newPass(conn, nil).home.backend
}

// Try reports whether iptables-nft would take a family's rules. It commits nothing.
func Try(family model.Family) error {
	conn := new(iptables.Conn)
	defer conn.Close()
	p := policy{mark: 1, dropInvalid: true, healthPorts: []uint16{1}}
	rules := func(chains []iptables.OwnedChain) (all []iptables.Rule) {
		for _, chain := range chains {
			all = append(all, chain.Rules...)
		}
		return all
	}
	if Home() == iptables.Legacy {
		return nil // it has no trial
	}
	return cmp.Or(conn.Try(family, iptables.Filter, rules(p.filterChains())), conn.Try(family, iptables.NAT, rules(p.natChains())))
}

// Sysctls says which kernel settings a mode turns on.
type Sysctls struct{ RouteLocalnet, IPForward bool }

// turnOn sets the sysctls. It sets route_localnet only once the guard is in.
func (p *pass) turnOn(ctx context.Context, s Sysctls) {
	if s.RouteLocalnet && p.apply(ctx, p.home.keepGuard()) == nil {
		if err := host.RouteLocalnet.Set(true); err != nil {
			p.fail(fmt.Errorf("localhost NodePorts need route_localnet: %w", err))
		}
	}
	if s.IPForward {
		p.fail(host.IPForward.Set(true))
	}
}

// Prepare does the part of a [Worker]'s job that takes privileges beyond CAP_NET_ADMIN.
func Prepare(ctx context.Context, s Sysctls) error {
	conn := new(iptables.Conn)
	defer conn.Close()
	p := newPass(conn, nil)
	p.turnOn(ctx, s)
	return p.err
}

// Remove deletes the chains that a [Worker] keeps. It leaves route_localnet on, because open connections and other
// programs may rely on it, and so it makes sure that the guard is in. Only if the guard cannot be written does it
// turn route_localnet off.
func Remove(ctx context.Context, families ...model.Family) error {
	conn := new(iptables.Conn)
	defer conn.Close()
	p := newPass(conn, nil)
	if host.RouteLocalnet.On() && !p.guarded() {
		if err := p.apply(ctx, p.home.keepGuard()); err != nil {
			p.fail(host.RouteLocalnet.Set(false))
		}
	}
	for _, family := range families {
		_ = p.apply(ctx, remove(family)...) // the pass keeps the error
	}
	return p.err
}

// guarded reports whether the guard is intact in either back end.
func (s tables) guarded() bool {
	for _, backend := range iptables.Backends {
		if len(guard.Ensure(s.table(backend, model.IPv4, iptables.Filter))) == 0 {
			return true
		}
	}
	return false
}
