package host

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// ipvsLinkName is the dummy device to which IPVS mode binds Service addresses.
const ipvsLinkName = "kube-ipvs0"

// findIPVSLink returns nil if there is no such device.
func findIPVSLink() (netlink.Link, error) {
	link, err := netlink.LinkByName(ipvsLinkName)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("look up %s: %w", ipvsLinkName, err)
	}
	return link, nil
}

// planIPVS finds the IPVS mode's leftovers, other than its chains.
func planIPVS(exclude []netip.Prefix) (removals []removal, err error) {
	link, err := findIPVSLink()
	if err != nil {
		return nil, err
	}
	sets, err := findIPSets()
	if err != nil || link == nil && len(sets) == 0 {
		return nil, err
	}
	services, err := findIPVSServices(link, sets, exclude)
	if err != nil {
		return nil, err
	}

	// The device and the sets are the evidence of which services are
	// kube-proxy's, so they stay until those have gone.
	var found []Leftover
	if len(services) > 0 {
		found = append(found, Leftover{What: count(len(services), "IPVS service")})
	}
	if link != nil {
		found = append(found, Leftover{What: "device " + ipvsLinkName})
	}
	if len(sets) > 0 {
		found = append(found, Leftover{What: count(len(sets), "ipset")})
	}
	return []removal{{found, func(ctx context.Context) error {
		if err := deleteVirtualServices(services); err != nil {
			return err
		}
		if link != nil {
			if err := netlink.LinkDel(link); err != nil {
				return fmt.Errorf("delete %s: %w", ipvsLinkName, err)
			}
		}
		return destroyIPSets(ctx, sets)
	}}}, nil
}

// findIPVSServices returns the IPVS services that are kube-proxy's. They carry
// no owner, and keepalived or kube-vip may have their own. But kube-proxy binds
// their addresses to its device, and lists their addresses and ports in its sets.
func findIPVSServices(link netlink.Link, sets []ipset, exclude []netip.Prefix) ([]virtualService, error) {
	services, err := listVirtualServices()
	if err != nil || len(services) == 0 {
		return nil, err
	}
	local, err := Addresses()
	if err != nil {
		return nil, err
	}
	bound := make(map[netip.Addr]bool)
	if link != nil {
		list, err := netlink.AddrList(link, netlink.FAMILY_ALL)
		if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) { // the sets make up for a gap
			return nil, fmt.Errorf("list the addresses of %s: %w", ipvsLinkName, err)
		}
		for _, a := range list {
			addr := toAddr(a.IP)
			bound[addr] = !slices.ContainsFunc(exclude, func(p netip.Prefix) bool { return p.Contains(addr) })
		}
	}
	listed := make(map[model.Frontend]bool)
	for _, set := range sets {
		for _, f := range set.frontends {
			listed[f] = true
		}
	}
	return slices.DeleteFunc(services, func(s virtualService) bool {
		_, isLocal := slices.BinarySearchFunc(local, s.Addr, netip.Addr.Compare)
		nodePort := isLocal && listed[model.NodePort(s.Family(), s.Protocol, s.Port)]
		return !nodePort && !listed[s.Frontend] && (isLocal || !bound[s.Addr])
	}), nil
}
