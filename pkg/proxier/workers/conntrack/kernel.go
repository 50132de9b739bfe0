package conntrack

import (
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

type flow = conntrack.Flow

var errGone = conntrack.ErrGone

// Sets reads the sets that packets fill.
type Sets interface {
	HasKey(rule.Table, rule.Element) (bool, error)
}

// kernelTable is one scope of the kernel's table.
type kernelTable struct {
	scope
	flows conntrack.Table
	sets  Sets

	// The time at which the last whole dump began, and the endpoints of its flows.
	dumped    time.Time
	endpoints map[netip.Addr]bool
}

func (t *kernelTable) dump(visit func(flow) error) error {
	filter := conntrack.Filter{Family: t.family, Protocol: t.protocol, Unanswered: t.protocol == model.TCP}
	began, endpoints := time.Now(), map[netip.Addr]bool{}
	err := t.flows.Dump(filter, func(f flow) error {
		if f.Target != f.Destination {
			endpoints[f.Target.Addr()] = true
		}
		return visit(f)
	})
	if err == nil {
		t.dumped, t.endpoints = began, endpoints
	}
	return err
}

// mayHave says yes in doubt.
func (t *kernelTable) mayHave(endpoint netip.Addr) bool {
	sets := []*rule.Set{ruleset.Attempted, ruleset.Retried}
	if t.protocol != model.TCP {
		// A flow can last for ever, but the last dump saw it or the rules have noted it since.
		if t.endpoints[endpoint] || time.Since(t.dumped) > ruleset.ContactedTimeout-time.Minute {
			return true
		}
		sets = []*rule.Set{ruleset.Contacted}
	}
	return slices.ContainsFunc(sets, func(set *rule.Set) bool {
		found, err := t.sets.HasKey(rule.Table{Family: t.family}, rule.Element{Set: set, Frontend: model.Frontend{Addr: endpoint}})
		return found || err != nil
	})
}

func (t *kernelTable) get(f flow) (flow, error) { return t.flows.Get(f) }
func (t *kernelTable) delete(f flow) error      { return t.flows.Delete(f) }
func (t *kernelTable) close()                   { t.flows.Close() }

func (*kernelTable) spent() time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &used) // fails only for a bad pointer
	return time.Duration(used.Nano())
}
