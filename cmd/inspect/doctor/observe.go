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
	"github.com/nftproxy/nftproxy/pkg/proxier/migrate"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
)

// Daemon is what a running nftproxy tells the doctor.
type Daemon struct {
	Needs Needs
	// Sockets holds the inodes of its sockets.
	Sockets []uint64
	// Synced is set once its rules are in.
	Synced bool
	// Each of these is empty if all is well.
	Waiting, OutOfTouch, SyncError, ConfigError, ManifestError, NoRetries string
}

// Node is what has been read of a node. Each error is about the fields just above it, which may then be incomplete.
type Node struct {
	Release               string
	ReleaseErr, AccessErr error

	// Daemon is set if an nftproxy has answered. KubeProxy is set if kube-proxy runs instead.
	Daemon    *Daemon
	KubeProxy *migrate.KubeProxy
	DaemonErr error

	Families, Forwards model.PerFamily[bool]
	Addresses          []netip.Addr
	Bridges            []host.Bridge
	LinksErr           error

	Networks []host.Network
	// Unrouted holds, for each family, a Service address to which the host has no route.
	Unrouted    []netip.Addr
	NetworksErr error

	Flows, FlowLimit int
	Untuned          []host.Setting
	// InsertFailed is conntrack's counter, and InsertsFailing how much it rose in a second.
	InsertFailed, InsertsFailing uint64
	Busiest                      Masquerade
	ConntrackErr                 error

	Holders    []Holder
	HoldersErr error

	// The rest is read only with access to nftables.
	Lacks       []ruleset.Lack
	FeaturesErr error

	Barriers []Barrier
	// Ties names other programs' nftables NAT chains that have the same priority as iptables' DNAT.
	Ties        []string
	Calico      bool // its chains are in the firewall
	BarriersErr error

	// Invalid has an entry for each family in which the proxy's rule has dropped invalid packets.
	Invalid []InvalidDrops

	Leftovers []string
	// TableServes is set if an nftables table named kube-proxy is hooked in.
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

// Observe reads this network namespace. daemon is nil if no nftproxy runs here, or if daemonErr says why it did not
// answer.
func Observe(ctx context.Context, needs Needs, daemon *Daemon, daemonErr error) *Node {
	n := &Node{
		Release: host.KernelRelease(), ReleaseErr: host.CheckRelease(), AccessErr: host.CheckAccess(),
		Daemon: daemon, DaemonErr: daemonErr, Families: host.Families(),
	}
	if daemon == nil && daemonErr == nil {
		n.KubeProxy, n.DaemonErr = migrate.FindKubeProxy(ctx, needs.port(HealthServer), needs.port(MetricsServer))
	}
	n.Networks, n.NetworksErr = host.Networks()
	n.Unrouted = unrouted(needs)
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
	if n.AccessErr != nil {
		n.ConntrackErr = errNoAccess
	} else {
		if n.FlowLimit > 0 { // otherwise conntrack may not be loaded, and a netlink request would load it
			n.ConntrackErr = n.watchConntrack()
		}
		n.BarriersErr = n.surveyFirewalls(needs)
		n.Invalid = watchInvalid()
		n.Leftovers, n.LeftoversErr = migrate.Find(needs.OthersIPVS, needs.Settings.IPVS)
		n.FeaturesErr = n.tryKernel(needs)
	}
	return n
}

// unrouted returns the Service addresses to which the host has no route. It tries only one address of each family,
// since one route nearly always covers them all.
func unrouted(needs Needs) (list []netip.Addr) {
	candidates := slices.SortedFunc(slices.Values(needs.ClusterIPs), netip.Addr.Compare)
	for _, cidr := range needs.Settings.ServiceCIDRs {
		candidates = append(candidates, cidr.Addr().Next())
	}
	for _, family := range model.FamiliesIn(needs.Families) {
		i := slices.IndexFunc(candidates, func(a netip.Addr) bool { return model.FamilyOf(a) == family })
		if i >= 0 && host.RouteTo(candidates[i]).Err != nil {
			list = append(list, candidates[i])
		}
	}
	return list
}

func (n *Node) tryKernel(needs Needs) error {
	conn, err := nft.Open()
	if err != nil {
		return err
	}
	defer conn.Close()
	for _, family := range model.Families {
		serves, _, err := conn.Serving(rule.SharedTable, family)
		n.TableServes = n.TableServes || serves
		n.LeftoversErr = errors.Join(n.LeftoversErr, err)
	}
	n.Lacks = kernelTrial{conn.Try, firewall.Try}.lacks(*needs.Settings, n.Families)
	return nil
}

// holders finds the sockets, other than the daemon's, that listen on the ports in needs.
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
