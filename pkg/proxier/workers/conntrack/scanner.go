package conntrack

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
)

const (
	// A packet that met the old rules can add its entry up to settle after the commit. So a scan that begins
	// sooner than that after a request is followed by another.
	settle = conntrack.Settle
	// patience is how long a stale TCP attempt gets to be answered, since the endpoint may still accept it. A
	// conntrack entry does not give its age, so the time counts from the scan that finds it.
	patience = 500 * time.Millisecond
	// maxAttempts bounds the flows held for a second look. Any more TCP attempts
	// wait for another scan.
	maxAttempts = 16384
	// maxLookups is the number of calls to mayHave that cost about as much as a scan.
	maxLookups = 2048

	longestPause = 10 * time.Second
	lastRetry    = 30 * time.Second
)

// table is one scope of the conntrack table. It is used by one goroutine.
type table interface {
	// dump calls visit for every flow, until it returns an error. visit may
	// call the other methods.
	dump(visit func(flow) error) error
	// mayHave reports, at little cost, whether an endpoint may have flows that its leaving makes stale.
	mayHave(endpoint netip.Addr) bool
	// Get reads a flow again. It and Delete give errGone if it has ended.
	Get(flow) (flow, error)
	Delete(flow) error
	// spent is the clock for what the other calls cost: see [conntrack.Spent].
	spent() time.Duration
	Close()
}

// scanner keeps one scope free of stale flows.
type scanner struct {
	scope
	table    table
	services Services
	metrics  *metrics.Metrics
	runner   *runner.Runner
	reading  time.Duration // what the last scan spent reading the table
	skipped  bool          // the last run had no need to scan

	mu sync.Mutex
	// The pending requests, each with the time when it was last made. requested asks for a scan in any case, and
	// is zero if nobody has. departed holds endpoints that need a scan only if they have flows. retired holds
	// frontends that are gone.
	requested time.Time
	departed  map[netip.Addr]time.Time
	retired   map[model.Frontend]time.Time
}

func newScanner(sc scope, t table, services Services, m *metrics.Metrics) *scanner {
	s := &scanner{
		scope: sc, table: t, services: services, metrics: m,
		retired: map[model.Frontend]time.Time{}, departed: map[netip.Addr]time.Time{},
	}
	s.runner = runner.NewPaced(s.scan, s.pause, lastRetry)
	return s
}

func (s *scanner) run(ctx context.Context) {
	defer s.table.Close()
	s.runner.Run(ctx)
}

// pause limits the share of a core that scans take.
func (s *scanner) pause(_, took time.Duration) time.Duration {
	if s.skipped {
		return 2 * settle
	}
	if s.protocol == model.TCP {
		// A SYN is repeated only after a second, so haste gains little.
		return min(max(time.Second-took, 50*s.reading), longestPause)
	}
	return min(max(500*time.Millisecond, 5*s.reading), longestPause)
}

// request asks for a scan, and marks any given frontends as retired.
func (s *scanner) request(retired ...model.Frontend) {
	s.mu.Lock()
	s.requested = time.Now()
	for _, f := range retired {
		s.retired[f] = s.requested
	}
	s.mu.Unlock()
	s.runner.Wake()
}

// requestFor asks for a scan only if one of the endpoints may have flows.
//
// The frontends are retired even if no endpoint is given. A Service may lose its endpoints in one commit and be
// deleted in the next, and the scan for the first commit must still recognize its flows.
func (s *scanner) requestFor(endpoints []netip.Addr, retired ...model.Frontend) {
	if len(endpoints)+len(retired) == 0 {
		return
	}
	s.mu.Lock()
	now := time.Now()
	for _, addr := range endpoints {
		s.departed[addr] = now
	}
	for _, f := range retired {
		s.retired[f] = now
	}
	s.mu.Unlock()
	s.runner.Wake()
}

// needed reports whether the pending requests call for a scan.
func (s *scanner) needed() bool {
	s.mu.Lock()
	requested := !s.requested.IsZero()
	departed := slices.Collect(maps.Keys(s.departed))
	s.mu.Unlock()
	return requested || len(departed) > maxLookups || slices.ContainsFunc(departed, s.table.mayHave)
}

func (s *scanner) isRetired(f model.Frontend) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, ok := s.retired[f]
	return ok
}

func (s *scanner) stale(f flow) bool {
	answeredTCP := s.protocol == model.TCP && f.State != conntrack.Unanswered
	if answeredTCP || !stale(f, s.services, s.isRetired) {
		return false
	}
	// The kernel uses new rules a moment before s.services shows them. In that moment a flow to a new endpoint
	// looks like a flow to one that has gone. So wait for any commit that is under way, and judge again.
	upcoming := s.services.CatchUpOn(model.FrontendAt(f.Destination, f.Protocol))
	if upcoming != nil && !staleUnder(upcoming, f) {
		s.request() // the commit may yet be undone
		return false
	}
	return stale(f, s.services, s.isRetired)
}

