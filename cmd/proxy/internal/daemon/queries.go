package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/cmd/inspect/doctor"
	"github.com/nftproxy/nftproxy/cmd/inspect/explain"
	"github.com/nftproxy/nftproxy/cmd/inspect/flows"
	"github.com/nftproxy/nftproxy/cmd/inspect/query"
	"github.com/nftproxy/nftproxy/pkg/healthcheck/bind"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/instance"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// serveQueries answers commands such as explain and status. The socket is open when it returns. Services work without
// it, so a failure here is only logged.
func (d *daemon) serveQueries() {
	listener, err := instance.Listen()
	if err != nil {
		klog.ErrorS(err, "The explain and status commands cannot reach this daemon")
		return
	}
	view, live := d.proxier.View, &explain.Live{Connections: d.counters.Service}
	answers := query.NewServer()
	query.DaemonStatus.Handle(answers, d.status)
	query.Doctor.Handle(answers, d.doctor)
	query.Services.Handle(answers, func(context.Context, struct{}) ([]model.Name, error) { return view.Names(nil), nil })
	query.Node.Handle(answers, func(ctx context.Context, name string) (*model.Node, error) {
		return d.source.Load().Node(ctx, name)
	})
	query.Flows.Handle(answers, func(ctx context.Context, target string) (*flows.Report, error) {
		return explain.Flows(ctx, view, target, d.source.Load().Describe)
	})
	query.Explain.Handle(answers, func(ctx context.Context, q explain.Query) (*explain.Report, error) {
		src := d.source.Load()
		report, err := explain.Explain(view, live, q)
		switch reason := src.outOfTouch(); {
		case errors.Is(err, explain.ErrNotSynced) && reason != "":
			return nil, fmt.Errorf("the daemon has not finished its first sync, and is %s", reason)
		case err != nil:
			return nil, err
		default:
			report.Stale = reason
		}
		if q.Traffic {
			report.AddTraffic(ctx, view, src.Describe)
			report.AddRefusals(d.retries.Refusing(), time.Now())
		}
		return report, nil
	})
	d.start(func(ctx context.Context) {
		defer live.Kernel.Close()
		server := bind.NewClients().NewServer(answers)
		context.AfterFunc(ctx, func() { server.Close() })
		if err := server.Serve(listener); ctx.Err() == nil {
			klog.ErrorS(err, "The explain and status commands can no longer reach this daemon")
		}
	})
}

// outOfTouch says why the objects may be stale, or is empty.
func (s *Source) outOfTouch() string {
	if s.Client == nil {
		return ""
	}
	return query.OutOfTouch(s.Client.Server(), s.staleness())
}

func (d *daemon) status(context.Context, struct{}) (*query.Status, error) {
	o, src := d.applied.Load(), d.source.Load()
	s := &query.Status{
		Version: d.version, Node: o.Proxy.NodeName, Mode: o.Proxy.Mode, Source: strings.Join(o.FromFiles, ", "),
		Snapshot: d.health.Snapshot(), History: d.proxier.History(), Time: time.Now(),
		Waiting: d.waiting.Load(), SetAside: d.deadNodes.DeadNodes(), Watches: src.staleness(),
	}
	if src.Client != nil {
		s.Source = src.Client.Server()
	}
	s.Refusing, s.NoRetries = d.retries.Refusing(), d.whyNoRetries()
	s.AddServices(d.proxier.View)
	return s, nil
}

// whyNoRetries says why --retry-refused does not work. It is empty if that works or is turned off.
func (d *daemon) whyNoRetries() string {
	if err := d.retries.Failure(); err != nil && d.applied.Load().Proxy.RetryRefused {
		return err.Error()
	}
	return ""
}

func (d *daemon) doctor(ctx context.Context, _ struct{}) (_ *doctor.Daemon, err error) {
	src, view, history := d.source.Load(), d.proxier.View, d.proxier.History()
	answer := &doctor.Daemon{
		Synced:      view.Installed().Generation != 0,
		OutOfTouch:  src.outOfTouch(),
		SyncError:   cmp.Or(history.LastError, history.Unserved),
		NoRetries:   d.whyNoRetries(),
		ConfigError: refusal(&d.configError), ManifestError: refusal(&src.manifestError),
	}
	if waiting := d.waiting.Load(); waiting != nil {
		answer.Waiting = waiting.String()
	}
	var objects *doctor.Objects
	if answer.Synced {
		objects = &doctor.Objects{View: view, Node: src.Node}
	}
	answer.Needs = doctor.NeedsOf(ctx, d.applied.Load(), objects)
	answer.Sockets, err = instance.OwnSockets()
	return answer, err
}
