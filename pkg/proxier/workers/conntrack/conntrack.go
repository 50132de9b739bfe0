// Package conntrack deletes stale flows: conntrack entries that lead to no serving endpoint of their Service (see
// [plan.Port].Serving), and some that lead to a node that is set aside (see [leaves]).
//
// Only the first packet of a flow meets the NAT rules, and conntrack repeats that choice for the rest. Take a DNS
// client that keeps its socket, and whose first query went to the pod 10.244.1.5. When the pod is deleted, the
// queries still go there, and each one keeps the entry alive. Once the entry is deleted, the next query meets the
// rules and gets a live pod. The same holds for SCTP, for a TCP client that repeats an unanswered SYN, and for a
// client that sent before the Service had an endpoint, whose entry has no DNAT at all. Established TCP connections
// are left to package gone.
//
// The table is divided into six scopes, one for each IP family and protocol. Each scope has a [scanner] with a
// goroutine of its own. A stale flow is removed in these steps:
//
//  1. Request. On the sync loop, [Worker.Apply] notes what a commit may have made stale, and wakes the scanner.
//     [Worker.Rescan] and [Worker.Retire] do so from any goroutine. None of them touches the kernel.
//  2. Decide. The kernel walks its whole table for every dump. So if endpoints have only left, the scanner first
//     asks whether this node has flows to them ([kernelTable.mayHave]), and skips the scan if not.
//  3. Sweep. The scanner dumps its scope, and [stale] judges each flow by the rules that are installed now. It
//     needs no history, so it is just as right after a restart or a repair. UDP and SCTP flows are deleted at
//     once.
//  4. Look again. A TCP attempt is deleted only if it is still unanswered after [patience]. A deleted flow that
//     had no DNAT is checked for having come back ([scanner.deleteReversed]).
//  5. Finish. The scanner forgets the requests that the scan has served, and pauses so as to take a bounded share
//     of a core. Requests that remain get another scan.
//
// There is one thing that the installed rules cannot tell: whether a DNAT entry to an unknown address belongs to a
// deleted Service or to another program. So a frontend that goes is remembered as "retired" until step 5.
package conntrack

import (
	"context"
	"sync"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
)

// Worker implements [workers.Worker].
type Worker struct {
	scanners map[scope]*scanner

	// Only Apply uses these. last holds the settings and host addresses of the previous commit.
	last      workers.Commit
	nodePorts ruleset.RulesByFrontend
}

// scope is the part of the conntrack table that one scan reads.
type scope struct {
	family   model.Family
	protocol model.Protocol
}

// New returns a worker for the network namespace of the process.
func New(services Services, sets Sets, m *metrics.Metrics) *Worker {
	holder := func() rule.TableName { return services.Host().Table() }
	return newWorker(services, m, func(s scope) table { return &kernelTable{scope: s, sets: sets, holder: holder} })
}

func newWorker(services Services, m *metrics.Metrics, open func(scope) table) *Worker {
	w := &Worker{scanners: map[scope]*scanner{}, nodePorts: ruleset.RulesByFrontend{}}
	for _, family := range model.Families {
		for _, protocol := range model.Protocols {
			s := scope{family, protocol}
			w.scanners[s] = newScanner(s, open(s), services, m)
		}
	}
	return w
}

// Run scans on request until ctx ends.
func (w *Worker) Run(ctx context.Context) {
	var running sync.WaitGroup
	for _, s := range w.scanners {
		running.Go(func() { s.run(ctx) })
	}
	running.Wait()
}

// Rescan asks for a scan of a family's flows.
func (w *Worker) Rescan(family model.Family) {
	for _, protocol := range model.Protocols {
		w.scanners[scope{family, protocol}].request()
	}
}

// Retire asks for a scan that also deletes the DNAT entries of frontends that are gone. If a Service has such a
// frontend again by the time of the scan, its flows are judged like any others.
func (w *Worker) Retire(frontends ...model.Frontend) {
	for _, f := range frontends {
		if s := w.scanners[scope{f.Family(), f.Protocol}]; s != nil {
			s.request(f)
		}
	}
}
