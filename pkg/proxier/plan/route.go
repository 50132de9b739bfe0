package plan

import "net/netip"

// Pool names one of a port's two pools.
type Pool uint8

// The pools.
const (
	ClusterPool Pool = iota
	LocalPool
)

func (p Pool) String() string { return [...]string{"cluster", "local"}[p] }

// Origin is where a connection comes from, as the rules can tell.
type Origin uint8

// The origins. Pod is tested first, and needs a local-traffic detector.
const (
	FromPod Origin = iota
	FromNode
	FromOutside
)

func (o Origin) String() string { return [...]string{"pod", "node", "outside"}[o] }

// Pool returns the pool that serves connections to f from origin. A Local
// external policy exists to keep the client's address, so it binds only
// outside clients.
func (f Frontend) Pool(origin Origin) Pool {
	if f.Local && (f.Kind == ClusterIP || origin == FromOutside) {
		return LocalPool
	}
	return ClusterPool
}

// Targets returns the endpoints of one pool.
func (port *Port) Targets(pool Pool) []netip.AddrPort {
	if pool == LocalPool {
		return port.Local
	}
	return port.Cluster
}
