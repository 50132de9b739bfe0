package host

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Route is how the host itself would reach an address.
type Route struct {
	// Err is set if it cannot, and the rest is then empty.
	Err       error
	Interface string
	Gateway   netip.Addr
	// Local is set for the host's own addresses.
	Local bool
	// Default is set if no narrower route covers the address.
	Default bool
	// Unresolved is set if the next hop does not answer ARP or neighbour discovery.
	Unresolved bool
}

func (r Route) String() string {
	if r.Gateway.IsValid() {
		return fmt.Sprintf("%s for next hop %s", r.Interface, r.Gateway)
	}
	return r.Interface
}

// RouteTo asks the kernel, and sends nothing.
func RouteTo(addr netip.Addr) Route {
	routes, err := netlink.RouteGet(addr.AsSlice())
	switch {
	case errors.Is(err, unix.EINVAL):
		return Route{Err: errors.New("a blackhole route covers it")}
	case err != nil:
		return Route{Err: err}
	case len(routes) == 0:
		return Route{Err: unix.ENETUNREACH}
	}
	r := Route{Gateway: model.AddrOf(routes[0].Gw), Local: routes[0].Type == unix.RTN_LOCAL}
	if link, err := netlink.LinkByIndex(routes[0].LinkIndex); err == nil {
		r.Interface = link.Attrs().Name
	}
	matched, err := netlink.RouteGetWithOptions(addr.AsSlice(), &netlink.RouteGetOptions{FIBMatch: true})
	if err == nil && len(matched) > 0 {
		r.Default = PrefixOf(matched[0].Dst).Bits() <= 0
	}
	neighbours, _ := netlink.NeighList(routes[0].LinkIndex, netlink.FAMILY_ALL) // after an error, Unresolved stays false
	r.Unresolved = slices.ContainsFunc(neighbours, func(n netlink.Neigh) bool {
		isNextHop := model.AddrOf(n.IP) == r.Gateway || !r.Gateway.IsValid() && model.AddrOf(n.IP) == addr
		return isNextHop && n.State&(netlink.NUD_FAILED|netlink.NUD_INCOMPLETE) != 0
	})
	return r
}

// Network is the destination of a route through a link.
type Network struct {
	Prefix    netip.Prefix
	Interface string
	Gateway   netip.Addr
}

// Networks lists the main table's unicast routes, apart from the default ones.
func Networks() (networks []Network, err error) {
	routes, err := netlink.RouteList(nil, netlink.FAMILY_ALL)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return nil, fmt.Errorf("list the host's routes: %w", err)
	}
	names := map[int]string{}
	links, _ := netlink.LinkList() // a route is worth listing without its link's name
	for _, link := range links {
		names[link.Attrs().Index] = link.Attrs().Name
	}
	for _, r := range routes {
		if r.Type == unix.RTN_UNICAST && PrefixOf(r.Dst).Bits() > 0 {
			networks = append(networks, Network{PrefixOf(r.Dst), names[r.LinkIndex], model.AddrOf(r.Gw)})
		}
	}
	return networks, nil
}

// PrefixOf converts what package netlink gives. It keeps the host bits.
func PrefixOf(network *net.IPNet) netip.Prefix {
	if network == nil {
		return netip.Prefix{}
	}
	bits, _ := network.Mask.Size()
	return netip.PrefixFrom(model.AddrOf(network.IP), bits)
}
