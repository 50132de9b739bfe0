package host

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/xtables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Leftover is something that kube-proxy's iptables or IPVS mode left behind.
type Leftover struct {
	// What names it, for example "12 iptables-nft chains (IPv4)".
	What string `json:"what"`
	// Fix says how to remove it by hand. It is empty if nftproxy can remove it.
	Fix string `json:"fix,omitempty"`
}

func (l Leftover) String() string { return l.What }

// removal is leftovers of one kind, and the way to remove them.
type removal struct {
	found  []Leftover
	remove func(context.Context) error
}

// FindLeftovers lists kube-proxy's leftovers. It changes nothing, and loads no
// kernel module for iptables, ipset or IPVS. After an error the list is partial.
//
// An IPVS service in one of exclude, which is ipvs.excludeCIDRs, counts only if
// kube-proxy's own ipsets list its very address and port.
func FindLeftovers(exclude ...netip.Prefix) (found []Leftover, err error) {
	removals, err := planRemovals(exclude)
	for _, r := range removals {
		found = append(found, r.found...)
	}
	return found, err
}

// RemoveLeftovers removes what [FindLeftovers] finds, and returns what it
// removed. The error names the rest. Call it once nftproxy's rules are
// in, the accept rules of package xtables included.
//
// It leaves route_localnet on. Connections that kube-proxy translated from a
// localhost NodePort need it for as long as they last, others may rely on it,
// and the rule that makes it safe stays too, in KUBE-FIREWALL.
func RemoveLeftovers(ctx context.Context, exclude ...netip.Prefix) (removed []Leftover, err error) {
	removals, err := planRemovals(exclude)
	for _, r := range removals {
		if failure := r.remove(ctx); failure != nil {
			err = errors.Join(err, fmt.Errorf("remove kube-proxy's %s: %w", r.found[0], failure))
		} else {
			removed = append(removed, r.found...)
		}
	}
	return removed, err
}

// planRemovals puts chains before ipsets, which cannot go while a rule uses them.
func planRemovals(exclude []netip.Prefix) (all []removal, err error) {
	ipvs := func() ([]removal, error) { return planIPVS(exclude) }
	for _, plan := range []func() ([]removal, error){planChains, planLegacy, ipvs} {
		removals, failure := plan()
		all = append(all, removals...)
		if failure != nil {
			err = errors.Join(err, fmt.Errorf("look for kube-proxy's leftovers: %w", failure))
		}
	}
	return all, err
}

func planChains() ([]removal, error) {
	chains, err := xtables.FindLeftovers()
	var found []Leftover
	for _, family := range model.Families {
		if chains[family] > 0 {
			found = append(found, Leftover{What: fmt.Sprintf("%s (%s)", count(chains[family], "iptables-nft chain"), family)})
		}
	}
	if len(found) == 0 {
		return nil, err
	}
	return []removal{{found, xtables.RemoveLeftovers}}, err
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
