package main

import (
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nftproxy/nftproxy/test/lab"
)

const (
	churnUpdates, churnPerSecond = 750, 50
	// Every so many updates of the churn, the last included, go to a canary.
	canaryEvery = 25
)

// update is one write of the churn.
type update struct {
	due    time.Duration
	slice  lab.Object
	canary *target // nil unless the update is timed
}

// planChurn gives every peer the same random arrivals. They do not wait for the
// proxy, so they cannot fall into step with its syncs. No slice is written twice,
// since writes could overtake each other.
func (w *workload) planChurn() []update {
	random, updates := rand.New(rand.NewPCG(1, 1)), make([]update, churnUpdates)
	dues := make([]time.Duration, churnUpdates)
	for i := range dues {
		dues[i] = time.Duration(random.Float64() * churnUpdates / churnPerSecond * float64(time.Second))
	}
	slices.Sort(dues)
	order := random.Perm(len(w.bulk))
	for i, due := range dues {
		if (i+1)%canaryEvery == 0 {
			svc := w.canaries[i/canaryEvery]
			slice := w.replace(svc)
			updates[i] = update{due, slice, &svc.inside()[0]}
		} else {
			updates[i] = update{due, w.replace(w.bulk[order[i]]), nil}
		}
	}
	return updates
}

// sent is a canary's update on its way.
type sent struct {
	target
	at time.Time
}

// churn records the canaries' latencies, and the CPU time that the proxy
// took from the first update until it had caught up and come to rest.
func (tr *trial) churn() {
	updates := tr.load.planChurn()
	before := usageOf(tr.proxy.Pid()).cpu

	var writes errgroup.Group
	defer func() { lab.Must(tr.t, writes.Wait()) }()
	pending := make(chan sent, len(updates))
	writes.Go(func() error { return tr.write(updates, pending) })
	for canary := range pending {
		took, ok := tr.net.await(canary.target, canary.at, tr.limit)
		tr.noteWait(churnChange, took, ok)
	}
	// Work that a proxy puts off, such as a conntrack scan, comes within this.
	tr.rest(churnCPU, 3*time.Second)
	tr.note(churnCPU, (usageOf(tr.proxy.Pid()).cpu - before).Seconds())
}

// write sends each update when it is due, and tells of the canaries'.
func (tr *trial) write(updates []update, pending chan<- sent) error {
	defer close(pending)
	var requests errgroup.Group
	start := time.Now()
	for _, u := range updates {
		time.Sleep(time.Until(start.Add(u.due)))
		if u.canary != nil {
			pending <- sent{*u.canary, time.Now()}
		}
		requests.Go(func() error { return tr.api.TryApply(u.slice) })
	}
	return requests.Wait()
}
