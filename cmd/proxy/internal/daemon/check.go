package daemon

import (
	"context"
	"errors"
	"net"
	"os"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/instance"
)

// During an upgrade the old pod answers at the health port, so an HTTP probe would pass a new pod that is broken. The
// pods therefore have an exec probe, which runs "nftproxy check" in the container. That asks every nftproxy on the
// node, and only the one with the same mount namespace answers.

func mountNamespace() (string, error) { return os.Readlink("/proc/self/ns/mnt") }

// Health is what the probes learn about one process.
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
	// Ask all processes at once, so that one that hangs cannot fail the probe of another.
	answers := make(chan *Health, len(conns))
	for _, conn := range conns {
		go func() {
			defer conn.Close()
			defer context.AfterFunc(ctx, func() { conn.Close() })()
			_ = instance.Send(conn, request{CheckIn: here}, nil)
			answer, _, _ := instance.Receive[*Health](conn) // a process in another container just hangs up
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

// answerCheck answers a probe that runs in this process's mount namespace. A process that waits, for the lock or for
// kube-proxy, is live, because a restart would not end the wait.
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
