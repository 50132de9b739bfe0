package lab

import (
	"context"
	"fmt"
	"net/netip"
	"sync"
	"time"
)

// Conn is a held TCP connection, or a UDP flow that keeps its source port.
type Conn struct {
	// First is the answer that a TCP connection got when it opened.
	First Outcome
	// Close ends it early. TCP sends a reset.
	Close  func()
	socket *socket
}

// Hold opens a TCP connection, which must be answered, and keeps it until the lab ends.
func (h *Host) Hold(to netip.AddrPort) *Conn {
	h.t.Helper()
	c := h.DialTCP(to)
	c.First = c.socket.receive(Patience)
	if c.First.Verdict != Answered {
		h.t.Fatalf("connecting from %s to %s: %v", h.Name, to, c.First)
	}
	return c
}

// DialUDP opens a UDP socket that lasts until the lab ends. It sends only when asked.
func (h *Host) DialUDP(to netip.AddrPort) *Conn {
	h.t.Helper()
	return h.keep(Probe{Protocol: UDP, To: to})
}

// DialTCP begins a connection that lasts until the lab ends. Await tells what becomes of it.
func (h *Host) DialTCP(to netip.AddrPort) *Conn {
	h.t.Helper()
	return h.keep(Probe{Protocol: TCP, To: to})
}

func (h *Host) keep(p Probe) *Conn {
	h.t.Helper()
	s, err := h.open(p)
	h.check(err)
	c := &Conn{socket: s, Close: sync.OnceFunc(s.close)}
	h.t.Cleanup(c.Close)
	return c
}

// Ask sends one request and waits for what comes back.
func (c *Conn) Ask() Outcome { return c.AskWithin(DefaultTimeout) }

// AskWithin is Ask with another timeout.
func (c *Conn) AskWithin(timeout time.Duration) Outcome {
	for !c.socket.stream && c.socket.receive(0).Verdict != Dropped {
		continue // discard late replies to earlier datagrams
	}
	c.socket.send([]byte("?"))
	return c.socket.receive(timeout)
}

// Await goes on waiting for the answer to an earlier request.
func (c *Conn) Await(timeout time.Duration) Outcome { return c.socket.receive(timeout) }

// maxLoadTime ends any background load that its owner forgot to stop.
const maxLoadTime = 30 * time.Minute

// Pinned is a client that sends UDP from one source port without pause, as a
// busy resolver does, so that its conntrack entry never expires.
type Pinned struct {
	host *Host
	to   netip.AddrPort
	stop func()

	mu   sync.Mutex
	last Outcome
}

// Pin starts a pinned client, and returns once its first datagram has had its outcome.
func (h *Host) Pin(to netip.AddrPort) *Pinned {
	h.t.Helper()
	const pause, timeout = 5 * time.Millisecond, 100 * time.Millisecond
	conn := h.DialUDP(to)
	p := &Pinned{host: h, to: to, last: conn.AskWithin(timeout)}
	p.stop = every(h.t, pause, int(maxLoadTime/pause), func() {
		o := conn.AskWithin(timeout)
		p.mu.Lock()
		defer p.mu.Unlock()
		p.last = o
	})
	return p
}

// Last returns the outcome of the latest datagram.
func (p *Pinned) Last() Outcome {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.last
}

// AwaitPod waits until one of the named pods answers.
func (p *Pinned) AwaitPod(names ...string) {
	p.host.t.Helper()
	Eventually(p.host.t, fmt.Sprint("the UDP flow to ", p.to), func() error { return p.Last().WantPod(names...) })
}

// AwaitVerdict waits until a datagram gets the verdict v.
func (p *Pinned) AwaitVerdict(v Verdict) {
	p.host.t.Helper()
	Eventually(p.host.t, fmt.Sprint("the UDP flow to ", p.to), func() error { return p.Last().Want(v) })
}

// Stop ends the client. The end of the lab does too.
func (p *Pinned) Stop() { p.stop() }

// Traffic is a steady stream of new connections.
type Traffic struct {
	stop     func()
	inFlight sync.WaitGroup

	mu     sync.Mutex
	report Report
}

// Report counts the outcomes of Traffic.
type Report struct {
	Made, Lost int
	ByPod      map[string]int
	Losses     []string // the time and outcome of the first few
}

func (r Report) String() string {
	return fmt.Sprintf("%d connections, answered by %v, %d lost %q", r.Made, r.ByPod, r.Lost, r.Losses)
}

// StartTraffic sends p up to perSecond times a second, until Stop or until it has sent limit.
func (h *Host) StartTraffic(p Probe, perSecond, limit int) *Traffic {
	const maxInFlight = 256
	tr := &Traffic{report: Report{ByPod: map[string]int{}}}
	slots := make(chan struct{}, maxInFlight)
	h.t.Cleanup(tr.inFlight.Wait)
	tr.stop = every(h.t, time.Second/time.Duration(perSecond), limit, func() {
		slots <- struct{}{}
		tr.inFlight.Go(func() {
			sent := time.Now()
			tr.record(sent, h.Send(p))
			<-slots
		})
	})
	return tr
}

func (tr *Traffic) record(sent time.Time, o Outcome) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	r := &tr.report
	r.Made++
	if o.Verdict == Answered {
		r.ByPod[o.Pod]++
		return
	}
	r.Lost++
	if r.Lost <= 10 {
		r.Losses = append(r.Losses, fmt.Sprint(sent.Format("15:04:05.000 "), o))
	}
}

// Made returns how many connections have had their outcome.
func (tr *Traffic) Made() int {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	return tr.report.Made
}

// AwaitMore waits until n more connections have had their outcome.
func (tr *Traffic) AwaitMore(t TB, n int) {
	t.Helper()
	want := tr.Made() + n
	Eventually(t, "traffic", func() error {
		if made := tr.Made(); made < want {
			return fmt.Errorf("%d connections, want %d", made, want)
		}
		return nil
	})
}

// Stop ends the traffic, waits for the connections in flight, and returns the totals.
func (tr *Traffic) Stop() Report {
	tr.stop()
	tr.inFlight.Wait()
	return tr.report
}

// every calls f at intervals in the background, at most limit times, until stop is called or t ends.
func every(t TB, interval time.Duration, limit int, f func()) (stop func()) {
	ctx, cancel := context.WithTimeout(context.Background(), maxLoadTime)
	var running sync.WaitGroup
	running.Go(func() {
		ticker := time.NewTicker(interval)
		defer ticker.Stop()
		for range limit {
			select {
			case <-ctx.Done():
				return
			case <-ticker.C:
				f()
			}
		}
	})
	stop = func() { cancel(); running.Wait() }
	t.Cleanup(stop)
	return stop
}
