package conntrack

import (
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Timeouts holds the kernel's timeouts. An entry does not give its age, but
// what is left of its timeout shows how long it has been idle.
type Timeouts struct {
	tcp [tcpClose + 1][]time.Duration // by state
	udp []time.Duration
	// repeating has the timeout for repeated segments, and then the usual one.
	repeating []time.Duration
}

// ReadTimeouts leaves out those that the kernel does not show.
func ReadTimeouts() Timeouts {
	states := [...][]string{
		1: {"syn_sent"}, {"syn_recv"}, {"unacknowledged", "established"},
		{"fin_wait"}, {"close_wait"}, {"last_ack"}, {"time_wait"}, {"close"},
	}
	t := Timeouts{
		udp:       readTimeouts("udp_timeout", "", "_stream"),
		repeating: readTimeouts("tcp_timeout_", "max_retrans", "established"),
	}
	slices.Sort(t.udp) // Idle takes the first timeout that fits, and must not overstate
	for state, names := range states {
		t.tcp[state] = readTimeouts("tcp_timeout_", names...)
	}
	return t
}

func readTimeouts(prefix string, names ...string) (timeouts []time.Duration) {
	for _, name := range names {
		if seconds, err := host.ConntrackSetting(prefix + name); err == nil {
			timeouts = append(timeouts, time.Duration(seconds)*time.Second)
		}
	}
	return timeouts
}

// Idle returns the whole seconds since a TCP or UDP flow's last packet, or zero if that is unknown.
func (t *Timeouts) Idle(f Flow) time.Duration {
	var candidates []time.Duration
	switch {
	case f.Protocol == model.UDP:
		candidates = t.udp
	case f.Protocol == model.TCP && int(f.tcpState) < len(t.tcp):
		candidates = t.tcp[f.tcpState]
	}
	for _, full := range candidates {
		if full >= f.Timeout {
			return max(0, full-f.Timeout-time.Second) // the kernel rounds f.Timeout down
		}
	}
	return 0
}

// Repeating reports whether an established TCP flow has the short timeout that conntrack gives it when
// a segment is repeated with no answer between, a window is closed, or data is unacknowledged.
func (t *Timeouts) Repeating(f Flow) bool {
	if f.tcpState != tcpEstablished || len(t.repeating) != 2 {
		return false
	}
	short, usual := t.repeating[0], t.repeating[1]
	return f.Timeout <= short && short < usual
}
