package proxier

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
	"github.com/nftproxy/nftproxy/test/lab"
)

// BenchmarkHoldUp measures for how long the largest change that a Service can have holds up another Service's. That is
// the longest time that the other's change takes beside it, less the time that it takes alone.
func BenchmarkHoldUp(b *testing.B) {
	pods := lab.AbsentEndpoints(40_000)
	// With affinity, each of a Service's ports has an element for each pod.
	version := func(n, ports, size, round int) lab.Service {
		first := round % 2 * size
		return lab.Service{
			Name: fmt.Sprint("s", n), ClusterIP: lab.ClusterIP(n).Only(lab.IPv4), AffinitySeconds: 3600,
			Ports: lab.ManyPorts(ports), Endpoints: pods[first : first+size],
		}
	}
	for _, other := range []struct{ ports, pods int }{{1, 2}, {20, 1000}, {100, 1000}} {
		b.Run(fmt.Sprintf("%dx%d", other.ports, other.pods), func(b *testing.B) {
			n, round := nodeFor(b), 0
			commits := runLoop(n)
			change := func() time.Duration {
				round++
				s := version(1, other.ports, other.pods, round)
				done, start := commits.expect(s), time.Now()
				n.put(s)
				<-done
				return time.Since(start)
			}
			change()
			alone := change()
			var longest, whole time.Duration
			for i := 0; b.Loop(); i++ {
				huge := version(2, 100, 10_000, i)
				done, start := commits.expect(huge), time.Now()
				n.put(huge)
				for !isClosed(done) {
					longest = max(longest, change())
				}
				whole = time.Since(start)
			}
			b.ReportMetric(alone.Seconds(), "s-alone")
			b.ReportMetric((longest - alone).Seconds(), "s-held-up")
			b.ReportMetric(whole.Seconds(), "s-huge")
		})
	}
}

// runLoop has a node sync by itself until the benchmark ends.
func runLoop(n *node) *commitWaiter {
	commits := new(commitWaiter)
	n.AddWorkers(commits)
	var running sync.WaitGroup
	running.Go(func() { n.Run(n.t.Context()) })
	n.t.Cleanup(running.Wait)
	return commits
}

// commitWaiter is a worker that tells when a Service's endpoints are in the kernel.
type commitWaiter struct {
	mu      sync.Mutex
	waiting []awaited
}

type awaited struct {
	lab.Service
	done chan struct{}
}

func (w *commitWaiter) expect(s lab.Service) <-chan struct{} {
	w.mu.Lock()
	defer w.mu.Unlock()
	done := make(chan struct{})
	w.waiting = append(w.waiting, awaited{s, done})
	return done
}

func (w *commitWaiter) Apply(commit *workers.Commit) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, c := range commit.Changes {
		serving := c.New.Plan.Ports[0].Serving
		w.waiting = slices.DeleteFunc(w.waiting, func(a awaited) bool {
			arrived := c.Name.Name == a.Name && len(serving) > 0 && serving[0].Addr == a.Endpoints[0].IP[model.IPv4]
			if arrived {
				close(a.done)
			}
			return arrived
		})
	}
}

func (*commitWaiter) Run(context.Context) {}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
