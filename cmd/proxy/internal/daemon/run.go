// Package daemon starts the parts of a running proxy, and connects them.
//
// The process holds the instance lock from first to last, and alternates:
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
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/config/options"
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
	gaveWay bool // and so holds the lock
}

// Run is the proxy. It returns when ctx ends, and leaves the rules in place. The process must then exit.
func Run(ctx context.Context, version string, flags *options.Flags, o *options.Options) error {
	klog.InfoS("Starting nftproxy", "version", version, "kernel", host.KernelRelease())
	Warn(o.Warnings, nil)
	p := &process{version: version, flags: flags, options: o}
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
	err := p.waitAndServe(ctx)
	for errors.Is(err, errGiveWay) && ctx.Err() == nil {
		klog.InfoS("Giving way to kube-proxy, which has started in this network namespace; the ports are free")
		p.gaveWay = true
		err = p.waitAndServe(ctx)
	}
	return err
}

// waitAndServe runs one daemon. When it returns, nothing of it is running.
func (p *process) waitAndServe(ctx context.Context) error {
	src, err := OpenSource(p.options)
	if err != nil {
		return err
	}
	d, err := newDaemon(ctx, p.version, p.options)
	if err != nil {
		return err
	}
	defer d.close()
	context.AfterFunc(d.ctx, d.closePorts) // at once, whereas a load runs to its end

	// Reading starts before the wait, so that a takeover is quick.
	d.useSource(src)
	err = p.wait(d)
	if err == nil {
		err = d.serve(p.flags)
	}
	d.stop()
	d.closePorts()        // a reload may have opened one since
	p.options = d.options // it may have been reloaded
	if errors.Is(err, context.Canceled) {
		err = context.Cause(d.ctx)
	}
	return err
}

func (p *process) wait(d *daemon) error {
	patience := bindWait // a kube-proxy that started second has yet to try its ports again
	if !p.gaveWay {
		patience = 0
		// The lock comes first: without it, another nftproxy's servers would pass for kube-proxy's.
		if err := p.lock.Acquire(d.ctx, func() { logWaiting(instance.ErrLocked.Error()) }); err != nil {
			return err
		}
	}
	d.serveQueries()
	k := &liveKubeProxy{d: d, second: p.gaveWay}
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
