package conntrack

import (
	"context"
	"errors"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/config/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
)

const (
	// settle is how long a packet that met the old rules may take to leave its
	// entry in the table. A scan that begins sooner after a commit is repeated.
	settle = 100 * time.Millisecond
	// patience is how long a TCP attempt may stay unanswered. The table does not
	// give an entry's age, so it is counted from the scan that finds it.
	patience = 500 * time.Millisecond
	// maxAttempts bounds the TCP attempts held for a second look. Any more wait
	// for another scan.
	maxAttempts = 16384

	longestPause = 10 * time.Second
	lastRetry    = 30 * time.Second
)

// table is one scope of the conntrack table. It is used by one goroutine.
type table interface {
	// dump calls visit for every flow, until it returns an error. visit may
	// call the other methods.
	dump(visit func(flow) error) error
	// get reads a flow again. It and delete give errGone if it has ended.
	get(flow) (flow, error)
	delete(flow) error
	close()
}

var errGone = errors.New("the flow has ended")

// scanner keeps one scope free of stale flows.
type scanner struct {
	scope
	table    table
	services Services
	metrics  *metrics.Metrics
	runner   *runner.Runner
	reading  time.Duration // what the last scan spent reading the table

	mu        sync.Mutex
	requested time.Time
	retired   map[model.Frontend]time.Time // when each was retired
}

func newScanner(sc scope, t table, services Services, m *metrics.Metrics) *scanner {
	s := &scanner{scope: sc, table: t, services: services, metrics: m, retired: map[model.Frontend]time.Time{}}
	s.runner = runner.NewPaced(s.scan, s.pause, lastRetry)
	return s
}

func (s *scanner) run(ctx context.Context) {
	defer s.table.close()
	s.runner.Run(ctx)
}

// pause limits the share of a core that scans take. The kernel walks its whole
// hash table for each, however few flows match.
func (s *scanner) pause(_, took time.Duration) time.Duration {
	if s.protocol == model.TCP {
		// A SYN is repeated only after a second, so haste gains little.
		return min(max(time.Second-took, 50*s.reading), longestPause)
	}
	return min(max(500*time.Millisecond, 5*s.reading), longestPause)
}

func (s *scanner) request(retired ...model.Frontend) {
	s.mu.Lock()
	s.requested = time.Now()
	for _, f := range retired {
		s.retired[f] = s.requested
	}
	s.mu.Unlock()
	s.runner.Wake()
}

func (s *scanner) isRetired(f model.Frontend) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, ok := s.retired[f]
	return ok
}

func (s *scanner) stale(f flow) bool {
	return (s.protocol != model.TCP || f.unanswered) && stale(f, s.services, s.isRetired)
}

func (s *scanner) scan(ctx context.Context) error {
	began := time.Now()
	attempts, err := s.sweep(ctx)
	s.metrics.ObserveFlowScan(s.family, time.Since(began))
	if err == nil {
		err = s.revisit(ctx, attempts)
	}
	switch {
	case err != nil && ctx.Err() == nil:
		klog.ErrorS(err, "Cannot remove stale flows, and will retry", "family", s.family, "protocol", s.protocol)
	case err == nil && (len(attempts) == maxAttempts || !s.finish(began.Add(-settle))):
		s.runner.Wake()
	}
	return err
}

// sweep deletes stale flows, except for TCP attempts, which it returns.
func (s *scanner) sweep(ctx context.Context) (attempts []flow, err error) {
	began := time.Now()
	var deleting time.Duration // work done once, and so no reason to scan less often
	err = s.table.dump(func(f flow) error {
		switch {
		case !s.stale(f):
		case s.protocol != model.TCP:
			defer func(start time.Time) { deleting += time.Since(start) }(time.Now())
			if err := s.delete(f); err != nil {
				return err
			}
		case len(attempts) < maxAttempts:
			attempts = append(attempts, f.clone())
		}
		return ctx.Err()
	})
	s.reading = time.Since(began) - deleting
	return attempts, err
}

// revisit gives TCP attempts time to be answered, and deletes those that were not.
func (s *scanner) revisit(ctx context.Context, attempts []flow) error {
	if len(attempts) == 0 {
		return nil
	}
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(patience):
	}
	for _, attempt := range attempts {
		now, err := s.table.get(attempt)
		if err == nil && now.id == attempt.id && s.stale(now) {
			err = s.delete(now)
		}
		if err != nil && !errors.Is(err, errGone) {
			return err
		}
	}
	return nil
}

func (s *scanner) delete(f flow) error {
	err := s.table.delete(f)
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
	rest := map[model.Frontend]time.Time{} // a new one, since a map never shrinks
	for f, at := range s.retired {
		if at.After(upTo) {
			rest[f] = at
		}
	}
	s.retired = rest
	return !s.requested.After(upTo)
}
