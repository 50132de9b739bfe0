package doctor

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/instance"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/xtables"
	"github.com/nftproxy/nftproxy/pkg/proxier/migrate"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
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

	Leftovers    []host.Leftover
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
		n.Leftovers, n.LeftoversErr = host.FindLeftovers(needs.OthersIPVS...)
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

var iptables = model.PerFamily[string]{"iptables", "ip6tables"}

func iptablesBarrier(family model.Family, variant, chain string) Barrier {
	tool := iptables[family] + variant
	return Barrier{Families: []model.Family{family}, Forward: chain == "FORWARD", Name: tool + " chain " + chain, List: tool + " -S " + chain}
}

func barriers() (list []Barrier, err error) {
	hooks, hooksErr := xtables.ClosedHooks()
	policies, policiesErr := nft.DropPolicies()
	legacy, legacyErr := host.LegacyDropPolicies()
	for _, h := range hooks {
		b := iptablesBarrier(h.Family, "-nft", h.Chain)
		b.Managed, b.Accepting = true, h.Accepting
		// The list of all tables has this chain too.
		table := model.PerFamily[string]{"ip filter", "ip6 filter"}[h.Family]
		if i := slices.IndexFunc(policies, func(p nft.DropPolicy) bool { return p.Table == table && p.Chain == h.Chain }); i >= 0 {
			b.Bare = policies[i].Bare
			policies = slices.Delete(policies, i, i+1)
		}
		list = append(list, b)
	}
	for _, p := range policies {
		chain := p.Table + " " + p.Chain
		list = append(list, Barrier{Families: p.Families, Forward: p.Forward, Bare: p.Bare, Name: "nftables chain " + chain, List: "nft list chain " + chain})
	}
	for _, p := range legacy {
		b := iptablesBarrier(p.Family, "-legacy", p.Chain)
		b.Bare = p.Bare
		list = append(list, b)
	}
	return list, errors.Join(hooksErr, policiesErr, legacyErr)
}
