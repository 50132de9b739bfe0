// Package trace follows real connections through every nftables table of a node, and says where each went or stopped.
// [Run] has four steps:
//
//  1. It adds a table that sets the kernel's nftrace flag on a sample of new connections, and on the first reply to
//     each: see [table]. The kernel then sends a netlink event for each rule, in any table, that such a packet matches.
//  2. One goroutine reads the events, and a [recorder] puts them together into packets. Nothing else touches the
//     recorder until that goroutine has ended.
//  3. When the time is up, [connections] pairs each request with its reply.
//  4. A [judge] gives each connection an outcome, and groups those that ended alike.
//
// The table is owned by a netlink socket, so the kernel deletes it when the process ends, even by SIGKILL.
//
// The kernel reports only nftables rules, which include those of iptables-nft. If something else drops a packet, such
// as routing or legacy iptables, the judge infers that from the last hook that the packet reached.
package trace

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/cmd/inspect/journey"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/foreign"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
)

const (
	// MaxDuration bounds how long a trace runs. MaxAddresses bounds both its frontends and its clients, since each
	// costs a rule, and every packet on the node is checked against the frontends' rules.
	MaxDuration  = 10 * time.Minute
	MaxAddresses = 64

	// maxPackets ends a trace early, which bounds its memory.
	maxPackets = 2000
	// replyTime is how long the last requests are given to be answered.
	replyTime   = time.Second
	eventBuffer = 8 << 20
	tablePrefix = "nftproxy-trace-"
)

// Query says what to trace.
type Query struct {
	// Frontends are the destinations to trace. Port zero matches every port. If there are none, only the packets that
	// conntrack finds invalid are traced.
	Frontends []model.Frontend
	// From is empty for all clients.
	From []netip.Addr
	For  time.Duration
}

func (q Query) check() error {
	switch {
	case q.For <= 0 || q.For > MaxDuration:
		return fmt.Errorf("--for must be more than 0, and at most %v", MaxDuration)
	case len(q.Frontends) > MaxAddresses:
		return fmt.Errorf("the target has %d addresses and ports, and the limit is %d; trace one IP:port",
			len(q.Frontends), MaxAddresses)
	case len(q.From) > MaxAddresses:
		return fmt.Errorf("--from has %d addresses, and the limit is %d", len(q.From), MaxAddresses)
	case len(q.families()) == 0:
		return errors.New("the target has no address in the IP family of --from")
	}
	return nil
}

func (q Query) families() (families []model.Family) {
	if len(q.Frontends) == 0 {
		return model.Families[:]
	}
	for _, f := range q.Frontends {
		canConnect := len(q.From) == 0 || slices.ContainsFunc(q.From, func(a netip.Addr) bool {
			return a.Is4() == f.Addr.Is4()
		})
		if canConnect && !slices.Contains(families, f.Family()) {
			families = append(families, f.Family())
		}
	}
	return families
}

func (q Query) isRequest(h header) bool {
	if len(q.From) > 0 && !slices.Contains(q.From, h.source.Addr()) {
		return false
	}
	return slices.ContainsFunc(q.Frontends, func(f model.Frontend) bool {
		hasPort, hasAddr := f.Port == 0 || f.Port == h.destination.Port(), f.IsNodePort() || f.Addr == h.destination.Addr()
		return f.Protocol == h.protocol && hasPort && hasAddr
	})
}

// Run traces until the time is up or ctx ends, and then reports what it saw.
func Run(ctx context.Context, q Query, daemon Daemon) (*journey.Report, error) {
	if err := q.check(); err != nil {
		return nil, err
	}
	var socket netfilter.Socket
	defer socket.Close()
	var flows conntrack.Table
	defer flows.Close()
	before, err := flows.Stats()
	if err != nil {
		return nil, err
	}

	report := &journey.Report{Node: daemon.Node, From: q.From}
	recorded, err := capture(ctx, &socket, q, report)
	if err != nil {
		return nil, err
	}
	list := connections(recorded.packets, q.isRequest)
	rules := foreign.NewReader()
	defer rules.Close()
	j := newJudge(daemon, rules)
	if err := j.readConntrack(&flows, before, list); err != nil {
		return nil, err
	}
	report.Connections = len(list)
	report.Paths = append(j.paths(list, recorded.streams), j.strays(recorded.packets, q)...)
	report.Sort()
	return report, nil
}

