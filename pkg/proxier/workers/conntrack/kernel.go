package conntrack

import (
	"net/netip"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

type flow = conntrack.Flow

var errGone = conntrack.ErrGone

const (
	// answerGrace is how long a DNS server's answers still arrive after its flows have gone. Few resolvers wait longer.
	answerGrace = 5 * time.Second
	// longestQuery is how long resolvers wait for an answer, with room to spare: glibc and musl wait 5 s.
	longestQuery = 10 * time.Second
)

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
	// timeouts are read by a dump that needs them.
	timeouts func() conntrack.Timeouts
}

func (t *kernelTable) dump(visit func(flow) error) error {
	filter := conntrack.Filter{Family: t.family, Protocol: t.protocol, Unanswered: t.protocol == model.TCP}
	began, endpoints := time.Now(), map[netip.Addr]bool{}
	t.timeouts = sync.OnceValue(conntrack.ReadTimeouts)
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

// Delete lets the answer to a DNS query that is under way arrive. To spare the flow
// for that long would keep a busy resolver's next queries with a pod that may be dead.
func (t *kernelTable) Delete(f flow) error {
	err := t.Table.Delete(f)
	if err == nil && t.mayAwaitAnswer(f) {
		if err := t.KeepReplies(f, answerGrace); err != nil {
			klog.V(4).InfoS("A late DNS answer will be lost", "client", f.Source, "endpoint", f.Target, "err", err)
		}
	}
	return err
}

// mayAwaitAnswer holds for a flow that has had a reply too, since a resolver sends several queries from one port.
func (t *kernelTable) mayAwaitAnswer(f flow) bool {
	isDNS := f.Protocol == model.UDP && (f.Destination.Port() == ruleset.DNSPort || f.Target.Port() == ruleset.DNSPort)
	if !isDNS || f.Target == f.Destination {
		return false
	}
	timeouts := t.timeouts()
	sinceLastPacket := timeouts.Idle(f)
	return sinceLastPacket <= longestQuery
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
	// A UDP or SCTP flow can last for ever. One that began before the last dump has its endpoint in t.endpoints,
	// and a later one has it in the set Contacted. But that set forgets. If the last dump is older than the
	// set's oldest note, a flow that began in between is in neither. The minute is a safety margin.
	ageOfLastDump := time.Since(t.dumped)
	ageOfOldestNote := ruleset.ContactedTimeout - time.Minute
	return noted(ruleset.Contacted) || t.endpoints[endpoint] || ageOfLastDump > ageOfOldestNote
}

func (*kernelTable) spent() time.Duration { return conntrack.Spent() }
