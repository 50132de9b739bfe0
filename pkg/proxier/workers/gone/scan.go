package gone

import (
	"context"
	"net/netip"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
)

const (
	// A scan keeps at most maxFlows stranded flows, and as many again whose clients are waiting.
	// That is enough, since one flow can show that a pod is gone, and all its flows are then ended.
	maxFlows = 4096

	// A scan reads the whole conntrack table, which is costly on a busy node. So the pause between scans grows from
	// shortestPause up to longestPause, until they take one part in scanShare of a core, on average over longestPause.
	shortestPause, longestPause, scanShare = 2 * time.Second, time.Minute, 50
)

// scanner finds one family's stranded flows.
type scanner struct {
	*runner.Runner
	family model.Family
	rules  Rules
	table  conntrack.Table
	// paidAt is when the scans so far will be within their share of the processor. Each scan moves it on by
	// scanShare times its cost. It stays within longestPause of the present, which bounds both credit and debt.
	paidAt time.Time

	// found holds the result of the last scan by the flows' IDs, until a round takes it.
	found atomic.Pointer[map[uint32]conntrack.Flow]
	done  func()
}

func newScanner(family model.Family, rules Rules, done func()) *scanner {
	s := &scanner{family: family, rules: rules, done: done}
	pause := func(_, _ time.Duration) time.Duration {
		return min(max(time.Until(s.paidAt), shortestPause), longestPause)
	}
	s.Runner = runner.NewPaced(s.scan, pause, longestPause)
	return s
}

func (s *scanner) run(ctx context.Context) {
	defer s.table.Close()
	s.Run(ctx)
}

func (s *scanner) scan(ctx context.Context) error {
	if err := runner.Sleep(ctx, conntrack.Settle); err != nil {
		return err
	}
	found, overflowed := map[uint32]conntrack.Flow{}, false
	timeouts := conntrack.ReadTimeouts()
	runtime.LockOSThread() // for conntrack.Spent
	defer runtime.UnlockOSThread()
	began := conntrack.Spent()
	err := s.table.Dump(serviceFlows(s.family), func(f conntrack.Flow) error {
		switch {
		case stranded(f, s.rules) == nil:
		case len(found) < maxFlows, len(found) < 2*maxFlows && isWaiting(f, &timeouts):
			found[f.ID] = f.Clone()
		default:
			overflowed = true
		}
		return ctx.Err()
	})
	cost := conntrack.Spent() - began
	debt := max(time.Until(s.paidAt), -longestPause) + scanShare*cost
	s.paidAt = time.Now().Add(min(debt, longestPause))
	klog.V(4).InfoS("Listed the connections to endpoints that have left", "family", s.family, "connections", len(found), "cost", cost)
	if err != nil {
		if ctx.Err() == nil {
			klog.ErrorS(err, "Cannot list the connections to endpoints that have left, and will retry", "family", s.family)
		}
		return err
	}
	if overflowed {
		s.Wake() // the next scan finds those of the rest that have begun to wait
	}
	s.found.Store(&found)
	s.done()
	return nil
}

func serviceFlows(family model.Family) conntrack.Filter {
	return conntrack.Filter{Family: family, Protocol: model.TCP, Translated: true}
}

// stranded returns a flow's frontend if the flow is open, and its pod no longer serves that frontend.
func stranded(f conntrack.Flow, rules Rules) *ruleset.FrontendRules {
	if f.State == conntrack.Closed {
		return nil
	}
	r := rules.Match(model.FrontendAt(f.Destination, f.Protocol))
	// An endpoint on this node's own address is never stranded. The rules do not note its replies, and the node is alive.
	if r == nil || serves(r.Port.Serving, f.Target.Addr()) || rules.Host().Has(f.Target.Addr()) {
		return nil
	}
	return r
}

// serves reports whether a pod is in the list. It ignores ports, since a pod whose targetPort has changed is still ready.
func serves(serving plan.Backends, pod netip.Addr) bool {
	i, _ := serving.Index(netip.AddrPortFrom(pod, 0))
	return i < len(serving) && serving[i].Addr == pod
}

func losesEndpoint(before, after plan.Backends) bool { return slices.Contains(before.Match(after), -1) }
