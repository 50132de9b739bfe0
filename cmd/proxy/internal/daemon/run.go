package daemon

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/healthcheck/bind"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/instance"
)

// stopPatience is how long the parts get to stop after a signal. Loading or reading the rules of a large cluster
// takes longer, and the exit then cuts it off. That is safe, because every transaction leaves working rules.
const stopPatience = 500 * time.Millisecond

// process holds the state that outlives a daemon. The package comment describes the states.
type process struct {
	version string
	flags   *options.Flags
	options *options.Options
	lock    instance.Lock
	control *instance.Control // nil if it cannot be opened

	isNew       bool // it has never held the lock, and so may ask for a hand-over
	gaveWay     bool // the last daemon stopped for kube-proxy, and the lock is still held
	predecessor *predecessor

	// holder is the daemon that has the lock, or nil.
	holder atomic.Pointer[daemon]
	// standingBy makes the readiness probe pass although this process does not serve. An old process sets it when it
	// hands over, so that its pod is kept. A new process sets it beside a version that cannot hand over, so that the
	// old pod is deleted.
	standingBy atomic.Bool
}

// Run is the proxy. It returns when ctx ends, and leaves the rules in place. The process must then exit.
func Run(ctx context.Context, version string, flags *options.Flags, o *options.Options) error {
	klog.InfoS("Starting nftproxy", "version", version, "kernel", host.KernelRelease())
	Warn(o.Warnings, nil)
	p := &process{version: version, flags: flags, options: o, isNew: true}
	if control, err := instance.ListenControl(); err != nil {
		klog.ErrorS(err, "The check command cannot reach this daemon, nor can an upgrade take over from it")
	} else {
		p.control = control
		go control.Serve(ctx, p.answerControl)
	}
	ended := make(chan error, 1)
	go func() { ended <- p.run(ctx) }()
	select {
	case err := <-ended:
		if ctx.Err() == nil {
			return err
		}
	case <-ctx.Done():
		select {
		case <-ended:
		case <-time.After(stopPatience):
		}
	}
	klog.InfoS("Stopping; the rules stay in place")
	return nil
}

// run runs one daemon after another, until ctx ends or a daemon fails.
func (p *process) run(ctx context.Context) error {
	defer p.lock.Release()
	for ctx.Err() == nil {
		d, err := p.waitAndServe(ctx)
		next, upgrading := errors.AsType[*successor](err)
		switch {
		case upgrading:
			p.gaveWay = false
			p.predecessor = d.lingering(ctx, p.predecessor)
			if p.handOver(ctx, next) {
				p.releasePredecessor()
				klog.InfoS("Handed over; this process serves again only if the newer one ends")
				// This pod is probably about to be deleted. A new daemon would list all objects for nothing, so start
				// one only when the newer process has ended and the lock is free.
				if err := p.lock.Acquire(ctx, func() {}); err != nil {
					return err
				}
				p.lock.Release()
			}
		case errors.Is(err, errGiveWay):
			klog.InfoS("Giving way to kube-proxy, which has started in this network namespace; the ports are free")
			p.gaveWay = true
		default:
			return err
		}
	}
	return nil
}

// waitAndServe runs one daemon, and returns why it ended. All of its goroutines have stopped by then. If a successor
// ended it, its ports still answer.
func (p *process) waitAndServe(ctx context.Context) (*daemon, error) {
	src, err := OpenSource(p.options)
	if err != nil {
		return nil, err
	}
	d, err := newDaemon(ctx, p.version, p.options)
	if err != nil {
		return nil, err
	}
	defer d.close()
	upgrading := func() bool { return errors.As(context.Cause(d.ctx), new(*successor)) }
	context.AfterFunc(d.ctx, func() {
		if !upgrading() {
			// Free these ports at once. The sync loop may need much longer to finish a load.
			d.closeServers()
		}
	})

	// Reading starts before the wait, so that a takeover is quick.
	d.useSource(src)
	err = p.wait(d)
	if err == nil {
		err = d.serve(p.flags, p.predecessor, func() {
			p.standingBy.Store(false)
			p.releasePredecessor()
		})
	}
	d.stop()
	// Stay ready during a hand-over, or the DaemonSet controller would delete this pod even for a broken successor.
	wasReady := d.health.Snapshot().Ready || p.standingBy.Load()
	p.standingBy.Store(upgrading() && wasReady)
	p.holder.Store(nil)
	bind.CloseAdopted()
	if errors.Is(context.Cause(d.ctx), errGaveUp) {
		// We share listening sockets with the older process, so let the requests that we accepted finish.
		d.lingering(ctx, nil).release()
	} else if !upgrading() {
		d.closePorts() // this includes a server that a reload opened after closeServers
	}
	p.options = d.options // it may have been reloaded
	if errors.Is(err, context.Canceled) {
		err = context.Cause(d.ctx)
	}
	return d, err
}

// wait returns once this process has the lock, and no kube-proxy is running.
func (p *process) wait(d *daemon) error {
	// If we have just given way, kube-proxy binds the ports only at its next attempt, and cannot be found until then.
	patience := bindWait
	if !p.gaveWay {
		patience = 0
		// Take the lock before looking for kube-proxy, or another nftproxy's servers would be mistaken for
		// kube-proxy's.
		if err := p.acquire(d); err != nil {
			return err
		}
	}
	// A new process has the lock, so from here it is ready only once it has synced. An old process whose successor
	// has ended stays ready while it lists again, or its pod would be deleted in favour of the broken one.
	if p.isNew {
		p.standingBy.Store(false)
	}
	p.isNew = false
	p.holder.Store(d)
	d.serveQueries()
	k := &liveKubeProxy{d: d, startedSecond: p.gaveWay}
	return waiter{k.find, k.makeWay, d.setWaiting}.untilGone(d.ctx, patience)
}

func logWaiting(reason string) {
	klog.InfoS("Waiting, with no port bound and no rule added", "reason", reason)
}

func serverPorts(o *options.Options) []uint16 {
	return []uint16{o.HealthzAddress.Port(), o.MetricsAddress.Port()}
}

// Warn logs the warnings that are not in given, which holds those that were logged before.
func Warn(warnings, given []string) {
	for _, w := range warnings {
		if !slices.Contains(given, w) {
			klog.Warning(w)
		}
	}
}
