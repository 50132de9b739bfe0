// Package counters turns the kernel's counters into totals for each Service.
//
// The rules count connections in set elements, one for each frontend and outcome. Such a counter starts again from
// zero after a full load, or when the Service's address changes, but a Prometheus counter must not. So a [meter]
// remembers each counter's last reading, and adds the increase to a total that lasts as long as the Service port.
// The frontends of one port share a total.
//
// The worker has no goroutine. The kernel is read by whoever asks for totals, and by the sync loop after a full
// load, just before the old counters are deleted.
package counters

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
)

// Kernel reads counters.
type Kernel interface {
	LookUp(rule.Table, rule.Element) (nft.Stored, error)
	Counts(rule.Table, *rule.Set, func(model.Frontend, uint64)) error
}

// Collector holds the totals, and implements [workers.Worker]. Apply waits for a scrape that is under way only
// after a full load.
type Collector struct {
	kernel Kernel

	// reading is held across each reading, and guards loaded, every meter's
	// figures and every total.
	reading    sync.Mutex
	loaded     rule.Table        // its name and generation
	rejections map[element]meter // of localhost NodePorts, by family and protocol
	unanswered map[element]meter // by family

	mu                  sync.Mutex
	services            map[model.Name]*service
	localhost, families model.PerFamily[bool]
}

// service is replaced, not modified, when its Service changes.
type service struct {
	name   model.Name
	totals map[series]*uint64
	meters map[element]meter
}

type series struct {
	port    string
	outcome model.Outcome
}

type element struct {
	set      *rule.Set
	frontend model.Frontend
}

// meter follows one kernel counter. last is its previous reading, and total is where increases are added.
type meter struct{ last, total *uint64 }

func (m meter) read(count uint64) {
	if count > *m.last {
		*m.total += count - *m.last
		*m.last = count
	}
}

// New returns a collector with no Services.
func New(kernel Kernel) *Collector {
	c := &Collector{
		kernel: kernel, services: map[model.Name]*service{},
		rejections: map[element]meter{}, unanswered: map[element]meter{},
	}
	for _, family := range model.Families {
		c.unanswered[element{ruleset.UnansweredCounters, model.NodePort(family, model.TCP, 0)}] = meter{new(uint64), new(uint64)}
		for _, protocol := range model.Protocols {
			c.rejections[element{ruleset.LocalhostCounters, model.NodePort(family, protocol, 0)}] = meter{new(uint64), new(uint64)}
		}
	}
	return c
}

// Apply implements [workers.Worker].
func (c *Collector) Apply(commit *workers.Commit) {
	if commit.Full {
		c.reloaded(rule.Table{Name: commit.Settings.Table(), Generation: commit.Generation})
	}
	for _, change := range commit.Changes {
		c.update(change)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.localhost, c.families = commit.Settings.Relay, commit.Settings.Families
}

// Run implements [workers.Worker]. Counters are read only when asked for.
func (*Collector) Run(context.Context) {}

func (c *Collector) update(change ruleset.Change) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if change.New == nil || !change.New.Plan.Counted {
		delete(c.services, change.Name)
		return
	}
	old := cmp.Or(c.services[change.Name], new(service))
	next := &service{change.Name, map[series]*uint64{}, map[element]meter{}}
	for i := range change.New.Frontends {
		rules := &change.New.Frontends[i]
		for _, o := range ruleset.CountedOutcomes {
			s, e := series{rules.PortLabel(), o}, element{ruleset.Counters[o], rules.Key()}
			total := cmp.Or(next.totals[s], old.totals[s])
			if rules.Counts(o) {
				next.totals[s] = cmp.Or(total, new(uint64))
				next.meters[e] = meter{cmp.Or(old.meters[e].last, new(uint64)), next.totals[s]}
			} else if total != nil {
				next.totals[s] = total
			}
		}
	}
	c.services[change.Name] = next
}

// reloaded takes a last reading of the old generation, and moves on to the new
// one, whose counters start at zero.
func (c *Collector) reloaded(loaded rule.Table) {
	c.reading.Lock()
	defer c.reading.Unlock()
	services := c.snapshot()
	// If the new generation has the old one's number, another program had deleted the old sets, and there is
	// nothing to read.
	if c.loaded.Generation != 0 && c.loaded != loaded {
		_, err := c.readLocalhost()
		_, unansweredErr := c.readUnanswered()
		if err := errors.Join(err, unansweredErr, c.readAll(services, ruleset.CountedOutcomes[:])); err != nil {
			klog.ErrorS(err, "Connections since the last scrape go uncounted")
		}
	}
	c.loaded = loaded
	for _, s := range services {
		for _, m := range s.meters {
			*m.last = 0
		}
	}
	for _, m := range c.rejections {
		*m.last = 0
	}
	for _, m := range c.unanswered {
		*m.last = 0
	}
}

