package lab

import (
	"net/netip"
	"time"
)

// StartFlow opens one TCP connection or UDP flow, and uses it up to perSecond
// times a second, until Stop or until it has done so limit times. Each exchange
// counts as a connection in the report, which names one pod if the flow held.
func (h *Host) StartFlow(protocol Protocol, to netip.AddrPort, perSecond, limit int) *Traffic {
	h.t.Helper()
	open := h.DialUDP
	if protocol == TCP {
		open = h.Hold
	}
	conn, tr := open(to), &Traffic{report: Report{ByPod: map[string]int{}}}
	tr.stop = every(h.t, time.Second/time.Duration(perSecond), limit, func() { tr.record(time.Now(), conn.AskWithin(Patience)) })
	return tr
}
