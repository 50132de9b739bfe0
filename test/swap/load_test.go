package swap

import (
	"fmt"
	"net/netip"

	"github.com/nftproxy/nftproxy/test/lab"
)

const perSecond, mostConnections = 25, 10_000

// answerTimeout is long, so that a late answer on a busy machine is no loss.
// TCP hides a dropped packet within it, but UDP does not.
var answerTimeout = lab.Patience

// load is traffic that must not notice a change.
type load struct {
	site    *site
	streams []stream
}

type stream struct {
	*lab.Traffic
	name    string
	oneFlow bool
}

// add starts new connections from a host to an address, and holds one open, in each protocol.
func (l *load) add(from *lab.Host, to netip.AddrPort, protocols ...lab.Protocol) {
	l.site.Helper()
	for _, protocol := range protocols {
		name := fmt.Sprintf("%s from %s to %s", protocol, from.Name, to)
		probe := lab.Probe{Protocol: protocol, To: to, Timeout: answerTimeout}
		l.streams = append(l.streams,
			stream{from.StartSerialTraffic(probe, perSecond, mostConnections), "new " + name, false},
			stream{from.StartFlow(protocol, to, perSecond, mostConnections), "held " + name, true})
	}
}

// startLoad uses each kind of address of a Service, in both families.
func (s *site) startLoad(svc lab.Service) *load {
	s.Helper()
	l := &load{site: s}
	for _, f := range lab.Families {
		l.add(s.pod, svc.ClusterIP.At(f, servicePort), lab.TCP, lab.UDP)
		l.add(s.node.Host, svc.LoadBalancerIP.At(f, servicePort), lab.TCP, lab.UDP)
		l.add(s.outside, s.node.IP.At(f, nodePort(svc)), lab.TCP, lab.UDP)
	}
	l.flow()
	return l
}

// flow waits until every stream has been used a few more times.
func (l *load) flow() {
	l.site.Helper()
	before := make([]int, len(l.streams))
	for i, s := range l.streams {
		before[i] = s.Made()
	}
	for i, s := range l.streams {
		// A stream that has lost a packet takes answerTimeout to say so.
		err := lab.Poll(2*answerTimeout, func() error {
			if s.Made() < before[i]+5 {
				return fmt.Errorf("%s has stalled", s.name)
			}
			return nil
		})
		if err != nil {
			l.site.Fatalf("%v: %v", err, s.Stop())
		}
	}
}

// wantNoLoss ends the load.
func (l *load) wantNoLoss(during string) {
	l.site.Helper()
	l.flow()
	made := 0
	for _, s := range l.streams {
		r := s.Stop()
		if made += r.Made; r.Lost > 0 || s.oneFlow && len(r.ByPod) != 1 {
			l.site.Errorf("%s, %s: %v", during, s.name, r)
		}
	}
	l.site.Logf("%s: %d connections and exchanges", during, made)
}
