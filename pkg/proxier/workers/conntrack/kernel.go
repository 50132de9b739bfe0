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
	// answerGrace is how long a DNS server's answers are still translated after their flow was deleted. Few
	// resolvers wait longer.
	answerGrace = 5 * time.Second
	// longestQuery is how long a resolver may be waiting for an answer, with room to spare: glibc and musl wait 5
	// s.
	longestQuery = 10 * time.Second
	// longestToConfirm is how long a first packet may take from the rule that notes its endpoint until its entry is in
	// the table, with room to spare for a network policy that queues the packet to user space.
	longestToConfirm = 2 * time.Second
)

// Sets reads the nftables sets in which the rules note the endpoints of new flows.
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

	// dumped is when the last dump began, or zero if that did not get to its end. flows counts, for each endpoint,
	// those that it found and that have not been deleted since.
	dumped time.Time
	flows  map[netip.Addr]int
	// timeouts reads the conntrack timeout sysctls, at most once for each dump.
	timeouts func() conntrack.Timeouts
}

func (t *kernelTable) dump(visit func(flow) error) error {
	filter := conntrack.Filter{Family: t.family, Protocol: t.protocol, Unanswered: t.protocol == model.TCP}
	began := time.Now()
	t.dumped, t.flows = time.Time{}, map[netip.Addr]int{}
	t.timeouts = sync.OnceValue(conntrack.ReadTimeouts)
	err := t.Dump(filter, func(f flow) error {
		if f.Target != f.Destination {
			t.flows[f.Target.Addr()]++
		}
		return visit(f)
	})
	if err == nil {
		t.dumped = began
	}
	return err
}

// Delete deletes a flow. If a DNS query may be under way on it, it leaves an entry that translates only replies,
// so that the answer still reaches the resolver. Keeping the flow itself for that long would send the resolver's
// next queries to a pod that may be dead.
func (t *kernelTable) Delete(f flow) error {
	err := t.Table.Delete(f)
	if err != nil {
		return err
	}
	if f.Target != f.Destination && t.flows[f.Target.Addr()] > 0 {
		t.flows[f.Target.Addr()]--
	}
	if t.mayAwaitAnswer(f) {
		if err := t.KeepReplies(f, answerGrace); err != nil {
			klog.V(4).InfoS("A late DNS answer will be lost", "client", f.Source, "endpoint", f.Target, "err", err)
		}
	}
	return nil
}

// mayAwaitAnswer reports whether f is a translated DNS flow whose last packet is so recent that a resolver may
// still be waiting. An earlier reply proves nothing, since a resolver sends several queries from one port.
func (t *kernelTable) mayAwaitAnswer(f flow) bool {
	isDNS := f.Protocol == model.UDP && (f.Destination.Port() == ruleset.DNSPort || f.Target.Port() == ruleset.DNSPort)
	if !isDNS || f.Target == f.Destination {
		return false
	}
	timeouts := t.timeouts()
	sinceLastPacket := timeouts.Idle(f)
	return sinceLastPacket <= longestQuery
}

// mayHave implements [table] with lookups in the sets that the rules fill. If it cannot tell, it reports true.
func (t *kernelTable) mayHave(endpoint netip.Addr) bool {
	noted := func(set *rule.Set, leastLeft time.Duration) bool {
		left, err := t.sets.TimeLeft(t.holder(), set, endpoint)
		return left > leastLeft || err != nil
	}
	if t.protocol == model.TCP {
		// A first SYN notes its endpoint in Attempted, and a repeated one in Retried. If Retried were read first,
		// the client could repeat its SYN and the note in Attempted expire between the two lookups.
		return noted(ruleset.Attempted, 0) || noted(ruleset.Retried, 0)
	}
	// A UDP or SCTP flow can last for ever. One that began before the last dump is counted in t.flows. A later one has
	// noted its endpoint in the set Contacted, and the time that the note has left tells its age. But that set forgets,
	// so after a long time without a dump, a flow can be in neither.
	unseen := time.Since(t.dumped.Add(-longestToConfirm))
	return t.flows[endpoint] > 0 || unseen >= ruleset.ContactedTimeout || noted(ruleset.Contacted, ruleset.ContactedTimeout-unseen)
}

func (*kernelTable) spent() time.Duration { return conntrack.Spent() }
