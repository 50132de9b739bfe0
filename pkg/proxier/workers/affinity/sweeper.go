// Package affinity keeps affinity records in line with their Services.
//
// Packets write the records, and the rules trust them. So when an endpoint
// leaves a pool its records must be deleted, and when the timeout changes the
// records must be given the new one. That takes a dump of the map, which is why
// it happens off the sync loop.
package affinity

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
)

const (
	// A map is swept until it has been found clean this often in a row: a packet
	// that met the old rules may write its record just after a dump.
	cleanPasses = 2
	pause       = 10 * time.Millisecond
	lastRetry   = 5 * time.Second
)

// Kernel reads and rewrites affinity maps.
type Kernel interface {
	Records(model.Family, *rule.Set) ([]rule.Record, error)
	RewriteRecords(model.Family, *rule.Set, []rule.Record) error
}

type key struct {
	family model.Family
	name   string
}

func keyOf(r *ruleset.Records) key { return key{r.Family, r.Set.Name} }

// Sweeper is the worker. Apply and SweepAll do not block.
type Sweeper struct {
	kernel  Kernel
	changed func(model.Family, model.Protocol)
	runner  *runner.Runner

	mu      sync.Mutex
	current map[key]*ruleset.Records
	due     map[key]int // passes left
}

// NewSweeper returns a sweeper that calls changed after it has rewritten records.
func NewSweeper(kernel Kernel, changed func(model.Family, model.Protocol)) *Sweeper {
	s := &Sweeper{kernel: kernel, changed: changed, current: map[key]*ruleset.Records{}, due: map[key]int{}}
	s.runner = runner.NewPaced(s.pass, func(_, _ time.Duration) time.Duration { return pause }, lastRetry)
	return s
}

// Run sweeps until ctx ends.
func (s *Sweeper) Run(ctx context.Context) { s.runner.Run(ctx) }

// Apply implements [workers.Worker].
func (s *Sweeper) Apply(c *workers.Commit) {
	for _, change := range c.Changes {
		s.update(change)
	}
	if c.Full {
		s.SweepAll()
	}
}

func (s *Sweeper) update(c ruleset.Change) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.New != nil {
		for _, r := range c.New.Records {
			if old := s.current[keyOf(r)]; old == nil || outdates(r, old) {
				s.due[keyOf(r)] = cleanPasses
				s.runner.Wake()
			}
			s.current[keyOf(r)] = r
		}
	}
	if c.Old != nil {
		for _, r := range c.Old.Records {
			if s.current[keyOf(r)] == r {
				delete(s.current, keyOf(r))
			}
		}
	}
}

// SweepAll checks every map, for when the kernel's may hold anything.
func (s *Sweeper) SweepAll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for k := range s.current {
		s.due[k] = cleanPasses
	}
	s.runner.Wake()
}

func (s *Sweeper) pass(ctx context.Context) (failures error) {
	s.mu.Lock()
	due := s.due
	s.due = map[key]int{}
	s.mu.Unlock()

	for k := range due {
		if ctx.Err() != nil {
			return nil
		}
		clean, err := s.sweep(k)
		failures = errors.Join(failures, err)
		left := cleanPasses
		if clean {
			left = due[k] - 1
		}
		if left > 0 {
			s.mu.Lock()
			s.due[k] = max(s.due[k], left)
			s.mu.Unlock()
			s.runner.Wake()
		}
	}
	if failures != nil {
		klog.ErrorS(failures, "Cannot update affinity records, and will retry")
	}
	return failures
}

func (s *Sweeper) sweep(k key) (clean bool, err error) {
	spec := s.get(k)
	if spec == nil {
		return true, nil
	}
	records, err := s.kernel.Records(k.family, spec.Set)
	// An endpoint may have joined during the dump, and have clients already.
	if spec = s.get(k); spec == nil || err != nil {
		return spec == nil, err
	}
	if records = revise(records, spec); len(records) == 0 {
		return true, nil
	}
	defer s.changed(spec.Family, spec.Protocol)
	return false, s.kernel.RewriteRecords(k.family, spec.Set, records)
}

func (s *Sweeper) get(k key) *ruleset.Records {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.current[k]
}

func isMember(r *ruleset.Records, endpoint netip.Addr) bool {
	_, found := slices.BinarySearchFunc(r.Members, endpoint, netip.Addr.Compare)
	return found
}

// outdates reports whether records made under old may be wrong under r.
func outdates(r, old *ruleset.Records) bool {
	return r.Timeout != old.Timeout || slices.ContainsFunc(old.Members, func(a netip.Addr) bool { return !isMember(r, a) })
}

// revise returns the records that need to change, as they should be.
func revise(records []rule.Record, spec *ruleset.Records) (changed []rule.Record) {
	// The kernel keeps times in ticks, which can be as long as this.
	const tick = 10 * time.Millisecond
	for _, r := range records {
		switch longer := spec.Timeout - r.Timeout; {
		case !isMember(spec, r.Endpoint):
			r.Left = 0
		case longer.Abs() > tick:
			// When it was last renewed is unknown, so err on the side of keeping it.
			r.Timeout, r.Left = spec.Timeout, min(r.Left+max(longer, 0), spec.Timeout)
		default:
			continue
		}
		changed = append(changed, r)
	}
	return changed
}
