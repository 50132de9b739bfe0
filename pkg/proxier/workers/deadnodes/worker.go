// Package deadnodes sets aside the endpoints of a node that has died, long
// before the control plane notices.
//
//  1. The rules report an endpoint that is sent a SYN or a DNS query again.
//  2. If that endpoint answers nobody, its node is probed. A pod never is: a
//     NetworkPolicy would drop the probe too.
//  3. A silent node is dead, unless one of its endpoints replies meanwhile or
//     most other nodes are silent too.
//  4. It is probed until it answers, and is then back in use.
//
// While all is well nothing is sent or written. The decisions are in judge.go.
package deadnodes

import (
	"context"
	"iter"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
)

const (
	// An endpoint that answered within recently is not suspected. Resolvers send
	// two queries from one socket at once, which looks like a repeat, so a DNS
	// server gets dnsPatience to answer first.
	recently, dnsPatience = 500 * time.Millisecond, 250 * time.Millisecond

	// checksPerSecond bounds the probes, sockets and API requests of one daemon.
	checksPerSecond = 10
	// A walk through all endpoints is followed by a rest that is restFactor times as long.
	restFactor = 20
	// prefetchPause separates the searches for new nodes.
	prefetchPause = 30 * time.Second
)

// Config is what a [Worker] is made of. Its functions are called from any goroutine.
type Config struct {
	// Self returns this node's name.
	Self func() string
	// Endpoints yields every endpoint of every Service.
	Endpoints iter.Seq[model.Endpoint]
	// Node fetches a Node, or nil if there is none.
	Node func(ctx context.Context, name string) (*model.Node, error)

	// Table names the table that holds the rules now.
	Table func() rule.TableName
	// SetDeadNodes takes the sorted list of nodes to avoid. Like Event it must not block.
	SetDeadNodes func(nodes []string)
	Event        func(node, eventType, reason, message string)
	Metrics      *metrics.Metrics
}

// Worker implements [workers.Worker].
type Worker struct {
	Config
	reader           nft.Reader // its own, so that a check waits for no scrape
	directory        *directory
	triage, prefetch *runner.Runner
	limit            *rate.Limiter
	running          sync.WaitGroup

	mu       sync.Mutex
	suspects map[netip.Addr]bool
	ledger   *ledger
	dead     map[string]DeadNode // of the dead nodes
	aside    []string
}

// New returns a worker that listens to nothing until it runs.
func New(c Config) *Worker {
	w := &Worker{
		Config:    c,
		directory: newDirectory(c.Node),
		limit:     rate.NewLimiter(checksPerSecond, checksPerSecond),
		suspects:  map[netip.Addr]bool{},
		ledger:    newLedger(),
		dead:      map[string]DeadNode{},
	}
	for f := range dead + 1 {
		c.Metrics.NodesChecked(f.String(), 0)
	}
	w.triage = runner.NewPaced(w.checkSuspects, func(_, took time.Duration) time.Duration {
		return min(restFactor*took, minRecheck)
	}, minRecheck)
	w.prefetch = runner.NewPaced(w.learnNodes, func(_, _ time.Duration) time.Duration { return prefetchPause }, prefetchPause)
	return w
}

// Apply implements [workers.Worker].
func (w *Worker) Apply(*workers.Commit) { w.prefetch.Wake() }

// Run implements [workers.Worker].
func (w *Worker) Run(ctx context.Context) {
	defer w.reader.Close()
	defer w.running.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	w.running.Go(func() { w.triage.Run(ctx) })
	w.running.Go(func() { w.prefetch.Run(ctx) })
	err := listen(ctx, func(r retry) {
		if r.isTCP {
			w.suspect(r.endpoint)
		} else {
			time.AfterFunc(dnsPatience, func() { w.suspect(r.endpoint) })
		}
	})
	if err != nil {
		klog.ErrorS(err, "Dead nodes will not be set aside")
	}
}

func (w *Worker) suspect(endpoint netip.Addr) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.suspects[endpoint] = true
	w.triage.Wake()
}

// checkSuspects starts the checks that are due. What it drops is reported again
// within a second, for as long as a client waits.
func (w *Worker) checkSuspects(ctx context.Context) error {
	w.mu.Lock()
	suspects := w.suspects
	w.suspects = map[netip.Addr]bool{}
	w.mu.Unlock()
	maps.DeleteFunc(suspects, func(endpoint netip.Addr, _ bool) bool {
		answered, _ := w.answeredWithin(endpoint, recently) // the check meets an error again
		return answered
	})
	if len(suspects) == 0 {
		return nil
	}
	s := indexNodes(w.Endpoints, w.Self(), suspects)
	w.directory.keep(s.has)

	w.mu.Lock()
	defer w.mu.Unlock()
	now := time.Now()
	w.ledger.size = len(s.nodes)
	w.ledger.forget(now, s.has)
	w.publish(now, "", "") // most nodes may no longer look dead
	for node, endpoint := range s.suspects {
		if w.ledger.due(node, now) && w.limit.Allow() {
			c := check{node: node, endpoint: endpoint, witnesses: s.witnesses(node), window: w.ledger.begin(node, now)}
			w.running.Go(func() { w.judge(ctx, c) })
		}
	}
	return nil
}

// learnNodes fetches the addresses of a small cluster's nodes in advance. There,
// the node that dies may well take our connection to the API server with it.
func (w *Worker) learnNodes(ctx context.Context) error {
	nodes := fewNodes(w.Endpoints, w.Self())
	if len(nodes) > 0 {
		w.directory.keep(func(node string) bool { return slices.Contains(nodes, node) })
	}
	for _, node := range nodes {
		if _, err := w.directory.lookUp(ctx, node); err != nil {
			klog.V(2).InfoS("Cannot fetch a Node in advance", "err", err)
			return err
		}
	}
	klog.V(3).InfoS("Knows the addresses of all nodes that it would fetch in advance", "count", len(nodes))
	return nil
}
