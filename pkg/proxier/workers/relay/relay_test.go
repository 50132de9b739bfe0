package relay

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

const nodePort = 30080

var (
	web, api = model.Name{Namespace: "shop", Name: "web"}, model.Name{Namespace: "shop", Name: "api"}
	podIP    = model.PerFamily[netip.Addr]{netip.MustParseAddr("10.244.0.1"), netip.MustParseAddr("fd00::1")}
)

// rig is a relay for one NodePort.
type rig struct {
	*Worker
	t        *testing.T
	family   model.Family
	registry *prometheus.Registry
	failures chan model.Name
}

func newRig(t *testing.T, family model.Family) *rig {
	r := &rig{t: t, family: family, registry: prometheus.NewRegistry(), failures: make(chan model.Name, 100)}
	r.Worker = New(metrics.New(r.registry, "test"), func(service model.Name, _ model.Problem) { r.failures <- service })
	t.Cleanup(r.Close)
	lab.Must(t, netlink.AddrReplace(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}},
		&netlink.Addr{IPNet: netlink.NewIPNet(podIP[family].AsSlice()), Flags: unix.IFA_F_NODAD}))
	return r
}

func (r *rig) frontend() model.Frontend { return model.NodePort(r.family, model.TCP, nodePort) }

func (r *rig) relayTo(endpoints ...netip.AddrPort) {
	r.set(r.frontend(), target{Service: web, Endpoints: backends(endpoints...)})
}

func backends(endpoints ...netip.AddrPort) (list plan.Backends) {
	for _, e := range endpoints {
		list = append(list, plan.Backend{Addr: e.Addr(), Port: e.Port(), Weight: plan.FullWeight})
	}
	return list
}

func (r *rig) listen(addr netip.Addr, port uint16) *net.TCPListener {
	l, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(addr, port)))
	lab.Must(r.t, err)
	r.t.Cleanup(func() { l.Close() })
	return l
}

// pod starts an endpoint, which closes each connection after handle.
func (r *rig) pod(handle func(*net.TCPConn)) netip.AddrPort {
	l := r.listen(podIP[r.family], 0)
	go func() {
		for conn, err := l.AcceptTCP(); err == nil; conn, err = l.AcceptTCP() {
			go func() {
				defer conn.Close()
				handle(conn)
			}()
		}
	}()
	return l.Addr().(*net.TCPAddr).AddrPort()
}

// named returns an endpoint that waits for the end of a request, and then
// answers with its name and the request.
func (r *rig) named(name string) netip.AddrPort {
	return r.pod(func(conn *net.TCPConn) {
		request, _ := io.ReadAll(conn)
		_, _ = conn.Write(append([]byte(name), request...))
	})
}

func (r *rig) dial() (*net.TCPConn, error) {
	conn, err := net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(netip.AddrPortFrom(model.Localhost[r.family], nodePort)))
	if err != nil {
		return nil, err
	}
	r.t.Cleanup(func() { conn.Close() })
	return conn, conn.SetDeadline(time.Now().Add(lab.Patience))
}

func (r *rig) mustDial() *net.TCPConn {
	r.t.Helper()
	conn, err := r.dial()
	lab.Must(r.t, err)
	return conn
}

// finish ends the request, and reads the answer.
func finish(conn *net.TCPConn) (string, error) {
	defer conn.Close()
	closeErr := conn.CloseWrite()
	answer, err := io.ReadAll(conn)
	return string(answer), errors.Join(err, closeErr)
}

func (r *rig) ask() (string, error) {
	conn, err := r.dial()
	if err != nil {
		return "", err
	}
	return finish(conn)
}

// answers makes enough connections to meet both endpoints of a pool of two.
func (r *rig) answers() map[string]bool {
	seen := map[string]bool{}
	for range 50 {
		answer, err := r.ask()
		lab.Must(r.t, err)
		seen[answer] = true
	}
	return seen
}

func (r *rig) wantError(want error) {
	r.t.Helper()
	if answer, err := r.ask(); !errors.Is(err, want) {
		r.t.Errorf("got %q, %v; want %v", answer, err, want)
	}
}

func (r *rig) metric(suffix string) (sum float64) {
	families, err := r.registry.Gather()
	lab.Must(r.t, err)
	for _, f := range families {
		if f.GetName() == "kubeproxy_nftables_localhost_nodeport_"+suffix {
			for _, m := range f.GetMetric() {
				sum += m.GetGauge().GetValue() + m.GetCounter().GetValue()
			}
		}
	}
	return sum
}

func (r *rig) await(what string, want int, count func() int) {
	r.t.Helper()
	lab.Eventually(r.t, what, func() error {
		if got := count(); got != want {
			return fmt.Errorf("got %d, want %d", got, want)
		}
		return nil
	})
}

func (r *rig) awaitListeners(want int) {
	r.t.Helper()
	r.await("the listener gauge", want, func() int { return int(r.metric("listeners")) })
}

func TestConnectionsFollowThePool(t *testing.T) {
	for _, family := range model.Families {
		t.Run(family.String(), func(t *testing.T) {
			r := newRig(t, family)
			a, b := r.named("a"), r.named("b")
			r.relayTo(a, b)
			if seen := r.answers(); len(seen) != 2 {
				t.Errorf("answers from %v, want a and b", seen)
			}
			r.set(r.frontend(), target{Service: web, Endpoints: backends(a, b), Affinity: time.Hour})
			if seen := r.answers(); len(seen) != 1 {
				t.Errorf("with affinity: answers from %v", seen)
			}
			r.relayTo(b)
			if seen := r.answers(); seen["a"] {
				t.Errorf("answers from %v, want only b", seen)
			}
			r.awaitListeners(1)

			if conn, err := net.Dial("tcp", netip.AddrPortFrom(podIP[family], nodePort).String()); err == nil {
				conn.Close()
				t.Error("the relay listens beyond loopback")
			}

			r.relayTo()
			r.wantError(syscall.ECONNREFUSED)
			r.awaitListeners(0)
		})
	}
}

