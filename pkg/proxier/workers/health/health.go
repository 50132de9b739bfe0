// Package health keeps the healthCheckNodePorts in line with the rules.
package health

import (
	"context"
	"net/netip"

	"github.com/nftproxy/nftproxy/pkg/healthcheck"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
)

// Worker implements [workers.Worker].
type Worker struct {
	servers *healthcheck.Services
	// resumed holds the checks of an earlier run, until the first commit.
	resumed map[model.Name]model.HealthCheck
}

// New returns a worker that listens nowhere yet.
func New(node *healthcheck.Node, warn workers.Warn) *Worker {
	return &Worker{servers: healthcheck.NewServices(node, func(service model.Name, err error) {
		warn(service, model.Problem{Reason: "FailedToStartServiceHealthcheck", Message: err.Error() + "; retrying"})
	})}
}

// Resume answers health checks as the previous run did, whose rules are still in the kernel. Otherwise a load
// balancer would drop the node until the first sync, which cannot happen while the API server is out of reach.
// Call it before the first commit.
func (w *Worker) Resume(stored ruleset.StoredHealth, hostAddresses []netip.Addr) {
	w.resumed = stored.Checks
	w.servers.SetAddresses(stored.Settings.NodePortListenAddresses(hostAddresses))
	for service, check := range stored.Checks {
		w.servers.Set(service, check)
	}
}

// Apply implements [workers.Worker].
func (w *Worker) Apply(c *workers.Commit) {
	w.servers.SetAddresses(c.Settings.NodePortListenAddresses(c.Addresses))
	for _, change := range c.Changes {
		check := change.New.HealthCheck()
		if check != change.Old.HealthCheck() {
			w.servers.Set(change.Name, check)
			delete(w.resumed, change.Name)
		}
	}
	// The first commit lists all Services, so a resumed check that it did not set is no longer wanted.
	for gone := range w.resumed {
		w.servers.Set(gone, model.HealthCheck{})
	}
	w.resumed = nil
}

// Run implements [workers.Worker]. The ports stay open until Close, so that an upgrade can hand them over.
func (*Worker) Run(context.Context) {}

// Close frees the ports.
func (w *Worker) Close() { w.servers.Close() }
