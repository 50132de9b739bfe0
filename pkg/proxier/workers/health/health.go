// Package health keeps the healthCheckNodePorts in line with the rules.
package health

import (
	"context"

	"github.com/nftproxy/nftproxy/pkg/healthcheck"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
)

// Worker implements [workers.Worker].
type Worker struct{ servers *healthcheck.Services }

// New returns a worker that listens nowhere yet.
func New(node *healthcheck.Node, warn workers.Warn) *Worker {
	return &Worker{healthcheck.NewServices(node, func(service model.Name, err error) {
		warn(service, model.Problem{Reason: "FailedToStartServiceHealthcheck", Message: err.Error() + "; retrying"})
	})}
}

// Apply implements [workers.Worker].
func (w *Worker) Apply(c *workers.Commit) {
	w.servers.SetAddresses(c.Settings.NodePortListenAddresses(c.Addresses))
	for _, change := range c.Changes {
		check := change.New.HealthCheck()
		if check != change.Old.HealthCheck() {
			w.servers.Set(change.Name, check)
		}
	}
}

// Run implements [workers.Worker].
func (w *Worker) Run(ctx context.Context) {
	<-ctx.Done()
	w.servers.Close()
}
