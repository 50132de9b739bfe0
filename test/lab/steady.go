package lab

import (
	"net/netip"
	"time"
)

// StartSerialTraffic is StartTraffic with one connection at a time. On a busy
// machine it slows down rather than overflow a pod's socket, so a loss is the proxy's.
func (h *Host) StartSerialTraffic(p Probe, perSecond, limit int) *Traffic {
	return h.repeat(func() Outcome { return h.Send(p) }, perSecond, limit)
}

// StartFlow is StartSerialTraffic on one TCP connection or UDP flow. Each
// exchange counts as a connection in the report, which names one pod if the flow held.
func (h *Host) StartFlow(protocol Protocol, to netip.AddrPort, perSecond, limit int) *Traffic {
	h.t.Helper()
	open := h.DialUDP
	if protocol == TCP {
		open = h.Hold
	}
	conn := open(to)
	return h.repeat(func() Outcome { return conn.AskWithin(Patience) }, perSecond, limit)
}

func (h *Host) repeat(exchange func() Outcome, perSecond, limit int) *Traffic {
	tr := &Traffic{report: Report{ByPod: map[string]int{}}}
	tr.stop = every(h.t, time.Second/time.Duration(perSecond), limit, func() { tr.record(time.Now(), exchange()) })
	return tr
}
