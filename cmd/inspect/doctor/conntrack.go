package doctor

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	// At these percentages in use, of the conntrack table or of the source ports, the check warns and fails.
	crowded, nearlyFull = 75, 90
	// sourcePorts is how many masquerading can choose from: 1024 to 65535.
	sourcePorts = 64512
	// manyFailures is how many failed inserts in a second fail the check. On a busy node a few fail just because two
	// packets race to make the same entry.
	manyFailures = 5
)

// Masquerade counts the masqueraded flows from one address of the node to one endpoint. Each needs its own source port.
type Masquerade struct {
	Source   netip.Addr
	Target   netip.AddrPort
	Protocol model.Protocol
	Flows    int
}

// watchConntrack reads conntrack's counter insert_failed. If that is not zero, it reads it again a second later, to
// tell a present fault from an old one.
func (n *Node) watchConntrack() error {
	var table conntrack.Table
	defer table.Close()
	before, err := table.Stats()
	if err != nil {
		return err
	}
	n.InsertFailed = before.InsertFailed
	// Reading the whole table is slow, so do it only if there are enough entries for source ports to be running out.
	if n.Flows*100 >= sourcePorts*crowded {
		n.Busiest, err = busiestMasquerade(&table)
	}
	if err != nil || before.InsertFailed == 0 {
		return err
	}
	time.Sleep(time.Second)
	after, err := table.Stats()
	if err != nil {
		return err
	}
	n.InsertFailed, n.InsertsFailing = after.InsertFailed, after.InsertFailed-before.InsertFailed
	return nil
}

func busiestMasquerade(table *conntrack.Table) (busiest Masquerade, err error) {
	counts := map[Masquerade]int{}
	err = table.DumpAll(func(f conntrack.Flow) {
		if f.ReplyTo == f.Source {
			return
		}
		m := Masquerade{Source: f.ReplyTo.Addr(), Target: f.Target, Protocol: f.Protocol}
		counts[m]++
		m.Flows = counts[m]
		if m.Flows > busiest.Flows {
			busiest = m
		}
	})
	return busiest, err
}

func (e examination) conntrack(f *findings) {
	const raise = "raise conntrack.maxPerCore, or net.netfilter.nf_conntrack_max on the host; nftproxy flows shows the Services' share"
	use := fmt.Sprintf("%d of %d entries are in use", e.Flows, e.FlowLimit)
	switch {
	case e.FlowLimit == 0:
		use = "the table is not loaded yet, or has no limit"
	case e.Flows*100 >= e.FlowLimit*nearlyFull:
		f.add(Fail, raise, "the table is nearly full, and then drops new connections: %s", use)
	case e.Flows*100 >= e.FlowLimit*crowded:
		f.add(Warn, raise, "the table is filling up: %s", use)
	}
	e.sourcePorts(f)
	f.unknown(e.ConntrackErr)
	if e.InsertFailed > 0 {
		use += fmt.Sprintf("; %d inserts failed earlier, and none in the last second", e.InsertFailed)
	}
	f.otherwise("%s", use)

	for _, s := range e.Untuned {
		have := fmt.Sprint("is ", s.Have)
		if s.Err != nil {
			have = "cannot be read"
		}
		if e.serving() {
			f.add(Warn, "set it on the host, or run nftproxy --init-only with full privileges",
				"%s %s, and the configuration asks for %d", s.File, have, s.Want)
		} else {
			f.add(Note, "none, if nftproxy or nftproxy --init-only runs with full privileges",
				"%s %s, and nftproxy will set it to %d", s.File, have, s.Want)
		}
	}
}

func (e examination) sourcePorts(f *findings) {
	const fix = "add endpoints, reuse connections, or avoid masquerading with externalTrafficPolicy: Local"
	m := e.Busiest
	use := fmt.Sprintf("%s uses %d of its %d towards %s/%s", m.Source, m.Flows, sourcePorts, m.Target, m.Protocol)
	switch {
	case m.Flows*100 >= sourcePorts*nearlyFull:
		f.add(Fail, fix, "masquerading has run out of source ports: %s (insert_failed is %d)", use, e.InsertFailed)
	case m.Flows*100 >= sourcePorts*crowded:
		f.add(Warn, fix, "masquerading is running out of source ports: %s", use)
	case e.InsertsFailing > 0:
		level := Warn
		if e.InsertsFailing >= manyFailures {
			level = Fail
		}
		f.add(level, "widen the port range of any SNAT rule; nftproxy trace shows which connections are lost",
			"new connections are being lost, as when masquerading finds no free source port: insert_failed rose by %d in a second",
			e.InsertsFailing)
	}
}
