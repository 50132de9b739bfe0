package daemon

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/cmd/inspect/doctor"
	"github.com/nftproxy/nftproxy/cmd/inspect/explain"
	"github.com/nftproxy/nftproxy/cmd/inspect/query"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/instance"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// serveQueries has the socket open when it returns. Services work without it,
// so no failure here ends the daemon.
func (d *daemon) serveQueries() {
	complain := func(err error) {
		if err != nil {
			klog.ErrorS(err, "The explain and status commands cannot reach this daemon")
		}
	}
	listener, err := instance.Listen()
	if err != nil {
		complain(err)
		return
	}
	d.start(infallible(func(ctx context.Context) {
		defer listener.Close()
		kernel := new(nft.Reader)
		defer kernel.Close()
		server := query.Server{
			View:   d.proxier.View,
			Live:   &explain.Live{Kernel: kernel, Connections: d.counters.Service},
			Status: d.status,
			Doctor: d.doctor,
			Describe: func(ctx context.Context, service model.Name) (map[netip.Addr]model.EndpointInfo, error) {
				return d.source.Load().Describe(ctx, service)
			},
		}
		complain(server.Serve(ctx, listener))
	}))
}

func (d *daemon) status() *query.Status {
	o, src := d.applied.Load(), d.source.Load()
	s := &query.Status{
		Version: d.version, Node: o.Proxy.NodeName, Mode: o.Proxy.Mode, Source: strings.Join(o.FromFiles, ", "),
		Snapshot: d.health.Snapshot(), History: d.proxier.History(), Time: time.Now(),
		Waiting: d.waiting.Load(), SetAside: d.deadNodes.Verdicts(),
	}
	if src.Client != nil {
		s.Source = src.Client.Server()
	}
	s.AddWatches(src.staleness())
	s.AddServices(d.proxier.View)
	return s
}

func (d *daemon) doctor(ctx context.Context) (doctor.Daemon, error) {
	src, view := d.source.Load(), d.proxier.View
	answer := doctor.Daemon{
		Synced:    view.Generation() != 0,
		Stale:     slices.ContainsFunc(src.staleness(), func(w model.Staleness) bool { return w.Stale > 0 }),
		SyncError: d.proxier.History().LastError,
	}
	if waiting := d.waiting.Load(); waiting != nil {
		answer.Waiting = waiting.String()
	}
	if err := d.configErr(); err != nil {
		answer.ConfigError = err.Error()
	}
	if err := src.ManifestError(); err != nil {
		answer.ManifestError = err.Error()
	}
	var objects *doctor.Objects
	if answer.Synced {
		objects = &doctor.Objects{View: view, Node: src.Node}
	}
	var needsErr, socketsErr error
	answer.Needs, needsErr = doctor.NeedsOf(ctx, d.applied.Load(), objects)
	answer.Sockets, socketsErr = instance.OwnSockets()
	return answer, errors.Join(needsErr, socketsErr)
}
