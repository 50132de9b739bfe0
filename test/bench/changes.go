package main

import (
	"math/bits"
	"sync"
	"syscall"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

// maxSlice is the API's limit on the endpoints of one slice.
const maxSlice = 1000

// change is one write to the API server, and the connections that show its effect.
type change struct {
	figure  figure
	write   func(...lab.Object)
	object  lab.Object
	targets []target
}

// changeAll has measure make and time every kind of change.
func (tr *trial) changeAll(measure func(change)) {
	if !tr.short {
		tr.repeat(changes, func() {
			canary := tr.load.canaries[0]
			slice := tr.load.replace(canary)
			measure(change{quietChange, tr.api.Apply, slice, canary.inside()})
		})
	}
	tr.repeat(lifecycles, func() { tr.load.lifecycle(tr.api, measure) })
}

// lifecycle changes the subject in every way, deletes it, and adds it as it was.
func (w *workload) lifecycle(store lab.Store, measure func(change)) {
	svc := w.subject
	resize := func(f figure, head int) {
		slice := svc.setHead(w.pool(head))
		measure(change{f, store.Apply, slice, svc.inside()})
	}
	resize(replacePod, 1)
	pastPowerOfTwo := max(16, 1<<bits.Len(uint(len(svc.Endpoints)))) + 1
	resize(growPool, min(1+pastPowerOfTwo-len(svc.Endpoints), maxSlice))
	resize(shrinkPool, 1)

	edited := *svc
	// One connection cannot show affinity or a policy, so the same write moves the witness port.
	edit := func(f figure, also ...target) {
		edited.witness++
		measure(change{f, store.Apply, edited.object(), append(edited.inside(), also...)})
	}
	edited.SourceRanges = w.strangers(max(len(svc.SourceRanges), 1))
	edit(changeRanges, closed(svc.at(svc.LoadBalancerIP))...)
	edited.AffinitySeconds = 0
	if svc.AffinitySeconds == 0 {
		edited.AffinitySeconds = threeHours
	}
	edit(changeAffinity)
	edited.ExternalLocal, edited.HealthCheckNodePort = !svc.ExternalLocal, 0
	edit(changePolicy)

	measure(change{deleteService, store.Delete, edited.object(), closed(edited.inside())})
	measure(change{addService, store.Apply, svc.object(), svc.inside()})
}

// timeChange measures from just before an API request until connections show its effect.
func (tr *trial) timeChange(c change) {
	var request sync.WaitGroup
	defer request.Wait()
	before, start := usageOf(tr.proxy.Pid()).cpu, time.Now()
	request.Go(func() { c.write(c.object) })
	tr.await(c.figure, c.targets, start, before)
}

// deleteFifth holds the proxy still while Services are deleted, since the API
// server takes longer over that than a good proxy does.
func (tr *trial) deleteFifth() {
	doomed := tr.load.bulk[:tr.load.shape.services/5]
	for _, svc := range doomed {
		tr.load.deleted = append(tr.load.deleted, svc.object())
	}
	targets := closed(targetsOf(doomed, tr.net.node.IP))
	tr.proxy.signalAll(syscall.SIGSTOP)
	tr.api.Delete(tr.load.deleted...)
	awaitCalm(tr.t, tr.calm)
	before, start := usageOf(tr.proxy.Pid()).cpu, time.Now()
	tr.proxy.signalAll(syscall.SIGCONT)
	tr.await(deleteFifth, targets, start, before)
}
