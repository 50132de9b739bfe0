package daemon

import (
	"context"
	"strings"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/cmd/inspect/doctor"
	"github.com/nftproxy/nftproxy/cmd/inspect/explain"
	"github.com/nftproxy/nftproxy/cmd/inspect/query"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/instance"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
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
		kernel, err := nft.OpenReader()
		if err != nil {
			complain(err)
			return
		}
		defer kernel.Close()
		server := query.Server{
			View:   d.proxier.View,
			Live:   &explain.Live{Kernel: kernel, Connections: d.counters.Service, Interface: host.InterfaceTo},
			Status: d.status,
			Needs:  func() doctor.Needs { return doctor.NeedsOf(d.applied.Load(), d.proxier.View) },
		}
		complain(server.Serve(ctx, listener))
	}))
}

func (d *daemon) status() *query.Status {
	o, src := d.applied.Load(), d.source.Load()
	s := &query.Status{
		Version: d.version, Node: o.Proxy.NodeName, Mode: o.Proxy.Mode, Source: strings.Join(o.FromFiles, ", "),
		Snapshot: d.health.Snapshot(), History: d.proxier.History(), Time: time.Now(),
		Waiting: d.waiting.Load(),
	}
	if src.Client != nil {
		s.Source = src.Client.Server()
	}
	s.AddWatches(src.staleness())
	s.AddServices(d.proxier.View)
	return s
}
