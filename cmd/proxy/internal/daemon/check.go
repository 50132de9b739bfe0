package daemon

import (
	"context"
	"errors"
	"net"
	"os"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/instance"
)

// During an upgrade the old pod answers at the health port, so an HTTP probe would pass a new pod
// that is broken. An exec probe runs in the pod's container, and finds its process by the mount namespace.

func mountNamespace() (string, error) { return os.Readlink("/proc/self/ns/mnt") }

// Health is one process's.
type Health struct {
	Ready bool `json:"ready"`
	Live  bool `json:"live"`
}

// Check asks the daemon in the caller's container.
func Check(ctx context.Context) (Health, error) {
	here, err := mountNamespace()
	if err != nil {
		return Health{}, err
	}
	conns, err := (*instance.Control)(nil).DialOthers(ctx)
	// All are asked at once, so that a process that has hung cannot fail another's probe.
	answers := make(chan *Health, len(conns))
	for _, conn := range conns {
		go func() {
			defer conn.Close()
			defer context.AfterFunc(ctx, func() { conn.Close() })()
			_ = instance.Send(conn, request{CheckIn: here}, nil)
			answer, _, _ := instance.Receive[*Health](conn) // a process elsewhere hangs up
			answers <- answer
		}()
	}
	for range conns {
		if answer := <-answers; answer != nil {
			return *answer, nil
		}
	}
	return Health{}, errors.Join(err, errors.New("no nftproxy daemon runs in this container"))
}

// answerCheck counts a process that waits as live: a restart would not end the wait.
func (p *process) answerCheck(conn net.Conn, namespace string) {
	if here, _ := mountNamespace(); here != namespace {
		return
	}
	health := Health{Ready: p.standingBy.Load(), Live: true}
	if d := p.holder.Load(); d != nil {
		own := d.health.Snapshot()
		health.Ready, health.Live = health.Ready || own.Ready, own.Live
	}
	_ = instance.Send(conn, health, nil) // the probe may have gone
}
