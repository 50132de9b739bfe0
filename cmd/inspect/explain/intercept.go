package explain

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/foreign"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
)

// maxIntercepts bounds the addresses that are followed through other programs' rules.
const maxIntercepts = 256

// FindInterceptions looks for other programs' rules that take a Service's connections before the proxy's do.
func (r *Report) FindInterceptions() {
	if len(r.Services) == 0 {
		return
	}
	if err := r.findInterceptions(); err != nil {
		r.Services[0].note("other programs' rules are not checked: %v", err)
	}
}

func (r *Report) findInterceptions() (err error) {
	reader := foreign.NewReader()
	defer reader.Close()
	var chains model.PerFamily[[]foreign.BaseChain]
	for _, family := range model.Families {
		chains[family], err = reader.BaseChains(family)
		if err != nil {
			return err
		}
	}
	followed := 0
	for i := range r.Services {
		s := &r.Services[i]
		for _, a := range s.Addresses {
			followed++
			if followed > maxIntercepts {
				r.Services[0].note("only the first %d addresses were followed through other programs' rules", maxIntercepts)
				return nil
			}
			if err := s.intercept(reader, chains[model.FamilyOf(a.IP)], a, r.From); err != nil {
				return err
			}
		}
	}
	return nil
}

// intercept follows a connection to one address through the base chains of other programs that run before our NAT
// chain. In an iptables chain it stops at the jump to KUBE-SERVICES, since that accepts Service traffic before the
// later rules see it.
func (s *Service) intercept(reader *foreign.Reader, chains []foreign.BaseChain, a Address, from netip.Addr) error {
	f := a.Frontend()
	if len(a.On) > 0 {
		f.Addr = a.On[0]
	}
	packet := foreign.Packet{
		Family: f.Family(), Protocol: f.Protocol, Source: from, Destination: netip.AddrPortFrom(f.Addr, f.Port),
	}
	isOurs := func(c foreign.BaseChain) bool { return rule.TableName(c.Table.Name).Ours() }
	for _, hook := range []uint32{unix.NF_INET_PRE_ROUTING, unix.NF_INET_LOCAL_OUT} {
		ours := slices.IndexFunc(chains, func(c foreign.BaseChain) bool {
			return c.Point == hook && isOurs(c) && strings.HasPrefix(c.Name, "nat-")
		})
		for _, c := range chains {
			if ours < 0 || c.Point != hook || c.Priority > chains[ours].Priority || isOurs(c) {
				continue
			}
			fate, err := reader.FateBefore(c, packet, firewall.GateChain)
			if err != nil {
				return err
			}
			what := interception(c, fate, a)
			switch {
			case what == "":
			case c.Priority == chains[ours].Priority:
				s.note("connections to %s may be %s, which has nftproxy's priority; nftproxy trace shows which runs first",
					f, what)
			default:
				s.Intercepted = append(s.Intercepted, fmt.Sprintf("connections to %s are %s", f, what))
				return nil
			}
		}
	}
	return nil
}

// interception words what another program's chain does to a connection. It returns "" if the connection may pass.
func interception(c foreign.BaseChain, fate foreign.Fate, a Address) string {
	const untracked = "taken by a process on this node, such as NodeLocal DNSCache, which hides them from nftproxy with %s"
	isLocal := func() bool { return a.Kind == "ClusterIP" && host.RouteTo(a.IP).Local }
	switch {
	case fate.Rule == nil && c.Table.Legacy && c.Table.Name == "raw" && isLocal():
		// Package foreign does not decode NOTRACK in legacy iptables, so this is a guess. NodeLocal DNSCache puts the
		// ClusterIP on a local interface, and adds rules to the raw table. Here the ClusterIP is local, and this raw
		// chain has rules. See initIptables in
		// https://github.com/kubernetes/dns/blob/master/cmd/node-cache/app/cache_app.go.
		return "most likely " + fmt.Sprintf(untracked, c.Chain)
	case fate.Rule == nil:
	case fate.Rule.Action == foreign.NoTrack && isLocal():
		return fmt.Sprintf(untracked, fate.Rule)
	case fate.Rule.Action == foreign.NoTrack:
		return fmt.Sprintf("hidden from conntrack, and so from nftproxy, by %s", fate.Rule)
	case fate.Rule.Action == foreign.DNAT:
		return fmt.Sprintf("translated first by %s", fate.Rule)
	case !fate.Exceptions:
		return fmt.Sprintf("stopped first by %s", fate.Rule)
	}
	return ""
}
