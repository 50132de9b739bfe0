package lab

import (
	"fmt"
	"net/netip"
)

// Load is traffic that must not notice a change.
type Load struct {
	rig     *Rig
	streams []stream
}

type stream struct {
	*Traffic
	name    string
	oneFlow bool
}

// NewLoad returns a load with no traffic yet.
func (r *Rig) NewLoad() *Load { return &Load{rig: r} }

// StartLoad uses a Service over TCP and UDP in both families: its ClusterIPs from a pod, its load balancer
// addresses from the node, and its NodePorts from outside.
func (r *Rig) StartLoad(s Service) *Load {
	r.Helper()
	l := r.NewLoad()
	for _, f := range Families {
		l.Add(r.Client, s.ClusterIP.At(f, ServicePort), TCP, UDP)
		l.Add(r.Node.Host, s.LoadBalancerIP.At(f, ServicePort), TCP, UDP)
		l.Add(r.Outside, r.Node.IP.At(f, s.NodePort()), TCP, UDP)
	}
	l.Flow()
	return l
}

// Add starts new connections from a host to an address, and holds one open, in each protocol.
// An answer may be late, as the machine may be busy. So TCP hides a dropped packet, but UDP does not.
func (l *Load) Add(from *Host, to netip.AddrPort, protocols ...Protocol) {
	l.rig.Helper()
	const perSecond, limit = 25, 10_000
	for _, protocol := range protocols {
		name := fmt.Sprintf("%s from %s to %s", protocol, from.Name, to)
		probe := Probe{Protocol: protocol, To: to, Timeout: Patience}
		l.streams = append(l.streams,
			stream{from.StartSerialTraffic(probe, perSecond, limit), "new " + name, false},
			stream{from.StartFlow(protocol, to, perSecond, limit), "held " + name, true})
	}
}

// Flow waits until every stream has been used a few more times.
func (l *Load) Flow() {
	l.rig.Helper()
	before := make([]int, len(l.streams))
	for i, s := range l.streams {
		before[i] = s.Made()
	}
	for i, s := range l.streams {
		// A stream that has lost a packet takes Patience to say so.
		err := Poll(2*Patience, func() error {
			if s.Made() < before[i]+5 {
				return fmt.Errorf("%s has stalled", s.name)
			}
			return nil
		})
		if err != nil {
			l.rig.Fatalf("%v: %v", err, s.Stop())
		}
	}
}

// WantNoLoss ends the load. It expects that all was answered, and that no held flow moved to another pod.
func (l *Load) WantNoLoss(during string) {
	l.rig.Helper()
	l.Flow()
	made := 0
	for _, s := range l.streams {
		report := s.Stop()
		made += report.Made
		if report.Lost > 0 || s.oneFlow && len(report.ByPod) != 1 {
			l.rig.Errorf("%s, %s: %v", during, s.name, report)
		}
	}
	l.rig.Logf("%s: %d connections and exchanges", during, made)
}
