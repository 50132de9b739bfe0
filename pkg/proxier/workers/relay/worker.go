package relay

import (
	"context"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
)

// Worker implements [workers.Worker].
type Worker struct {
	relay     *Relay
	settings  *ruleset.Settings
	nodePorts ruleset.Routes
}

// NewWorker returns a worker that listens nowhere yet.
func NewWorker(m *metrics.Metrics, warn workers.Warn) *Worker {
	failed := func(service model.Name, err error) {
		warn(service, model.Problem{Reason: "FailedToRelayLocalhostNodePort", Message: err.Error() + "; retrying"})
	}
	return &Worker{relay: New(m, failed), nodePorts: ruleset.Routes{}}
}

// Apply implements [workers.Worker].
func (w *Worker) Apply(c *workers.Commit) {
	var changed []model.Frontend
	for _, change := range c.Changes {
		change.Routes(func(f model.Frontend, before, after *ruleset.Route) {
			if f.IsNodePort() {
				w.nodePorts.Update(f, before, after)
				changed = append(changed, f)
			}
		})
	}
	if c.Settings != w.settings {
		w.settings = c.Settings
		for f := range w.nodePorts {
			changed = append(changed, f)
		}
	}
	for _, f := range changed {
		w.update(f)
	}
}

func (w *Worker) update(nodePort model.Frontend) {
	route := w.nodePorts[nodePort]
	if route == nil || !w.settings.Relay[nodePort.Family()] {
		w.relay.Delete(nodePort)
		return
	}
	pool := route.Port.Backends(route.Pool(w.settings.RelayOrigin()))
	w.relay.Set(nodePort, Target{Service: route.Service(), Endpoints: pool, Affinity: route.Affinity()})
}

// Run implements [workers.Worker].
func (w *Worker) Run(ctx context.Context) {
	<-ctx.Done()
	w.relay.Close()
}
