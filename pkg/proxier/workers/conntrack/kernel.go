package conntrack

import (
	"net/netip"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

type flow = conntrack.Flow

var errGone = conntrack.ErrGone

// Sets reads the sets that packets fill.
type Sets interface {
	TimeLeft(rule.TableName, *rule.Set, netip.Addr) (time.Duration, error)
}

// kernelTable is one scope of the kernel's table.
type kernelTable struct {
	scope
	conntrack.Table
	sets Sets
	// holder names the nftables table that has those sets now.
	holder func() rule.TableName

	// The time at which the last whole dump began, and the endpoints of its flows.
	dumped    time.Time
	endpoints map[netip.Addr]bool
}

func (t *kernelTable) dump(visit func(flow) error) error {
	filter := conntrack.Filter{Family: t.family, Protocol: t.protocol, Unanswered: t.protocol == model.TCP}
	began, endpoints := time.Now(), map[netip.Addr]bool{}
	err := t.Dump(filter, func(f flow) error {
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

// mayHave assumes that there are flows if it cannot tell.
func (t *kernelTable) mayHave(endpoint netip.Addr) bool {
	noted := func(set *rule.Set) bool {
		left, err := t.sets.TimeLeft(t.holder(), set, endpoint)
		return left > 0 || err != nil
	}
	if t.protocol == model.TCP {
		// In this order, an attempt cannot pass from one set to the other unseen.
		return noted(ruleset.Attempted) || noted(ruleset.Retried)
	}
	// A flow can last for ever, but the last dump saw it or the rules have noted it since.
	return noted(ruleset.Contacted) || t.endpoints[endpoint] || time.Since(t.dumped) > ruleset.ContactedTimeout-time.Minute
}

func (*kernelTable) spent() time.Duration { return conntrack.Spent() }
