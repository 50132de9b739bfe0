// Package migrate knows kube-proxy: how to tell that it runs, what it leaves on a node, and how that is taken over
// and removed.
//
// A takeover goes in this order, so that no connection fails:
//
//  1. [ReadFootprint] says whether kube-proxy's rules carry traffic while nftproxy starts.
//  2. [ReadAffinity] reads kube-proxy's affinity records, for the first load.
//  3. Our rules go in, and one transaction sends new connections to them.
//  4. [TakeOver] removes kube-proxy's iptables chains. Connections that they translated carry on, because
//     conntrack holds the translation.
//  5. IPVS does not leave its translations to conntrack, so each IPVS service is removed only when its
//     connections have ended.
//
// This package deals only with what kube-proxy has left. The rest of the hand-over with a live kube-proxy, in both
// directions, is here:
//
//	cmd/proxy/internal/daemon/doc.go       When the daemon waits, takes over and gives way. It runs steps 1, 2, 4 and 5.
//	pkg/proxier/handover.go                Says when packets reach our rules, so that the old ones may go.
//	pkg/proxier/workers/firewall           Step 3 in iptables and ipvs modes: rewrites the chains that both proxies have.
//	pkg/proxier/kernel/nft/load.go         Step 3 in nftables mode: takes over the base chains of the shared table.
//	pkg/proxier/kernel/nft/stale.go        Deletes the chains and sets of kube-proxy's nftables mode.
//	pkg/proxier/kernel/nft/withdraw.go     Takes our objects out of the shared table, and leaves kube-proxy's.
package migrate

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Find describes kube-proxy's leftovers, for example "12 iptables-nft chains". It
// changes nothing, and loads no kernel module. After an error the list is partial.
//
// An IPVS service in one of exclude, which is ipvs.excludeCIDRs, counts only if
// kube-proxy's own ipsets list its very address and port. In ipvs mode the
// device kube-ipvs0 may be ours, and does not count.
func Find(exclude []netip.Prefix, ipvsMode bool) ([]string, error) {
	conn := new(iptables.Conn)
	defer conn.Close()
	chains, chainsErr := findChains(conn)
	ipvs, ipvsErr := findIPVS(exclude)
	if ipvsMode {
		ipvs.link = nil
	}
	return append(chains, ipvs.describe()...), errors.Join(chainsErr, ipvsErr)
}

// Remove deletes all leftovers at once, which cuts the connections that IPVS carries.
// The chains of package firewall may lead to them, and must go first.
func Remove(ctx context.Context, exclude []netip.Prefix) error {
	conn := new(iptables.Conn)
	defer conn.Close()
	ipvs, err := findIPVS(exclude)
	// The chains go first, because the kernel refuses to destroy an ipset that a rule uses.
	return errors.Join(err, removeChains(ctx, conn, bothFamilies, nil), ipvs.remove(ctx))
}

// Successor is what a takeover must know about nftproxy, which succeeds kube-proxy.
type Successor struct {
	// Families holds the IP families in which our rules serve. In the others, kube-proxy's rules are left alone.
	Families model.PerFamily[bool]
	// Mark is our masquerade mark.
	Mark uint32
	// Exclude is as for [Find].
	Exclude []netip.Prefix
	// Binds reports whether we want an address to stay on kube-ipvs0.
	Binds func(netip.Addr) bool
}

// TakeOver removes the leftovers without cutting a connection. It returns when
// all is gone or ctx ends, and the next call resumes.
func TakeOver(ctx context.Context, s Successor) {
	backoff := wait.Backoff{Duration: time.Second, Factor: 4, Steps: 5, Cap: 5 * time.Minute}
	_ = backoff.DelayFunc().Until(ctx, true, true, func(ctx context.Context) (bool, error) { // fails only with ctx
		err := s.takeOver(ctx)
		if err != nil && ctx.Err() == nil {
			klog.ErrorS(err, "Cannot remove all of kube-proxy's leftovers, and will keep trying")
		}
		return err == nil, nil
	})
}

func (s Successor) takeOver(ctx context.Context) error {
	conn := new(iptables.Conn)
	defer conn.Close()
	ipvs, err := findIPVS(s.Exclude)
	if err != nil {
		return errors.Join(err, removeChains(ctx, conn, s.Families, drainChains))
	}
	ipvs.spare(s)
	if len(ipvs.services) > 0 || ipvs.hasLeavingAddress() {
		if err := removeChains(ctx, conn, s.Families, drainChains); err != nil {
			return err
		}
		if err := ipvs.drain(ctx, conn, s); err != nil {
			return err
		}
	}
	// The addresses must go before KUBE-IPVS-FILTER does. Without that chain, the node's own ports would answer at
	// them.
	if err := ipvs.removeLink(); err != nil {
		return err
	}
	return errors.Join(removeChains(ctx, conn, s.Families, nil), ipvs.removeSets(ctx))
}

func logRemoved(what string) { klog.InfoS("Removed what kube-proxy left", "what", what) }
