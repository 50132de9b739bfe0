// Package daemon starts the parts of a running proxy, and connects them.
//
// The process holds the instance lock until it ends or is upgraded (see upgrade.go), and alternates:
//
//	        no kube-proxy, or it stayed away
//	waiting ────────────────────────────────▶ serving
//	        ◀────────────────────────────────
//	           kube-proxy's rules appeared
//
// While it waits it reads objects and answers queries, but adds no rule and
// binds no port. Each wait builds the daemon anew, so serving always starts as
// after a restart.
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

// stopPatience is how long the parts get to stop. A load or a dump of a large cluster takes longer,
// and the exit cuts it off. That is as safe as a crash: each transaction leaves rules that serve.
const stopPatience = 500 * time.Millisecond

// process is what lasts from one daemon to the next.
type process struct {
	version string
	flags   *options.Flags
	options *options.Options
	lock    instance.Lock
	control *instance.Control // nil if it cannot be opened

	isNew       bool // it has never held the lock
	gaveWay     bool // to kube-proxy, and so holds the lock
	predecessor *predecessor

	// holder is the daemon that has the lock, or nil.
	holder atomic.Pointer[daemon]
	// standingBy is set while another nftproxy serves, and this one counts as ready all the same.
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
				// Listing all objects once more would be wasted, as this pod is about to be deleted.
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

// waitAndServe runs one daemon. When it returns, nothing of it is running but, for a successor, its ports.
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
			d.closeServers() // at once, whereas a load runs to its end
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
	// A pod that is not ready is deleted as soon as it has a successor, even a broken one.
	wasReady := d.health.Snapshot().Ready || p.standingBy.Load()
	p.standingBy.Store(upgrading() && wasReady)
	p.holder.Store(nil)
	bind.CloseAdopted()
	if errors.Is(context.Cause(d.ctx), errGaveUp) {
		d.lingering(ctx, nil).release() // it may have accepted requests at the ports that it shares
	} else if !upgrading() {
		d.closePorts() // a reload may have opened one since
	}
	p.options = d.options // it may have been reloaded
	if errors.Is(err, context.Canceled) {
		err = context.Cause(d.ctx)
	}
	return d, err
}

func (p *process) wait(d *daemon) error {
	patience := bindWait // a kube-proxy that started second has yet to try its ports again
	if !p.gaveWay {
		patience = 0
		// The lock comes first: without it, another nftproxy's servers would pass for kube-proxy's.
		if err := p.acquire(d); err != nil {
			return err
		}
	}
	// One whose successor has ended stays ready while it lists again, or its pod would be deleted for the broken one.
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

// Warn logs the warnings that have not been given before.
func Warn(warnings, given []string) {
	for _, w := range warnings {
		if !slices.Contains(given, w) {
			klog.Warning(w)
		}
	}
}
