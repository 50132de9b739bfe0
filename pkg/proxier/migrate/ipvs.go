package migrate

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// drainPauses are the waits between two looks at the remaining IPVS connections. They grow, since one connection
// may last for weeks.
var drainPauses = wait.Backoff{Duration: 2 * time.Second, Factor: 1.05, Cap: time.Minute, Steps: math.MaxInt}

// ipvsLeftovers is what kube-proxy's ipvs mode leaves besides its chains. kube-ipvs0 and the ipsets are removed
// last. They show which IPVS services are kube-proxy's, which a later run must know if this one is cut short.
type ipvsLeftovers struct {
	services []virtualService
	link     netlink.Link // kube-ipvs0, or nil
	bound    map[netip.Addr]netlink.Addr
	sets     []string
	// stays reports whether an address must stay bound.
	stays func(netip.Addr) bool
}

// spare takes off the list what must stay: everything of an IP family that we do not serve, and the addresses that
// we want bound.
func (l *ipvsLeftovers) spare(s Successor) {
	l.services = slices.DeleteFunc(l.services, func(v virtualService) bool { return !s.Families[v.Family()] })
	l.sets = slices.DeleteFunc(l.sets, func(name string) bool {
		if strings.HasPrefix(name, "KUBE-6-") {
			return !s.Families[model.IPv6]
		}
		return !s.Families[model.IPv4]
	})
	l.stays = func(addr netip.Addr) bool { return !s.Families[model.FamilyOf(addr)] || s.Binds(addr) }
}

// findIPVS lists the leftovers. After an error the list is empty, but not nil.
func findIPVS(exclude []netip.Prefix) (*ipvsLeftovers, error) {
	none := &ipvsLeftovers{stays: func(netip.Addr) bool { return false }}
	link, err := host.IPVSLink()
	if err != nil {
		return none, err
	}
	sets, listed, err := findIPSets()
	if err != nil || link == nil && len(sets) == 0 {
		return none, err
	}
	bound, err := boundAddresses(link)
	if err != nil {
		return none, err
	}
	local, err := host.Addresses()
	if err != nil {
		return none, err
	}
	services, err := listVirtualServices()
	if err != nil {
		return none, err
	}

	// An IPVS service does not say who made it, and keepalived or kube-vip may have their own. It is kube-proxy's
	// if the ipsets list it, as a frontend or as a NodePort on an address of the host. It is also kube-proxy's if
	// its address is on kube-ipvs0 and outside ipvs.excludeCIDRs.
	others := func(s virtualService) bool {
		if listed[s.Frontend] {
			return false
		}
		if slices.Contains(local, s.Addr) {
			return !listed[model.NodePort(s.Family(), s.Protocol, s.Port)]
		}
		_, isBound := bound[s.Addr]
		return !isBound || slices.ContainsFunc(exclude, func(p netip.Prefix) bool { return p.Contains(s.Addr) })
	}
	return &ipvsLeftovers{slices.DeleteFunc(services, others), link, bound, sets, none.stays}, nil
}

func boundAddresses(link netlink.Link) (map[netip.Addr]netlink.Addr, error) {
	if link == nil {
		return nil, nil
	}
	list, err := netlink.AddrList(link, netlink.FAMILY_ALL)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) { // the ipsets also name kube-proxy's services
		return nil, fmt.Errorf("list the addresses of %s: %w", host.IPVSLinkName, err)
	}
	bound := map[netip.Addr]netlink.Addr{}
	for _, a := range list {
		bound[model.AddrOf(a.IP)] = a
	}
	return bound, nil
}

func (l *ipvsLeftovers) describe() (found []string) {
	if len(l.services) > 0 {
		found = append(found, model.Count(len(l.services), "IPVS service"))
	}
	if l.link != nil {
		found = append(found, "device "+host.IPVSLinkName)
	}
	if len(l.sets) > 0 {
		found = append(found, model.Count(len(l.sets), "ipset"))
	}
	return found
}

// drain deletes each IPVS service, and then its address, once its connections have ended. New connections never
// reach IPVS, because our DNAT comes first. An address also waits for the node's own sockets: see [ownSources].
func (l *ipvsLeftovers) drain(ctx context.Context, conn *iptables.Conn, s Successor) error {
	total, announced := len(l.services), false
	err := drainPauses.DelayFunc().Until(ctx, true, true, func(ctx context.Context) (done bool, err error) {
		connections, err := l.deleteIdleServices()
		if err != nil {
			return false, err
		}
		if err := l.unbindUnused(); err != nil {
			return false, err
		}
		if connections == 0 && !l.hasLeavingAddress() {
			return true, nil
		}
		if !announced {
			klog.InfoS("Keeping kube-proxy's IPVS services until their connections end",
				"services", len(l.services), "connections", connections)
			announced = true
		}
		return false, l.masqueradeBound(ctx, conn, s)
	})
	if err == nil && total > 0 {
		logRemoved(model.Count(total, "IPVS service"))
	}
	return err
}

