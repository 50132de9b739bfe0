package main

import (
	"context"
	"strings"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/doctor"
	"github.com/nftproxy/nftproxy/pkg/proxier/explain"
	"github.com/nftproxy/nftproxy/pkg/proxier/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/instance"
	"github.com/nftproxy/nftproxy/pkg/proxier/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/query"
)

// askDaemon reaches the daemon of this network namespace.
var askDaemon = query.Client(instance.Dial)

// serveQueries has the socket open when it returns. Services work without it,
// so no failure here ends the daemon.
func (d *daemon) serveQueries() {
	complain := func(err error) {
		if err != nil {
			klog.ErrorS(err, "The explain and status commands cannot reach this daemon")
		}
	}
	listener, err := instance.Listen()
	if complain(err); err != nil {
		return
	}
	d.start(infallible(func(ctx context.Context) {
		defer listener.Close()
		kernel, err := nft.OpenReader()
		if complain(err); err != nil {
			return
		}
		defer kernel.Close()
		server := query.Server{
			View:   d.proxier.View,
			Live:   &explain.Live{Kernel: kernel, Connections: d.proxier.Connections, Interface: host.InterfaceTo},
			Status: d.status,
			Needs:  func() doctor.Needs { return doctor.NeedsOf(d.applied.Load(), d.proxier.View) },
		}
		complain(server.Serve(ctx, listener))
	}))
}

func (d *daemon) status() *query.Status {
	o, src := d.applied.Load(), d.source.Load()
	s := &query.Status{
		Version: version, Node: o.Proxy.NodeName, Mode: o.Proxy.Mode, Source: strings.Join(o.FromFiles, ", "),
		Snapshot: d.health.Snapshot(), History: d.proxier.History(), Time: time.Now(),
	}
	if src.client != nil {
		s.Source = src.client.Server()
	}
	s.AddWatches(src.staleness())
	s.AddServices(d.proxier.View)
	return s
}
