package main

import (
	"net/http"
	"runtime"
	"strings"
	"time"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

// How often each measurement is made, if -repeat-for allows.
const starts, changes, lifecycles, rates, scrapes = 5, 25, 5, 31, 5

// trial is one peer's turn with one cluster.
type trial struct {
	*settings
	t      lab.TB
	api    *cluster.Cluster
	load   *workload
	result *result

	net   *network
	proxy *proxy
	peak  float64 // the most memory of any proxy so far
}

func (tr *trial) judge(p peer) {
	tr.join()
	tr.result.Version = strings.TrimSpace(tr.net.node.Run(p.program.Path(tr.t), "--version"))
	tr.repeat(starts, func() {
		tr.wipe()
		tr.start(coldStart, p)
	})
	tr.repeat(changes, tr.changeEndpoint)
	tr.repeat(lifecycles, tr.lifecycle)
	tr.note(churnCPU, tr.churn(churnChange).Seconds())
	tr.note(steadyMemory, usageOf(tr.proxy.Pid()).resident)
	tr.watchIdle()
	tr.connect(tr.load.sample())
	tr.repeat(starts, func() { tr.restart(warmStart, p) })
	if p.name == nftproxy {
		tr.inspect() // last, since the others' steady memory includes no scrape either
	}
	tr.stop()
	tr.note(peakMemory, tr.peak)
	if p.minSyncPeriod > 0 {
		tr.restart(eagerStart, p.eager())
		tr.note(eagerCPU, tr.churn(eagerChange).Seconds())
	}
	tr.note(rulesMemory, tr.wipe())
}

// join makes a node that has never had a proxy.
func (tr *trial) join() {
	tr.net = newNetwork(tr.t)
	tr.api.Apply(tr.net.node.Object())
}

func (tr *trial) repeat(times int, measure func()) {
	for began := time.Now(); times > 0; times-- {
		if measure(); time.Since(began) > tr.repeatFor {
			return
		}
	}
}

func (tr *trial) note(f figure, value float64) {
	if tr.result.Samples[f] == nil {
		tr.t.Logf("  %s: %s", f, f.format(value))
	}
	tr.result.Samples[f] = append(tr.result.Samples[f], value)
}

// noteWait records a wait, or ends the trial if that reached the limit.
func (tr *trial) noteWait(f figure, took time.Duration, ok bool) {
	switch {
	case ok:
		tr.note(f, took.Seconds())
	case !tr.proxy.Running():
		tr.t.Fatalf("%s ended early", tr.proxy.name)
	default:
		tr.t.Logf("  %s: gave up after %v", f, tr.limit)
		tr.result.Exceeded = map[figure]float64{f: tr.limit.Seconds()}
		runtime.Goexit() // as Fatalf does, but the other peers still get their turn
	}
}

func (tr *trial) start(f figure, p peer) {
	targets := tr.load.targets(tr.net.node.IP)
	awaitCalm(tr.t, tr.calm)
	tr.proxy = launch(tr.net, p, tr.api.Flag())
	took, ok := tr.proxy.serveAll(tr.net, targets, tr.limit)
	tr.noteWait(f, took, ok)
	tr.net.forgetFlows()
	tr.rest()
}

// restart changes the canaries while no proxy runs, since the old rules alone
// would pass for a finished start.
func (tr *trial) restart(f figure, p peer) {
	tr.stop()
	for _, svc := range tr.load.canaries {
		tr.api.Apply(tr.load.replace(svc))
	}
	tr.start(f, p)
}

func (tr *trial) stop() {
	if tr.proxy != nil {
		tr.peak = max(tr.peak, tr.proxy.end())
	}
}

// wipe ends the proxy, deletes its rules, and returns the kernel memory that this frees.
func (tr *trial) wipe() float64 {
	tr.stop()
	awaitCalm(tr.t, tr.calm)
	before := kernelMemory()
	tr.net.node.Run("nft", "flush", "ruleset")
	awaitCalm(tr.t, tr.calm)
	if tr.net.firstUnserved([]target{clusterIPOf(tr.load.canaries[0])}) == nil {
		tr.t.Fatalf("Services still work with an empty ruleset: is iptables the legacy one?")
	}
	return before - kernelMemory()
}

// quietSpell separates changes, on top of a proxy's minimum sync period.
const quietSpell = 200 * time.Millisecond

// rest waits until neither earlier work nor a rate limit can delay the proxy.
func (tr *trial) rest() { tr.proxy.rest(tr.proxy.minSyncPeriod+quietSpell, tr.limit) }

// inspect asks nftproxy how much it loaded, and times its metrics.
func (tr *trial) inspect() {
	const url = lab.MetricsURL + "/metrics"
	metrics, err := tr.net.node.Scrape(url)
	check(tr.t, err)
	tr.note(elements, metrics.Sum("nftproxy_elements_written_total"))
	tr.note(series, float64(len(metrics.Select("nftproxy_service_connections_total"))))
	tr.repeat(scrapes, func() {
		start := time.Now()
		check(tr.t, tr.net.node.WantStatus(url, http.StatusOK))
		tr.note(scrape, time.Since(start).Seconds())
	})
}

func (tr *trial) watchIdle() {
	before, generation := usageOf(tr.proxy.Pid()).cpu, tr.net.generation()
	time.Sleep(tr.idle)
	tr.note(idleTime, tr.idle.Seconds())
	tr.note(idleCPU, (usageOf(tr.proxy.Pid()).cpu-before).Seconds()/tr.idle.Seconds())
	tr.note(idleWrites, float64(tr.net.generation()-generation))
}

// connect follows each round of connections with one on a node that has no
// rules. The machine's speed drifts by more than two proxies' rates differ.
func (tr *trial) connect(targets []target) {
	bare, pods := newNetwork(tr.t), direct(tr.load.sample())
	awaitCalm(tr.t, tr.calm)
	tr.repeat(rates, func() {
		rate := tr.net.rate(targets)
		tr.note(connectionRate, rate)
		tr.note(rateShare, rate/bare.rate(pods))
	})
	tr.net.forgetFlows()
}
