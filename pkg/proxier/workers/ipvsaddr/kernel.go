package ipvsaddr

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	// routeProtocol tells our routes from others'. No routing daemon in rt_protos has it.
	routeProtocol = 110
	// routeMetric lets any other route to the same address win.
	routeMetric = 1 << 30

	maxDumps = 10

	resolved = netlink.NUD_REACHABLE | netlink.NUD_STALE | netlink.NUD_DELAY | netlink.NUD_PROBE | netlink.NUD_PERMANENT
)

// readNetwork fails rather than use an interrupted dump. If that missed the default route, every Service address
// would seem to need a route of ours.
func readNetwork() (*network, error) {
	n := &network{routes: map[netip.Prefix]bool{}, taken: map[netip.Addr]bool{}, ours: map[netip.Addr]netip.Addr{}}
	err := netfilter.Repeat(maxDumps, netlink.ErrDumpInterrupted, n.readRoutes)
	if err == nil {
		err = netfilter.Repeat(maxDumps, netlink.ErrDumpInterrupted, n.readAddresses)
	}
	if err != nil {
		return nil, fmt.Errorf("list the host's routes and addresses: %w", err)
	}
	return n, nil
}

func (n *network) readRoutes() error {
	routes, err := netlink.RouteList(nil, netlink.FAMILY_ALL)
	for _, r := range routes {
		to := host.PrefixOf(r.Dst)
		if !to.IsValid() {
			continue // of another family, such as MPLS
		}
		if r.Protocol == routeProtocol && r.Priority == routeMetric {
			n.ours[to.Addr()] = model.AddrOf(r.Src)
			continue
		}
		n.routes[to] = n.routes[to] || r.Type == unix.RTN_UNICAST
		n.taken[model.AddrOf(r.Gw)] = true
		if lengths := &n.lengths[model.FamilyOf(to.Addr())]; !slices.Contains(*lengths, to.Bits()) {
			*lengths = append(*lengths, to.Bits())
			slices.SortFunc(*lengths, func(a, b int) int { return cmp.Compare(b, a) })
		}
	}
	return err
}

func (n *network) readAddresses() error {
	device, deviceErr := host.IPVSLink()
	addresses, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	for _, a := range addresses {
		own := hostAddress{host.PrefixOf(a.IPNet), a.LinkIndex}
		if own.Addr().IsGlobalUnicast() && (device == nil || a.LinkIndex != device.Attrs().Index) {
			n.own = append(n.own, own)
			n.taken[own.Addr()] = true
		}
	}
	neighbours, neighbourErr := netlink.NeighList(0, netlink.FAMILY_V4)
	for _, neighbour := range neighbours {
		if neighbour.State&resolved != 0 {
			n.taken[model.AddrOf(neighbour.IP)] = true
		}
	}
	return errors.Join(deviceErr, err, neighbourErr)
}

func single(addr netip.Addr) *net.IPNet {
	return &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(addr.BitLen(), addr.BitLen())}
}

func routeTo(addr netip.Addr) *netlink.Route {
	return &netlink.Route{Dst: single(addr), Protocol: routeProtocol, Priority: routeMetric}
}

// putRoutes makes our routes match wanted. Each goes through the link that has the source address. It only lets
// connect() succeed, and no packet leaves by it: the kernel routes a packet again after DNAT, and the rules refuse
// one that has no endpoint.
func (n *network) putRoutes(wanted map[netip.Addr]bool, nodeIPs model.PerFamily[netip.Addr]) (failure error) {
	for addr := range n.ours {
		if !wanted[addr] {
			failure = cmp.Or(failure, deleteRoute(addr))
		}
	}
	for addr := range wanted {
		family := model.FamilyOf(addr)
		source, exists := n.source(family, nodeIPs[family])
		if !exists || n.ours[addr] == source.Addr() {
			continue
		}
		r := routeTo(addr)
		r.LinkIndex, r.Src = source.link, source.Addr().AsSlice()
		if err := netlink.RouteReplace(r); err != nil && failure == nil {
			failure = fmt.Errorf("add a route from %s: %w", source.Addr(), err)
		}
	}
	return failure
}

func deleteRoute(addr netip.Addr) error {
	if err := netlink.RouteDel(routeTo(addr)); err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("delete the route to %s: %w", addr, err)
	}
	return nil
}

// RemoveRoutes deletes the routes that a [Worker] has added.
func RemoveRoutes() error {
	n, err := readNetwork()
	if err != nil {
		return err
	}
	return n.putRoutes(nil, model.PerFamily[netip.Addr]{})
}

// bind adds addresses to kube-ipvs0, and makes that device if it is missing. The device stays down, like
// kube-proxy's. The kernel treats its IPv4 addresses as local all the same.
func bind(addresses []netip.Addr) error {
	if len(addresses) == 0 {
		return nil
	}
	device, err := host.IPVSLink()
	if err == nil && device == nil {
		device = &netlink.Dummy{LinkAttrs: netlink.LinkAttrs{Name: host.IPVSLinkName}}
		err = netlink.LinkAdd(device)
	}
	if err != nil {
		return fmt.Errorf("add %s, which needs the module dummy: %w", host.IPVSLinkName, err)
	}
	for _, addr := range addresses {
		if err := netlink.AddrAdd(device, &netlink.Addr{IPNet: single(addr)}); err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("add %s to %s: %w", addr, host.IPVSLinkName, err)
		}
	}
	return nil
}

func unbind(addresses []netip.Addr) error {
	device, err := host.IPVSLink()
	if device == nil {
		return err
	}
	for _, addr := range addresses {
		if err := netlink.AddrDel(device, &netlink.Addr{IPNet: single(addr)}); err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
			return fmt.Errorf("remove %s from %s: %w", addr, host.IPVSLinkName, err)
		}
	}
	return nil
}
