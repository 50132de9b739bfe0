package lab

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
)

// Protocol is a protocol as the API names it.
type Protocol = v1.Protocol

// The protocols of a probe.
const (
	TCP           = v1.ProtocolTCP
	UDP           = v1.ProtocolUDP
	SCTP          = v1.ProtocolSCTP
	Ping Protocol = "Ping" // an ICMP echo; its answer names no pod
)

// Verdict is what became of a connection.
type Verdict string

// The verdicts.
const (
	Answered Verdict = "answered"
	Rejected Verdict = "rejected" // by ICMP port-unreachable
	Refused  Verdict = "refused"  // by a TCP reset
	Dropped  Verdict = "dropped"  // nothing came back in time
	Failed   Verdict = "failed"   // in some other way: see Outcome.Err
)

// Outcome is the result of one probe.
type Outcome struct {
	Verdict     Verdict
	Pod         string     // who answered
	Port        uint16     // on which of its ports
	Source      netip.Addr // the source address that it saw
	Masqueraded bool       // which was not the client's
	Err         error
}

func failed(err error) Outcome { return Outcome{Verdict: Failed, Err: err} }

func (o Outcome) String() string {
	switch {
	case o.Err != nil:
		return fmt.Sprintf("%s: %v", o.Verdict, o.Err)
	case o.Pod == "":
		return string(o.Verdict)
	case o.Masqueraded:
		return fmt.Sprintf("answered by %s, masqueraded as %s", o.Pod, o.Source)
	}
	return "answered by " + o.Pod
}

// Want returns an error unless the verdict is v.
func (o Outcome) Want(v Verdict) error {
	if o.Verdict != v {
		return fmt.Errorf("%v, want %s", o, v)
	}
	return nil
}

// WantPod returns an error unless one of the named pods answered.
func (o Outcome) WantPod(names ...string) error {
	if o.Verdict != Answered || !slices.Contains(names, o.Pod) {
		return fmt.Errorf("%v, want an answer from %v", o, names)
	}
	return nil
}

// DefaultTimeout is how long a probe waits. It ends before TCP would send its
// SYN again, so a lost first packet shows.
const DefaultTimeout = 900 * time.Millisecond

// Probe describes one new connection.
type Probe struct {
	Protocol Protocol // TCP if empty
	To       netip.AddrPort
	From     netip.Addr    // chosen by the kernel if zero
	FromPort uint16        // one that no recent probe had if zero
	Timeout  time.Duration // DefaultTimeout if zero
	Mark     uint32        // the packet mark, which only the sender's own rules see
	Priority uint32        // SO_PRIORITY, likewise
}

// Probe makes one new connection and reports what became of it.
func (h *Host) Probe(protocol Protocol, to netip.AddrPort) Outcome {
	return h.Send(Probe{Protocol: protocol, To: to})
}

// Send is Probe with every option.
func (h *Host) Send(p Probe) Outcome {
	c, err := h.open(p)
	if err != nil {
		return failed(err)
	}
	defer c.close()
	if c.request != nil {
		c.send(c.request)
	}
	return c.receive(cmp.Or(p.Timeout, DefaultTimeout))
}

// AwaitPod makes new connections until one of the named pods answers.
func (h *Host) AwaitPod(protocol Protocol, to netip.AddrPort, names ...string) {
	h.t.Helper()
	Eventually(h.t, fmt.Sprintf("%s from %s to %s", protocol, h.Name, to), func() error {
		return h.Send(Probe{Protocol: protocol, To: to, Timeout: 200 * time.Millisecond}).WantPod(names...)
	})
}

// AwaitVerdict makes new connections until one gets the verdict v.
func (h *Host) AwaitVerdict(protocol Protocol, to netip.AddrPort, v Verdict) {
	h.t.Helper()
	Eventually(h.t, fmt.Sprintf("%s from %s to %s", protocol, h.Name, to), func() error {
		return h.Probe(protocol, to).Want(v)
	})
}