// capture adds the trace table in each family, and records the kernel's events. The tables last until owner is closed.
func capture(ctx context.Context, owner *netfilter.Socket, q Query, report *journey.Report) (*recorder, error) {
	var events netfilter.Socket
	defer events.Close()
	if err := events.Join(unix.NFNLGRP_NFTRACE); err != nil {
		return nil, fmt.Errorf("listen to trace events: %w", err)
	}
	events.GrowReceiveBuffer(eventBuffer)
	name := tablePrefix + rand.Text()[:8] // several traces can run at once
	commit := func(write func(table)) error {
		var batch netfilter.Batch
		for _, family := range q.families() {
			write(table{&batch, name, family})
		}
		return owner.Commit(&batch)
	}
	if err := commit(func(t table) { t.write(q) }); err != nil {
		return nil, fmt.Errorf("add the table that traces (it needs Linux 5.12, and the modules nft_limit, nft_ct and nft_fib): %w", err)
	}

	began := time.Now()
	sampling, stopSampling := context.WithTimeout(ctx, q.For)
	defer stopSampling()
	listening, stopListening := context.WithCancel(context.WithoutCancel(ctx))
	r := newRecorder(name)
	var listener errgroup.Group
	listener.Go(func() error {
		defer stopSampling()
		return events.Listen(listening, func(m netfilter.Message) {
			r.record(m)
			if len(r.packets) >= maxPackets {
				stopSampling()
			}
		}, func() { report.Incomplete = true })
	})
	<-sampling.Done()
	report.Seconds = min(time.Since(began).Round(time.Second/10), q.For).Seconds()
	err := commit(table.stopSampling)
	time.Sleep(replyTime)
	stopListening()
	err = errors.Join(err, listener.Wait())
	return r, err
}

func newJudge(daemon Daemon, rules *foreign.Reader) *judge {
	j := &judge{daemon: daemon, reasons: map[refusal]string{}}
	j.rule = func(s step) foreign.Rule {
		if s.handle == 0 {
			return foreign.DropPolicy(s.chain) // a policy is blamed only if it dropped the packet
		}
		r, _ := rules.Rule(s.chain, s.handle) // if the rule cannot be read, r still has its chain and handle
		return r
	}
	routes := map[netip.Addr]host.Route{}
	j.routeTo = func(addr netip.Addr) host.Route {
		if _, known := routes[addr]; !known {
			routes[addr] = host.RouteTo(addr)
		}
		return routes[addr]
	}
	for _, family := range model.Families {
		j.forwards[family] = host.Forwards(family)
		chains, _ := rules.BaseChains(family) // without them, some causes are only named less exactly
		j.invalidRule[family] = rules.DropsInvalid(chains, firewall.ForwardChain)
		j.legacy[family] = slices.DeleteFunc(chains, func(c foreign.BaseChain) bool { return !c.Table.Legacy })
	}
	return j
}

// readConntrack finds out whether conntrack dropped packets during the trace, which causes no trace event. Conntrack
// drops a packet if its table is full, or if the packet's new entry clashes with an existing one. A clash is found
// after the last checkpoint, so the packet seems to have left the node.
//
// The kernel only counts these drops. So if there were clashes, the requests that have no conntrack entry are taken to
// be the ones that clashed.
func (j *judge) readConntrack(flows *conntrack.Table, before conntrack.Stats, list []*connection) error {
	after, err := flows.Stats()
	if err != nil {
		return err
	}
	clashes := after.InsertFailed - before.InsertFailed
	// A clash raises the counter "drop" as well as "insert_failed". See nf_ct_resolve_clash in
	// https://github.com/torvalds/linux/blob/master/net/netfilter/nf_conntrack_core.c.
	j.tableFull = after.Dropped-before.Dropped > clashes

	missing := map[[2]netip.AddrPort]bool{}
	j.clashed = func(h header) bool { return missing[[2]netip.AddrPort{h.source, h.destination}] }
	if clashes == 0 {
		return nil
	}
	for _, c := range list {
		missing[[2]netip.AddrPort{c.request.first.source, c.request.first.destination}] = true
	}
	return flows.DumpAll(func(f conntrack.Flow) { delete(missing, [2]netip.AddrPort{f.Source, f.Destination}) })
}