func (c *Collector) snapshot() []*service {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Values(c.services))
}

// firstOutcomes are those of a connection's first packet. Each connection has exactly one of them, so their totals
// can be added up. Unanswered is apart because it comes on top of Forwarded.
var firstOutcomes = []model.Outcome{model.Forwarded, model.Rejected, model.Dropped, model.Denied}

// All returns every Service's totals of new connections.
func (c *Collector) All() ([]model.Connections, error) { return c.totals(firstOutcomes) }

// AllUnanswered returns every Service's totals of [model.Unanswered].
func (c *Collector) AllUnanswered() ([]model.Connections, error) {
	return c.totals([]model.Outcome{model.Unanswered})
}

func (c *Collector) totals(outcomes []model.Outcome) (samples []model.Connections, err error) {
	c.reading.Lock()
	defer c.reading.Unlock()
	services := c.snapshot()
	err = c.readAll(services, outcomes)
	for _, s := range services {
		samples = s.appendSamples(samples, outcomes)
	}
	return samples, err
}

// readAll updates the Services' meters for some outcomes. It dumps a set only if one of the Services has a counter
// in it.
func (c *Collector) readAll(services []*service, outcomes []model.Outcome) (err error) {
	meters, sets := map[element]meter{}, map[element]bool{}
	for _, s := range services {
		for e, m := range s.meters {
			meters[e] = m
			sets[element{e.set, model.Frontend{Addr: e.frontend.Family().Unspecified()}}] = true
		}
	}
	for e := range sets {
		if !slices.ContainsFunc(outcomes, func(o model.Outcome) bool { return ruleset.Counters[o] == e.set }) {
			continue
		}
		err = errors.Join(err, c.kernel.Counts(c.table(e), e.set, func(f model.Frontend, count uint64) {
			if m, ok := meters[element{e.set, f}]; ok {
				m.read(count)
			}
		}))
	}
	return err
}

func (c *Collector) readOne(e element, m meter) error {
	stored, err := c.kernel.LookUp(c.table(e), rule.Element{Set: e.set, Frontend: e.frontend})
	m.read(stored.Packets)
	return err
}

// Service is All for one Service, sorted by port and outcome.
func (c *Collector) Service(name model.Name) ([]model.Connections, error) {
	c.reading.Lock()
	defer c.reading.Unlock()
	c.mu.Lock()
	s := cmp.Or(c.services[name], new(service))
	c.mu.Unlock()
	for e, m := range s.meters {
		if err := c.readOne(e, m); err != nil {
			return nil, err
		}
	}
	rank := func(o model.Outcome) int { return slices.Index(ruleset.CountedOutcomes[:], o) }
	return slices.SortedFunc(slices.Values(s.appendSamples(nil, firstOutcomes)), func(a, b model.Connections) int {
		return cmp.Or(cmp.Compare(a.Port, b.Port), rank(a.Outcome)-rank(b.Outcome))
	}), nil
}

func (s *service) appendSamples(to []model.Connections, outcomes []model.Outcome) []model.Connections {
	for key, total := range s.totals {
		if slices.Contains(outcomes, key.outcome) {
			to = append(to, model.Connections{Service: s.name, Port: key.port, Outcome: key.outcome, Count: *total})
		}
	}
	return to
}

// Localhost returns the packets that localhost NodePorts have rejected.
func (c *Collector) Localhost() ([]metrics.LocalhostRejections, error) {
	c.reading.Lock()
	defer c.reading.Unlock()
	return c.readLocalhost()
}

func (c *Collector) readLocalhost() (samples []metrics.LocalhostRejections, err error) {
	c.mu.Lock()
	relayed := c.localhost
	c.mu.Unlock()
	for e, m := range c.rejections {
		if f := e.frontend; relayed[f.Family()] {
			err = errors.Join(err, c.readOne(e, m))
			samples = append(samples, metrics.LocalhostRejections{Family: f.Family(), Protocol: f.Protocol, Packets: *m.total})
		}
	}
	return samples, err
}

// Unanswered returns the node's total of [model.Unanswered], for Services that are counted or not.
func (c *Collector) Unanswered() (uint64, error) {
	c.reading.Lock()
	defer c.reading.Unlock()
	return c.readUnanswered()
}

func (c *Collector) readUnanswered() (total uint64, err error) {
	c.mu.Lock()
	served := c.families
	c.mu.Unlock()
	for e, m := range c.unanswered {
		if served[e.frontend.Family()] {
			err = errors.Join(err, c.readOne(e, m))
		}
		total += *m.total
	}
	return total, err
}

func (c *Collector) table(e element) rule.Table {
	return rule.Table{Name: c.loaded.Name, Family: e.frontend.Family(), Generation: c.loaded.Generation}
}
