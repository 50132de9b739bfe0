// Package scenario says what a Service proxy must do with real packets, and
// checks that it does.
//
// The same scenarios run against nftproxy and against kube-proxy 1.34, which
// shows that the expectations are right. Where the two differ on purpose, a
// KubeProxy field or a call to [world.isKubeProxy] says how.
//
// Tables (the *_table.go files) give flags, Services, and the result for each
// source and destination. Stories change things under a running proxy.
package scenario

import (
	"net/netip"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

// Target is what the scenarios run against.
type Target struct {
	Program lab.Program
	// Store returns where a scenario puts its objects. It must hold the
	// ServiceCIDR already. Scenarios that run at once may share one.
	Store func(t *testing.T) lab.Store
	// Observe, if set, is told of each result that was as expected, while the
	// proxy still runs with the same objects. It can check a prediction.
	Observe func(t *testing.T, o Observation)
}

// Observation is what became of the connections from one source to one address.
type Observation struct {
	Proxy    *lab.Proxy // the one that decided
	Service  lab.Service
	Source   Source
	From     netip.Addr
	Protocol lab.Protocol
	To       netip.AddrPort
	Result   Result
	// Endpoints are those that answered, if the connections were forwarded.
	Endpoints []netip.AddrPort
}

// Files is a [Target.Store] for --from-files.
func Files(t *testing.T) lab.Store { return lab.NewFiles(t, lab.ServiceCIDRObject()) }

// Run runs every scenario as a subtest.
func Run(t *testing.T, target Target) {
	// Scenarios share the Node objects, so those that edit one run first, alone.
	t.Run("node health", func(t *testing.T) { nodeHealth(newWorld(t, target)) })
	t.Run("zone change", func(t *testing.T) { zoneChange(newWorld(t, target)) })

	parallel := func(name string, play func(*world)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			play(newWorld(t, target))
		})
	}
	for _, table := range tables {
		parallel(table.Name, table.play)
	}
	parallel("affinity", affinity)
	parallel("affinity timeout", affinityTimeout)
	parallel("UDP flows", udpFlows)
	parallel("health check port", healthCheckPort)
	parallel("life of a Service", serviceLife)
	parallel("pool sizes", poolSizes)
	parallel("externalIP on the node", externalIPOnNode)
	parallel("restart", restart)
	parallel("masquerade mark", masqueradeMark)
	if target.Program == lab.NFTProxy {
		parallel("contested addresses", contestedAddresses) // kube-proxy picks a winner at random
		parallel("new ServiceCIDR", newServiceCIDR)         // kube-proxy takes up to an hour
	}
}
