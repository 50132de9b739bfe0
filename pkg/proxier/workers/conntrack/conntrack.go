// Package conntrack deletes flows that the rules would no longer send where
// they go.
//
// Only the first packet of a flow meets the rules. A UDP or SCTP client that
// keeps sending, or a TCP client that repeats its SYN, would otherwise stay
// with an endpoint that has gone, or with no endpoint if it came before the
// rules did. Established TCP connections are left to package gone.
//
// Flows are judged against the present state rather than against a change, so a
// scan is just as right after a restart or a repair. Scans run off the sync
// loop, filter in the kernel, and look at one flow at a time.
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

	// For Apply only.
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

// Retire asks for a scan that also deletes the translated flows of frontends
// that are gone, unless they are known again by then.
func (w *Worker) Retire(frontends ...model.Frontend) {
	for _, f := range frontends {
		if s := w.scanners[scope{f.Family(), f.Protocol}]; s != nil {
			s.request(f)
		}
	}
}
