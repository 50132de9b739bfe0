package doctor

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/instance"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/migrate"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
)

// Daemon is what a running nftproxy tells the doctor.
type Daemon struct {
	Needs Needs
	// Sockets holds the inodes of its sockets.
	Sockets []uint64
}

// Node is what has been read of a node. An error leaves the fields before it partial.
type Node struct {
	Release               string
	ReleaseErr, AccessErr error
	// DaemonRuns is set if an nftproxy has answered a query.
	DaemonRuns bool

	Families, Forwards model.PerFamily[bool]
	Addresses          []netip.Addr
	Bridges            []host.Bridge
	LinksErr           error

	Flows, FlowLimit int
	Untuned          []host.Setting
	ConntrackErr     error

	Holders    []Holder
	HoldersErr error

	// The rest is read only with access to nftables.
	Refusals    []Refusal
	FeaturesErr error

	Barriers    []Barrier
	BarriersErr error

	Leftovers    []string
	TableServes  bool
	LeftoversErr error
}

// Holder is a socket on a port that the proxy needs. The daemon's own are not listed.
type Holder struct {
	instance.Listener
	Port Port
	// Proxy is set if it answers as kube-proxy would on that port.
	Proxy bool
}

// Barrier is an input or forward chain that drops by default.
type Barrier struct {
	Families []model.Family
	Forward  bool
	// Name is the chain's, and List the command that shows its rules.
	Name, List string
	// Bare is set if it has no rules at all.
	Bare bool
	// Managed is set for iptables-nft's chains, to which the proxy can add
	// accept rules; Accepting, if such rules are there.
	Managed, Accepting bool
}

// Observe reads this network namespace. daemon is nil if none runs here.
func Observe(ctx context.Context, needs Needs, daemon *Daemon) *Node {
	n := &Node{
		Release: host.KernelRelease(), ReleaseErr: host.CheckRelease(), AccessErr: host.CheckAccess(),
		DaemonRuns: daemon != nil, Families: host.Families(),
	}
	for _, family := range model.Families {
		n.Forwards[family] = host.Forwards(family)
	}
	var addressErr, bridgeErr error
	n.Addresses, addressErr = host.Addresses()
	n.Bridges, bridgeErr = host.Bridges()
	n.LinksErr = errors.Join(addressErr, bridgeErr)
	n.Flows, n.FlowLimit, n.ConntrackErr = host.ConntrackUse()
	n.Untuned = host.PendingConntrack(needs.Conntrack)
	n.Holders, n.HoldersErr = holders(ctx, needs, daemon)
	if n.AccessErr == nil {
		n.Barriers, n.BarriersErr = barriers()
		n.Leftovers, n.LeftoversErr = migrate.Find(needs.OthersIPVS)
		n.FeaturesErr = n.tryKernel()
	}
	return n
}

func (n *Node) tryKernel() error {
	conn, err := nft.Open()
	if err != nil {
		return err
	}
	defer conn.Close()
	for _, family := range model.Families {
		serves, err := conn.Serving(family)
		n.TableServes, n.LeftoversErr = n.TableServes || serves, errors.Join(n.LeftoversErr, err)
	}
	n.Refusals, err = tryFeatures(conn.Try, n.Families)
	return err
}

func holders(ctx context.Context, needs Needs, daemon *Daemon) (list []Holder, err error) {
	listeners, err := instance.Listeners()
	byNumber := map[uint16][]instance.Listener{}
	for _, l := range listeners {
		if daemon == nil || !slices.Contains(daemon.Sockets, l.Inode) {
			byNumber[l.Addr.Port()] = append(byNumber[l.Addr.Port()], l)
		}
	}
	for _, p := range needs.Ports {
		for _, l := range byNumber[p.Number] {
			if needs.clashes(p, l.Addr.Addr()) {
				list = append(list, Holder{Listener: l, Port: p})
			}
		}
	}
	var probes errgroup.Group
	probes.SetLimit(32) // a silent listener costs a timeout
	for i := range list {
		probes.Go(func() error {
			switch h := &list[i]; h.Port.Use {
			case HealthServer, MetricsServer:
				h.Proxy = migrate.AnswersAsProxy(ctx, h.Listener)
			case ServiceHealth:
				h.Proxy = migrate.AnswersAsServiceHealth(ctx, h.Listener)
			}
			return nil
		})
	}
	return list, errors.Join(err, probes.Wait())
}

// iptablesBarriers lists the chains that drop by default, by their policy or by a catch-all rule.
func iptablesBarriers(conn *iptables.Conn, id iptables.ID) (list []Barrier, err error) {
	table, err := conn.Read(id, iptables.Forward, iptables.Input)
	for _, hook := range [][2]string{{iptables.Forward, firewall.ForwardChain}, {iptables.Input, firewall.HealthChain}} {
		name, chain := hook[0], table.Chains[hook[0]]
		refusesAll := func(r iptables.Rule) bool {
			return r.Match == iptables.Match{} && (r.Target == iptables.Drop || r.Target == iptables.Reject)
		}
		if chain.DropPolicy || slices.ContainsFunc(chain.Rules, refusesAll) {
			list = append(list, Barrier{
				Families: []model.Family{id.Family}, Forward: name == iptables.Forward,
				Name: id.Program() + " chain " + name, List: id.Program() + " -S " + name,
				Bare: len(chain.Rules) == 0, Managed: true,
				Accepting: slices.ContainsFunc(chain.Rules, iptables.OwnedChain{Name: hook[1]}.IsJump),
			})
		}
	}
	return list, err
}

func barriers() (list []Barrier, err error) {
	conn, err := iptables.Open()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	for _, backend := range iptables.Backends {
		for _, family := range model.Families {
			found, failure := iptablesBarriers(conn, iptables.ID{Backend: backend, Family: family, Name: iptables.Filter})
			list, err = append(list, found...), errors.Join(err, failure)
		}
	}
	policies, policiesErr := nft.DropPolicies()
	for _, p := range policies {
		if (p.Table == "ip filter" || p.Table == "ip6 filter") && slices.Contains(iptables.Builtins[:], p.Chain) {
			continue
		}
		chain := p.Table + " " + p.Chain
		list = append(list, Barrier{Families: p.Families, Forward: p.Forward, Bare: p.Bare, Name: "nftables chain " + chain, List: "nft list chain " + chain})
	}
	return list, errors.Join(err, policiesErr)
}
