package probe

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
)

const (
	// A thorough probe spaces its connections out. All at once, they could overflow a short listen queue, and the
	// dropped SYNs would be reported as packet loss.
	thoroughAttempts, spacing = 12, 40 * time.Millisecond
	// minLost is how many large segments must be lost, with none arriving, before the MTU is blamed instead of chance.
	minLost = 4
)

// attempt is what became of one connection.
type attempt struct {
	Result
	repeated bool
	segment  delivery
}

func probeTCP(ctx context.Context, to netip.AddrPort, thorough bool) Result {
	attempts := make([]attempt, 1)
	if thorough {
		attempts = make([]attempt, thoroughAttempts)
	}
	var running sync.WaitGroup
	for i := range attempts {
		running.Go(func() {
			if runner.Sleep(ctx, time.Duration(i)*spacing) == nil {
				attempts[i] = connect(ctx, to, thorough, i%2 == 0)
			}
		})
	}
	running.Wait()
	return sumUp(attempts)
}

func connect(ctx context.Context, to netip.AddrPort, sendSegment, large bool) (a attempt) {
	c, err := open(to, model.TCP)
	if err != nil {
		return a
	}
	defer c.Close()
	connecting, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err = c.connect(connecting)
	// A server that accepts and hangs up at once has answered too.
	if err != nil && !errors.Is(err, unix.ECONNRESET) && !errors.Is(err, unix.EPIPE) {
		return attempt{Result: c.failure(err)}
	}
	info, err := c.tcpInfo()
	if err != nil {
		return a
	}
	a.Probe, a.repeated = Answered, info.Total_retrans > 0
	if sendSegment {
		a.segment = c.sendOldSegment(ctx, info, large)
	}
	return a
}

func (c *conn) tcpInfo() (info *unix.TCPInfo, err error) {
	err = c.control(func(fd int) error {
		info, err = unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
		return err
	})
	return info, err
}

// sumUp makes one result of all attempts. A single refusal or ICMP error decides it, because hosts limit the rate of
// their ICMP errors, so that the other attempts may just time out. Otherwise the endpoint counts as answering if any
// attempt was answered, and the silent attempts count as packet loss.
func sumUp(attempts []attempt) (r Result) {
	var answered, silent, smallArrived, smallLost, largeArrived, largeLost int
	for _, a := range attempts {
		switch a.Probe {
		case "":
		case Silent:
			silent++
		case Answered:
			answered++
		default:
			return a.Result
		}
		if a.repeated {
			r.Repeats++
		}
		switch s := a.segment; {
		case s.large && s.arrived:
			largeArrived++
			r.PacketSize = s.packetSize
		case s.large && s.lost:
			largeLost++
			r.PacketSize = s.packetSize
		case s.arrived:
			smallArrived++
		case s.lost:
			smallLost++
		}
	}
	switch {
	case answered == 0 && silent == 0:
		return Result{}
	case answered == 0:
		return Result{Probe: Silent}
	}
	r.Probe, r.Attempts = Answered, answered+silent
	r.Repeats += silent
	// A strict firewall may drop every segment with old sequence numbers, whatever its size. So the loss of large
	// segments counts only if most of the small ones arrived.
	r.Stalls = largeArrived == 0 && largeLost >= minLost && smallArrived > smallLost
	if largeArrived == 0 && !r.Stalls {
		r.PacketSize = 0
	}
	return r
}
