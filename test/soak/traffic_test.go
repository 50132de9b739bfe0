//go:build soak

package soak

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

const (
	perSecond = 300
	// A connection is slow after slowAfter, and lost only after lostAfter. A
	// packet that the node dropped is not waited out: UDP never sends it again,
	// and the kernel counts each SYN that TCP does.
	slowAfter = time.Second
	lostAfter = 30 * time.Second

	mostInFlight = 512
)

// route is a way to reach a Service.
type route struct {
	from     *lab.Host
	protocol lab.Protocol
	to       netip.AddrPort
}

// traffic makes new connections over each route in turn.
type traffic struct {
	stopped chan struct{}
	running sync.WaitGroup

	mu         sync.Mutex
	inFlight   *sync.WaitGroup // those begun since the last drain
	made, slow int
	longest    time.Duration
	losses     []string
}

func startTraffic(routes []route, limit time.Duration) *traffic {
	tr := &traffic{stopped: make(chan struct{}), inFlight: new(sync.WaitGroup)}
	began, slots := time.Now(), make(chan struct{}, mostInFlight)
	tr.running.Go(func() {
		for i := range int(limit.Seconds() * perSecond) {
			select {
			case <-tr.stopped:
				return
			case <-time.After(time.Until(began.Add(time.Duration(i) * time.Second / perSecond))):
			}
			slots <- struct{}{}
			tr.mu.Lock()
			tr.inFlight.Go(func() {
				tr.connect(routes[i%len(routes)])
				<-slots
			})
			tr.mu.Unlock()
		}
	})
	return tr
}

func (tr *traffic) connect(r route) {
	began := time.Now()
	o := r.from.Send(lab.Probe{Protocol: r.protocol, To: r.to, Timeout: lostAfter})
	took := time.Since(began)

	tr.mu.Lock()
	defer tr.mu.Unlock()
	tr.made++
	if o.Verdict != lab.Answered {
		tr.losses = append(tr.losses, fmt.Sprintf("%s %s from %s to %s: %v", began.Format("15:04:05.000"), r.protocol, r.from.Name, r.to, o))
		return
	}
	tr.longest = max(tr.longest, took)
	if took > slowAfter {
		tr.slow++
	}
}

func (tr *traffic) count() int {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	return tr.made
}

// drain waits for the connections that have begun, while new ones go on.
func (tr *traffic) drain() {
	tr.mu.Lock()
	begun := tr.inFlight
	tr.inFlight = new(sync.WaitGroup)
	tr.mu.Unlock()
	begun.Wait()
}

func (tr *traffic) stop() {
	close(tr.stopped)
	tr.running.Wait()
	tr.drain()
}

// repeatedSYNs returns how many SYNs a host has had to send again.
func repeatedSYNs(t *testing.T, h *lab.Host) int {
	t.Helper()
	var text []byte
	lab.Must(t, h.NS.Do(func() (err error) {
		text, err = os.ReadFile("/proc/thread-self/net/netstat")
		return err
	}))
	lines := strings.Split(string(text), "\n")
	names, values := strings.Fields(lines[0]), strings.Fields(lines[1])
	n, err := strconv.Atoi(values[slices.Index(names, "TCPSynRetrans")])
	lab.Must(t, err)
	return n
}
