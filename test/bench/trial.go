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
const starts, changes, lifecycles, commands = 5, 25, 5, 3

// idleSpell is how long a proxy is watched while nothing changes. It covers one of client-go's pings.
const idleSpell = 30 * time.Second

// trial is one peer's turn with one cluster.
type trial struct {
	*settings
	t      lab.TB
	api    *cluster.Cluster
	load   *workload
	peer   peer
	result *result

	net   *network
	proxy *proxy
	peak  float64 // the most memory of any proxy so far
}

func (tr *trial) run() {
	tr.net = newNetwork(tr.t)
	// The last trial may have been given up halfway through the subject's changes.
	tr.api.Apply(append(tr.load.deleted, tr.net.node.Object(), tr.load.subject.object())...)
	tr.load.deleted = nil
	if tr.peer.name == floor {
		tr.floors()
		return
	}
	tr.result.Version = strings.TrimSpace(tr.net.node.Run(tr.peer.path(tr.t), "--version"))
	shape := tr.load.shape

	tr.repeat(starts, func() {
		tr.wipe()
		tr.start(coldStart, tr.api.Flag())
	})
	if shape.has(flows) {
		tr.net.openFlows(targetsOf(tr.load.shapedServices(), tr.net.node.IP), shape.traits[flows])
	}
	tr.changeAll(tr.timeChange)
	if len(tr.load.bulk) >= churnUpdates && (!tr.short || shape.has(flows)) {
		tr.churn()
	}
	tr.note(steadyMemory, usageOf(tr.proxy.Pid()).resident)
	if !tr.short {
		tr.note(idleWakeUps, tr.proxy.wakeUpRate(idleSpell))
	}
	tr.repeat(starts, tr.restart)
	tr.note(peakMemory, max(tr.peak, tr.proxy.peak()))

	if tr.peer.name == nftproxy {
		tr.extras()
	}
	if shape.has(ranges) && shape.services >= 5 {
		tr.deleteFifth()
	}
	if !tr.short {
		tr.note(rulesMemory, tr.weighRules())
	}
}

func (tr *trial) repeat(times int, measure func()) {
	began := time.Now()
	for i := 0; i < times && (i == 0 || time.Since(began) < tr.repeatFor); i++ {
		measure()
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
	if !ok {
		tr.giveUp(f)
	}
	tr.note(f, took.Seconds())
}

func (tr *trial) giveUp(f figure) {
	if !tr.proxy.Running() {
		tr.t.Fatalf("%s ended early", tr.peer.name)
	}
	tr.t.Logf("  %s: gave up after %v", f, tr.limit)
	tr.result.Exceeded = map[figure]float64{f: tr.limit.Seconds()}
	runtime.Goexit() // as Fatalf does, but the other peers still get their turn
}

// await records the time from start until connections do what the targets ask. It then waits
// until neither more work nor a rate limit can delay the proxy, and records the CPU time too.
func (tr *trial) await(f figure, targets []target, start time.Time, cpuBefore time.Duration) {
	took, ok := tr.proxy.serveAll(tr.net, targets, start, tr.limit)
	tr.noteWait(f, took, ok)
	tr.rest(f.cpu(), tr.peer.minSyncPeriod+tr.quietSpell())
	tr.note(f.cpu(), (usageOf(tr.proxy.Pid()).cpu - cpuBefore).Seconds())
}

func (tr *trial) rest(f figure, window time.Duration) {
	if !tr.proxy.rest(window, tr.limit) {
		tr.giveUp(f)
	}
}

// quietSpell separates changes, on top of a proxy's minimum sync period.
func (tr *trial) quietSpell() time.Duration {
	if tr.short {
		return 50 * time.Millisecond
	}
	return 200 * time.Millisecond
}

func (tr *trial) start(f figure, source string) {
	targets := targetsOf(tr.load.all(), tr.net.node.IP)
	awaitCalm(tr.t, tr.calm)
	tr.proxy = launch(tr.net, tr.peer, source)
	tr.await(f, targets, tr.proxy.launched, 0)
}

// restart changes the canaries while no proxy runs, since the old rules alone
// would pass for a finished start.
func (tr *trial) restart() {
	tr.stop()
	var slices []lab.Object
	for _, svc := range tr.load.canaries {
		slices = append(slices, tr.load.replace(svc))
	}
	tr.api.Apply(slices...)
	tr.start(warmStart, tr.api.Flag())
}

func (tr *trial) stop() {
	if tr.proxy != nil {
		tr.peak = max(tr.peak, tr.proxy.peak())
		tr.proxy.end()
	}
}

// wipe ends the proxy, and deletes its rules and flows.
func (tr *trial) wipe() {
	tr.stop()
	tr.net.node.Run("nft", "flush", "ruleset")
	tr.net.forgetFlows()
	if len(tr.net.remaining(closed(tr.load.canaries[0].inside()))) > 0 {
		tr.t.Fatalf("Services still work with an empty ruleset: is iptables the legacy one?")
	}
}

// weighRules returns the kernel memory that a wipe frees.
func (tr *trial) weighRules() float64 {
	tr.stop()
	tr.net.forgetFlows()
	awaitCalm(tr.t, tr.calm)
	before := kernelMemory()
	tr.wipe()
	time.Sleep(time.Second) // the kernel frees them after a grace period
	awaitCalm(tr.t, tr.calm)
	return before - kernelMemory()
}

// extras times what only nftproxy has.
func (tr *trial) extras() {
	node, subject := tr.net.node, "default/"+tr.load.subject.Name
	files := lab.NewFiles(tr.t, append(tr.load.objects(), node.Object())...)
	timed := func(f figure, do func()) {
		tr.repeat(commands, func() {
			start := time.Now()
			do()
			tr.note(f, time.Since(start).Seconds())
		})
	}
	command := func(args ...string) func() {
		return func() { node.Run(tr.peer.path(tr.t), args...) }
	}
	awaitCalm(tr.t, tr.calm)
	timed(scrape, func() { lab.Must(tr.t, node.WantStatus(lab.MetricsURL+"/metrics", http.StatusOK)) })
	timed(explainLive, command("explain", subject))
	timed(explainFiles, command("explain", subject, files.Flag(), hostnameFlag))
	timed(render, command("render", files.Flag(), hostnameFlag))

	// A second node, so that this one keeps its proxy and its rules.
	other := *tr
	other.net, other.proxy = newNetwork(tr.t), nil
	other.start(filesStart, files.Flag())
	other.stop()
}
