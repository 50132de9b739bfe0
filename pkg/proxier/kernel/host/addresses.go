package host

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	// settleTime gathers a burst of changes into one report.
	settleTime = 10 * time.Millisecond
	// resubscribeDelay is the wait before the addresses are listed again after notifications were lost. Without
	// it, a flood of changes would cause a flood of dumps.
	resubscribeDelay = 200 * time.Millisecond
	// maxDumps bounds the attempts to list addresses that keep changing.
	maxDumps = 5
)

// Addresses returns the addresses of the host's interfaces, loopback included,
// sorted and without repeats. It leaves out IPv6 link-local addresses, which
// come and go with every pod, and the Service addresses on kube-ipvs0.
func Addresses() ([]netip.Addr, error) {
	set, err := listAddresses()
	return set.sorted(), err
}

// WatchAddresses calls changed with what [Addresses] would return, whenever that
// differs from the last time. It returns when ctx ends, and logs and retries failures.
func WatchAddresses(ctx context.Context, changed func([]netip.Addr)) {
	var last []netip.Addr
	failing := false
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		err := followAddresses(ctx, func(now []netip.Addr) {
			if !slices.Equal(now, last) {
				last = now
				changed(now)
			}
		})
		if err != nil && !failing {
			klog.ErrorS(err, "Cannot follow the host's addresses, and will keep trying")
		}
		failing = err != nil
	}, resubscribeDelay)
}

// followAddresses lists once and then applies notifications, until ctx ends or
// the kernel drops one.
func followAddresses(ctx context.Context, report func([]netip.Addr)) error {
	updates, done := make(chan netlink.AddrUpdate), make(chan struct{})
	// Subscribing first means that a change is seen twice at worst, never missed.
	if err := netlink.AddrSubscribe(updates, done); err != nil {
		return fmt.Errorf("subscribe to address changes: %w", err)
	}
	defer func() {
		close(done)
		for range updates { // lets the library's goroutine end
		}
	}()
	set, err := listAddresses()
	if err != nil {
		return err
	}
	report(set.sorted())

	var settled <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-settled:
			settled = nil
			report(set.sorted())
		case u, open := <-updates:
			if !open {
				return nil
			}
			if link, _ := IPVSLink(); link != nil { // the device may have been made since the listing
				set.ipvsLink = link.Attrs().Index
			}
			changed := set.update(u.LinkIndex, u.LinkAddress, u.NewAddr)
			if changed && settled == nil {
				settled = time.After(settleTime)
			}
		}
	}
}

// IPVSLinkName is the device to which kube-proxy's ipvs mode binds Service addresses.
const IPVSLinkName = "kube-ipvs0"

// IPVSLink returns nil if there is no such device.
func IPVSLink() (netlink.Link, error) {
	link, err := netlink.LinkByName(IPVSLinkName)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("look up %s: %w", IPVSLinkName, err)
	}
	return link, nil
}

// assignment is an address on a link. One address can have several.
type assignment struct {
	link   int
	prefix netip.Prefix
}

type addressSet struct {
	ipvsLink int // the index of kube-ipvs0, or 0
	all      map[assignment]struct{}
}

func listAddresses() (addressSet, error) {
	set := addressSet{all: make(map[assignment]struct{})}
	link, err := IPVSLink()
	if err != nil {
		return set, err
	}
	if link != nil {
		set.ipvsLink = link.Attrs().Index
	}
	// An interrupted dump can miss addresses, but all that it returns are real. So the results of the attempts are
	// merged.
	for range maxDumps {
		list, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
		if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
			return set, fmt.Errorf("list the host's addresses: %w", err)
		}
		for _, a := range list {
			set.update(a.LinkIndex, *a.IPNet, true)
		}
		if err == nil {
			break
		}
	}
	return set, nil
}

// update records an address or its removal, and reports whether that was news.
func (s addressSet) update(link int, network net.IPNet, present bool) bool {
	addr := model.AddrOf(network.IP)
	if !addr.IsValid() || link == s.ipvsLink || addr.Is6() && addr.IsLinkLocalUnicast() {
		return false
	}
	key := assignment{link, PrefixOf(&network)}
	_, had := s.all[key]
	if present {
		s.all[key] = struct{}{}
	} else {
		delete(s.all, key)
	}
	return had != present
}

func (s addressSet) sorted() []netip.Addr {
	addrs := make([]netip.Addr, 0, len(s.all))
	for a := range s.all {
		addrs = append(addrs, a.prefix.Addr())
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(addrs)
}