// deleteIdleServices deletes the services that have no connection, and counts the connections of the rest. UDP
// services are deleted at once. A busy UDP flow would never end, and our rules translate its next datagram.
func (l *ipvsLeftovers) deleteIdleServices() (connections int, err error) {
	var busy []virtualService
	for _, s := range l.services {
		n := 0
		if s.Protocol != model.UDP {
			n, err = s.quiesce()
		}
		if err == nil && n == 0 {
			err = s.delete()
		}
		if err != nil {
			return 0, err
		}
		if n > 0 {
			connections += n
			busy = append(busy, s)
		}
	}
	l.services = busy
	return connections, nil
}

func (l *ipvsLeftovers) hasLeavingAddress() bool {
	return slices.ContainsFunc(slices.Collect(maps.Keys(l.bound)), func(addr netip.Addr) bool { return !l.stays(addr) })
}

// unbindUnused removes from kube-ipvs0 the addresses that nothing needs. An IPVS service needs its address, since
// IPVS sees only packets for local addresses. So does a socket of the node that has it as its source.
func (l *ipvsLeftovers) unbindUnused() error {
	used, err := ownSources()
	if err != nil {
		return err
	}
	for _, s := range l.services {
		used[s.Addr] = true
	}
	unbound, err := l.unbind(func(addr netip.Addr) bool { return used[addr] || l.stays(addr) })
	if len(unbound) == 0 {
		return err
	}
	// The node may have opened a connection between the listing and the removal. Put its address back, and TCP
	// will retransmit what was lost.
	late, lateErr := ownSources()
	for addr := range late {
		if binding, gone := unbound[addr]; gone {
			l.bound[addr] = binding
			if err := netlink.AddrAdd(l.link, &netlink.Addr{IPNet: binding.IPNet}); err != nil {
				return fmt.Errorf("put %s back on %s: %w", addr, host.IPVSLinkName, err)
			}
		}
	}
	return errors.Join(err, lateErr)
}

// unbind returns the addresses that it has removed, also after an error.
func (l *ipvsLeftovers) unbind(keep func(netip.Addr) bool) (map[netip.Addr]netlink.Addr, error) {
	unbound := map[netip.Addr]netlink.Addr{}
	for addr, binding := range l.bound {
		if keep(addr) {
			continue
		}
		err := netlink.AddrDel(l.link, &binding)
		if err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
			return unbound, fmt.Errorf("remove %s from %s: %w", addr, host.IPVSLinkName, err)
		}
		unbound[addr] = binding
		delete(l.bound, addr)
	}
	return unbound, nil
}

// masqueradeBound marks for masquerading the node's own new connections to Service addresses that are still bound.
// The kernel gives such a connection the Service address as its source, and a pod on another node could not reply
// to that. The rules go in one of kube-proxy's chains, so that kube-proxy overwrites them after a rollback.
func (l *ipvsLeftovers) masqueradeBound(ctx context.Context, conn *iptables.Conn, s Successor) error {
	for _, family := range model.FamiliesIn(s.Families) {
		chain := iptables.OwnedChain{
			Name: ipvsOutputChain, Hooks: []string{iptables.Output}, JumpComment: "kubernetes ipvs access filter",
		}
		for _, addr := range slices.SortedFunc(maps.Keys(l.bound), netip.Addr.Compare) {
			if model.FamilyOf(addr) == family {
				match := iptables.Match{Source: netip.PrefixFrom(addr, addr.BitLen()), States: iptables.New}
				chain.Rules = append(chain.Rules, iptables.Rule{Match: match, Target: iptables.SetMark, Bits: s.Mark})
			}
		}
		id := iptables.ID{Backend: iptables.Legacy, Family: family, Name: iptables.Filter}
		legacy, err := conn.Read(id, drainChains...)
		if err != nil {
			return err
		}
		if len(legacy.Chains) == 0 {
			id.Backend = iptables.NFT
		}
		plan := chain.Ensure
		if len(chain.Rules) == 0 {
			plan = chain.Remove
		}
		if _, err := conn.Edit(ctx, id, chain.Chains(), plan); err != nil {
			return err
		}
	}
	return nil
}

// remove deletes all the leftovers at once, without waiting for connections to end.
func (l *ipvsLeftovers) remove(ctx context.Context) error {
	for _, s := range l.services {
		if err := s.delete(); err != nil {
			return err
		}
	}
	if len(l.services) > 0 {
		logRemoved(model.Count(len(l.services), "IPVS service"))
	}
	if err := l.removeLink(); err != nil {
		return err
	}
	return l.removeSets(ctx)
}

// removeLink deletes the device or, if some of its addresses stay, the others.
func (l *ipvsLeftovers) removeLink() error {
	if l.link == nil {
		return nil
	}
	if slices.ContainsFunc(slices.Collect(maps.Keys(l.bound)), l.stays) {
		_, err := l.unbind(l.stays)
		return err
	}
	if err := netlink.LinkDel(l.link); err != nil {
		return fmt.Errorf("delete %s: %w", host.IPVSLinkName, err)
	}
	logRemoved("device " + host.IPVSLinkName)
	return nil
}

func (l *ipvsLeftovers) removeSets(ctx context.Context) (err error) {
	for _, name := range l.sets {
		err = errors.Join(err, destroyIPSet(ctx, name))
	}
	if err == nil && len(l.sets) > 0 {
		logRemoved(model.Count(len(l.sets), "ipset"))
	}
	return err
}
