package conntrack

import (
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Timeouts holds conntrack's timeout sysctls. An entry does not say when its last packet came. But each packet
// resets its timeout, so a UDP entry with 100 s left of 120 s has been idle for about 20 s.
type Timeouts struct {
	tcp [tcpClose + 1][]time.Duration // by state
	udp []time.Duration
	// repeating holds tcp_timeout_max_retrans and then tcp_timeout_established.
	repeating []time.Duration
}

// ReadTimeouts reads the sysctls. It leaves out any that cannot be read.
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

// Repeating reports whether conntrack has shortened the timeout of an established TCP flow. It does so when one side
// retransmits and gets no answer, when a window is closed, or while data is unacknowledged. See nf_conntrack_tcp_packet
// in https://github.com/torvalds/linux/blob/master/net/netfilter/nf_conntrack_proto_tcp.c.
func (t *Timeouts) Repeating(f Flow) bool {
	if f.tcpState != tcpEstablished || len(t.repeating) != 2 {
		return false
	}
	short, usual := t.repeating[0], t.repeating[1]
	return f.Timeout <= short && short < usual
}