func TestWhatIsNotRelayed(t *testing.T) {
	r := newRig(t, model.IPv4)
	r.set(model.NodePort(model.IPv4, model.UDP, nodePort), target{Service: web, Endpoints: backends(r.named("a"))})
	r.wantError(syscall.ECONNREFUSED)
	for _, loop := range []string{"127.0.0.1:30080", "127.0.0.1:30081", "0.0.0.0:30080"} {
		r.relayTo(netip.MustParseAddrPort(loop))
		r.wantError(syscall.ECONNREFUSED)
	}
}

func TestOpenConnectionsOutliveTheirListener(t *testing.T) {
	r := newRig(t, model.IPv4)
	r.relayTo(r.named("a"))
	conn := r.mustDial()
	r.await("the connection", 1, func() int { return len(r.slots) })
	r.relayTo()
	r.Close()
	if answer, err := finish(conn); answer != "a" || err != nil {
		t.Errorf("got %q, %v", answer, err)
	}
}

func TestHalfClose(t *testing.T) {
	payload := make([]byte, 4<<20)
	rand.Read(payload)

	t.Run("by the client", func(t *testing.T) {
		r := newRig(t, model.IPv4)
		r.relayTo(r.named(""))
		conn := r.mustDial()
		_, err := conn.Write(payload)
		lab.Must(t, err)
		if answer, err := finish(conn); answer != string(payload) || err != nil {
			t.Errorf("got %d bytes of %d, %v", len(answer), len(payload), err)
		}
	})
	t.Run("by the endpoint", func(t *testing.T) {
		r, received := newRig(t, model.IPv4), make(chan []byte, 1)
		r.relayTo(r.pod(func(conn *net.TCPConn) {
			_ = conn.CloseWrite()
			got, _ := io.ReadAll(conn)
			received <- got
		}))
		conn := r.mustDial()
		_, readErr := io.ReadAll(conn)
		_, writeErr := conn.Write(payload)
		lab.Must(t, errors.Join(readErr, writeErr, conn.Close()))
		if got := <-received; !bytes.Equal(got, payload) {
			t.Errorf("got %d bytes of %d", len(got), len(payload))
		}
	})
}

// wantReset fails if a connection looks as if it had ended well.
func (r *rig) wantReset() {
	r.t.Helper()
	conn, err := r.dial()
	if err == nil {
		_, err = io.ReadAll(conn)
		conn.Close()
	}
	if !errors.Is(err, syscall.ECONNRESET) {
		r.t.Errorf("got %v, want a reset", err)
	}
}

func openSocketsAndPipes(t *testing.T) (n int) {
	runtime.GC() // io.Copy keeps spare pipes in a sync.Pool
	entries, err := os.ReadDir("/proc/self/fd")
	lab.Must(t, err)
	for _, entry := range entries {
		if target, _ := os.Readlink("/proc/self/fd/" + entry.Name()); strings.HasPrefix(target, "socket:") || strings.HasPrefix(target, "pipe:") {
			n++
		}
	}
	return n
}

func TestEveryEndingIsPassedOnAndLeaksNothing(t *testing.T) {
	r := newRig(t, model.IPv4)
	good, crashing, absent := r.named("a"), r.pod(reset), netip.AddrPortFrom(podIP[model.IPv4], 1)
	before := openSocketsAndPipes(t)
	for range 50 {
		r.relayTo(good)
		reset(r.mustDial())
		_, err := r.ask()
		lab.Must(t, err)
		r.relayTo(crashing)
		r.wantReset()
		r.relayTo(absent)
		r.wantReset()
		r.relayTo()
	}
	r.await("connections to end", 0, func() int { return len(r.slots) })
	r.await("descriptors to close", 0, func() int { return max(openSocketsAndPipes(t)-before, 0) })
}

func TestConnectionsPastTheLimitAreRefused(t *testing.T) {
	r := newRig(t, model.IPv4)
	r.slots = make(chan struct{}, 1)
	r.relayTo(r.named("a"))
	first := r.mustDial()
	r.wantReset()
	_, err := finish(first)
	lab.Must(t, err)
	r.await("the slot", 0, func() int { return len(r.slots) })
	_, err = r.ask()
	lab.Must(t, err)
}

func TestATakenPortIsBoundWithNoFurtherChange(t *testing.T) {
	r := newRig(t, model.IPv6)
	holder := r.listen(model.Localhost[r.family], nodePort)
	r.relayTo(r.named("a"))
	<-r.failures
	if r.metric("listener_creation_failures_total") == 0 || r.metric("listeners") != 0 {
		t.Error("the metrics do not show the failure")
	}
	holder.Close()
	r.awaitListeners(1)
	_, err := r.ask()
	lab.Must(t, err)
}

func TestATakenPortIsReportedOnceToEachService(t *testing.T) {
	r := newRig(t, model.IPv4)
	r.listen(model.Localhost[r.family], nodePort)
	endpoints := []netip.AddrPort{r.named("a")}
	synctest.Test(t, func(t *testing.T) {
		defer r.Close()
		for _, service := range []model.Name{web, api} {
			r.set(r.frontend(), target{Service: service, Endpoints: backends(endpoints...)})
			time.Sleep(time.Minute)
			if len(r.failures) != 1 || <-r.failures != service {
				t.Errorf("want one report, for %s", service)
			}
		}
	})
}
