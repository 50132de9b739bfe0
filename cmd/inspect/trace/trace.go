// Package trace follows real connections through every nftables table of a node.
//
// A table of its own turns the kernel's tracing on for a sample of new
// connections, and for the first reply to each. The table belongs to a socket,
// so it ends with the process, however that ends.
//
// The kernel reports nftables rules only. What drops a packet elsewhere, such as
// routing or legacy iptables, is inferred from the last hook that it reached.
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
	// MaxDuration bounds a trace, and MaxAddresses both its frontends and its
	// clients: every packet on the node passes a rule for each frontend.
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
	// Frontends with port zero stand for every port. Without any, only invalid packets are traced.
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

// capture installs the tables through owner, and records the kernel's events.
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
			return foreign.DropPolicy(s.chain) // no other policy is ever blamed
		}
		r, _ := rules.Rule(s.chain, s.handle) // its place is worth reporting without its text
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
		chains, _ := rules.BaseChains(family) // they only sharpen a guess
		j.invalidRule[family] = rules.DropsInvalid(chains, firewall.ForwardChain)
		j.legacy[family] = slices.DeleteFunc(chains, func(c foreign.BaseChain) bool { return !c.Table.Legacy })
	}
	return j
}

// readConntrack finds out whether conntrack lost packets during the trace. It
// does so after the last checkpoint, and reports only totals.
func (j *judge) readConntrack(flows *conntrack.Table, before conntrack.Stats, list []*connection) error {
	after, err := flows.Stats()
	if err != nil {
		return err
	}
	clashes := after.InsertFailed - before.InsertFailed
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
