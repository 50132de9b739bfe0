package inspect

import (
	"slices"

	"github.com/nftproxy/nftproxy/test/lab"
)

// badNews is the exit status of an answer that is a no.
const badNews = 2

// webService returns the nth Service: an IPv4 load balancer with one port and the endpoint a.
func webService(r *lab.Rig, n int, name string) lab.Service {
	return lab.Service{
		Name:           name,
		ClusterIP:      lab.ClusterIP(n).Only(lab.IPv4),
		LoadBalancerIP: lab.LoadBalancerIP(n).Only(lab.IPv4),
		Ports:          []lab.Port{{Name: "http", NodePort: lab.NodePort(n)}},
		Endpoints:      lab.Endpoints(r.A),
	}
}

// offline runs a command with the daemon's flags, and without any capability.
func offline(r *lab.Rig, args ...string) lab.Result {
	r.Helper()
	unprivileged := []string{"--bounding-set=-all", "--inh-caps=-all", lab.NFTProxy.Path(r)}
	return r.Exec("setpriv", slices.Concat(unprivileged, args, r.Args())...)
}