// scan does steps 2 to 5 of the package comment.
func (s *scanner) scan(ctx context.Context) error {
	began := time.Now()
	covered := began.Add(-settle) // this scan serves the requests that were made up to then
	s.skipped = !s.needed()
	if s.skipped {
		if !s.finish(covered) {
			s.runner.Wake()
		}
		return nil
	}
	held, err := s.sweep(ctx)
	s.metrics.ObserveFlowScan(s.family, time.Since(began))
	if err == nil && s.protocol == model.TCP {
		err = s.revisit(ctx, held)
	} else if err == nil {
		err = s.deleteReversed(ctx, held)
	}
	if err != nil {
		if ctx.Err() == nil {
			klog.ErrorS(err, "Cannot remove stale flows, and will retry", "family", s.family, "protocol", s.protocol)
		}
		return err
	}
	// If held was full, flows may have been left out, so the requests stay for another scan.
	if len(held) == maxAttempts || !s.finish(covered) {
		s.runner.Wake()
	}
	return nil
}

// sweep dumps the scope, and deletes stale UDP and SCTP flows. It returns the flows that need a second look: for
// TCP the stale attempts, and otherwise the deleted flows that had no DNAT.
func (s *scanner) sweep(ctx context.Context) (held []flow, err error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	began := s.table.spent()
	var deleting time.Duration // not counted as reading, since the next scan will not have to delete these flows again
	hold := func(f flow) {
		if len(held) < maxAttempts {
			held = append(held, f.Clone())
		}
	}
	err = s.table.dump(func(f flow) error {
		switch {
		case !s.stale(f):
		case s.protocol == model.TCP:
			hold(f)
		default:
			before := s.table.spent()
			err := s.delete(f)
			deleting += s.table.spent() - before
			if err != nil {
				return err
			}
			if f.Target == f.Destination {
				hold(f)
			}
		}
		return ctx.Err()
	})
	s.reading = s.table.spent() - began - deleting
	return held, err
}

// revisit gives TCP attempts time to be answered, and deletes those that were not.
func (s *scanner) revisit(ctx context.Context, attempts []flow) error {
	_, err := s.deleteLater(ctx, patience, attempts, func(then, now flow) bool { return now.ID == then.ID && s.stale(now) })
	return err
}

// deleteReversed checks that deleted flows without DNAT stay deleted. If a reply was on its way, conntrack takes
// it for the first packet of a new flow, from the server to the client. The client's packets then count as replies
// in that flow, and never meet the NAT rules. So such an entry is deleted too.
func (s *scanner) deleteReversed(ctx context.Context, deleted []flow) (err error) {
	const rounds = 5 // a further reply can bring the entry back again
	reversed := func(then, now flow) bool { return now.Destination != then.Destination }
	for i := 0; i < rounds && err == nil; i++ {
		deleted, err = s.deleteLater(ctx, settle, deleted, reversed)
	}
	return err
}

// deleteLater waits, and then reads the entry that now has each flow's addresses and ports. It deletes those for
// which condemned holds, and returns the flows concerned.
func (s *scanner) deleteLater(
	ctx context.Context, wait time.Duration, flows []flow, condemned func(then, now flow) bool,
) (deleted []flow, err error) {
	if len(flows) == 0 {
		return nil, nil
	}
	if err := runner.Sleep(ctx, wait); err != nil {
		return nil, err
	}
	for _, then := range flows {
		now, err := s.table.Get(then)
		if err == nil && condemned(then, now) {
			deleted = append(deleted, then)
			err = s.delete(now)
		}
		if err != nil && !errors.Is(err, errGone) {
			return nil, err
		}
	}
	return deleted, nil
}

func (s *scanner) delete(f flow) error {
	err := s.table.Delete(f)
	if errors.Is(err, errGone) {
		return nil
	}
	if err == nil {
		s.metrics.FlowDeleted(s.family)
	}
	return err
}

// finish forgets the requests made up to a time, and reports whether that was
// all of them.
func (s *scanner) finish(upTo time.Time) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.retired, s.departed = after(upTo, s.retired), after(upTo, s.departed)
	if !s.requested.After(upTo) {
		s.requested = time.Time{}
	}
	return s.requested.IsZero() && len(s.departed)+len(s.retired) == 0
}

// after returns the entries that are later than t. It makes a new map, since a Go map never gives memory back.
func after[K comparable](t time.Time, times map[K]time.Time) map[K]time.Time {
	rest := map[K]time.Time{}
	for key, at := range times {
		if at.After(t) {
			rest[key] = at
		}
	}
	return rest
}
