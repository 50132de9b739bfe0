package firewall

import (
	"context"
	"errors"
	"fmt"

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
	err error
}

func newPass(conn *iptables.Conn) *pass {
	p := &pass{conn: conn, tables: tables{}}
	for _, backend := range iptables.Backends {
		for _, family := range model.Families {
			for _, name := range []string{iptables.Filter, iptables.NAT, iptables.Mangle} {
				id := iptables.ID{Backend: backend, Family: family, Name: name}
				table, err := conn.Read(id, relevantChains[name]...)
				p.tables[id] = table
				p.fail(err)
			}
		}
	}
	return p
}

func (p *pass) fail(err error) { p.err = errors.Join(p.err, err) }

// apply reports whether all the edits are in.
func (p *pass) apply(ctx context.Context, edits ...edit) (ok bool) {
	ok = true
	for _, e := range edits {
		if len(e.plan(p.tables[e.table])) == 0 {
			continue
		}
		changed, err := p.conn.Edit(ctx, e.table, relevantChains[e.table.Name], e.plan)
		if changed {
			klog.V(2).InfoS("Updated iptables", "table", e.table)
		}
		p.fail(err)
		ok = ok && err == nil
	}
	return ok
}

// Sysctls says which kernel settings a mode turns on.
type Sysctls struct{ RouteLocalnet, IPForward bool }

// turnOn never opens loopback before the guard is in.
func (p *pass) turnOn(ctx context.Context, s Sysctls) {
	if s.RouteLocalnet && p.apply(ctx, p.keepGuard()) {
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
	p := newPass(conn)
	p.turnOn(ctx, s)
	return p.err
}

// Remove deletes the chains that a [Worker] keeps. It leaves route_localnet as it
// is, because connections and other programs may rely on it. If that is on, it
// sees that the guard is in, and only failing that turns it off.
func Remove(ctx context.Context) error {
	conn := new(iptables.Conn)
	defer conn.Close()
	p := newPass(conn)
	if host.RouteLocalnet.On() && !p.guarded() && !p.apply(ctx, p.keepGuard()) {
		p.fail(host.RouteLocalnet.Set(false))
	}
	for _, family := range model.Families {
		p.apply(ctx, remove(family)...)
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
