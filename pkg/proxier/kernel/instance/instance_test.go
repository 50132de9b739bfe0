package instance

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

func must[T any](t *testing.T, f func() (T, error)) T {
	t.Helper()
	value, err := f()
	if err != nil {
		t.Fatal(err)
	}
	return value
}

func mustAcquire(t *testing.T) *Lock {
	t.Helper()
	return must(t, func() (*Lock, error) {
		return Acquire(t.Context(), func(reason string) { t.Fatalf("waiting because %s", reason) })
	})
}

// waiter is an Acquire in the background.
type waiter struct {
	reasons chan string
	result  chan error
}

func startWaiter(ctx context.Context, t *testing.T, wantReason string, ports ...uint16) waiter {
	t.Helper()
	w := waiter{make(chan string, 10), make(chan error, 1)}
	go func() {
		lock, err := Acquire(ctx, func(reason string) { w.reasons <- reason }, ports...)
		if err == nil {
			lock.Release()
		}
		w.result <- err
	}()
	select {
	case reason := <-w.reasons:
		if !strings.Contains(reason, wantReason) {
			t.Errorf("waiting because %q, want %q", reason, wantReason)
		}
	case err := <-w.result:
		t.Fatalf("Acquire returned %v, want it to wait", err)
	}
	return w
}

func (w waiter) wantResult(t *testing.T, want error) {
	t.Helper()
	select {
	case err := <-w.result:
		if !errors.Is(err, want) {
			t.Errorf("Acquire returned %v, want %v", err, want)
		}
	case <-time.After(lab.Patience):
		t.Fatal("Acquire is still waiting")
	}
}

func wantBusy(t *testing.T, wantReason string, ports ...uint16) {
	t.Helper()
	lock, err := TryAcquire(t.Context(), ports...)
	if err == nil {
		lock.Release()
	}
	if busy := new(BusyError); !errors.As(err, &busy) || !strings.Contains(busy.Reason, wantReason) {
		t.Errorf("TryAcquire returned %v, want %q", err, wantReason)
	}
}

func listenTCP(t *testing.T, addr string) net.Listener {
	t.Helper()
	l := must(t, func() (net.Listener, error) { return net.Listen("tcp", addr) })
	t.Cleanup(func() { l.Close() })
	return l
}

// answer serves one page until the test ends or the server is closed.
func answer(t *testing.T, l net.Listener, path, body string) *http.Server {
	mux := http.NewServeMux()
	mux.HandleFunc(path, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, body) })
	server := &http.Server{Handler: mux}
	go func() { _ = server.Serve(l) }()
	t.Cleanup(func() { server.Close() })
	return server
}

const healthBody = `{"lastUpdated": "2025-01-01T00:00:00Z","currentTime": "2025-01-01T00:00:01Z"}`

func TestSecondInstanceWaits(t *testing.T) {
	first := mustAcquire(t)
	wantBusy(t, "another nftproxy")

	ctx, cancel := context.WithCancel(t.Context())
	cancelled := startWaiter(ctx, t, "another nftproxy")
	second := startWaiter(t.Context(), t, "another nftproxy")
	cancel()
	cancelled.wantResult(t, context.Canceled)

	first.Release()
	second.wantResult(t, nil)
	if len(second.reasons) > 0 {
		t.Errorf("told again that %s", <-second.reasons)
	}
}

func TestOtherNamespacesAreApart(t *testing.T) {
	defer mustAcquire(t).Release()
	defer must(t, Listen).Close()
	answer(t, listenTCP(t, ":10256"), "/healthz", healthBody)

	other := must(t, sandbox.NewNetNS)
	defer other.Close()
	err := other.Do(func() error {
		mustAcquire(t).Release()
		_, err := Dial(t.Context())
		return err
	})
	if !errors.Is(err, ErrNoDaemon) {
		t.Errorf("Dial returned %v, want %v", err, ErrNoDaemon)
	}
}

func TestKubeProxyIsWaitedFor(t *testing.T) {
	for addr, page := range map[string][2]string{
		"127.0.0.1:10249": {"/proxyMode", "iptables"},
		"[::1]:10249":     {"/proxyMode", "nftables"},
		"0.0.0.0:10256":   {"/healthz", healthBody},
		"127.0.0.9:20249": {"/proxyMode", "ipvs"},
	} {
		t.Run(addr, func(t *testing.T) {
			server := answer(t, listenTCP(t, addr), page[0], page[1])
			wantBusy(t, "kube-proxy", 20249)

			ctx, cancel := context.WithCancel(t.Context())
			w := startWaiter(ctx, t, "kube-proxy", 20249)
			cancel()
			w.wantResult(t, context.Canceled)

			w = startWaiter(t.Context(), t, "kube-proxy", 20249)
			server.Close()
			w.wantResult(t, nil)
		})
	}
}

func TestOtherServersAreNotKubeProxy(t *testing.T) {
	answer(t, listenTCP(t, ":10249"), "/", "ok")
	listenTCP(t, ":10256") // silent
	answer(t, listenTCP(t, ":8080"), "/proxyMode", "iptables")
	mustAcquire(t).Release()
}

func TestQuerySocket(t *testing.T) {
	l := must(t, Listen)
	go greet(l, "daemon")
	wantGreeting(t, "daemon")

	l.Close()
	if _, err := Dial(t.Context()); !errors.Is(err, ErrNoDaemon) {
		t.Errorf("Dial returned %v, want %v", err, ErrNoDaemon)
	}
}

func greet(l net.Listener, name string) {
	for {
		conn, err := l.Accept()
		if err != nil {
			return
		}
		_, _ = io.WriteString(conn, name+"\n")
		conn.Close()
	}
}

func wantGreeting(t *testing.T, name string) {
	t.Helper()
	conn := must(t, func() (net.Conn, error) { return Dial(t.Context()) })
	defer conn.Close()
	if got, err := bufio.NewReader(conn).ReadString('\n'); got != name+"\n" {
		t.Errorf("read %q, %v; want %q", got, err, name)
	}
}

func TestTrustedListeners(t *testing.T) {
	for _, addr := range []string{"127.1.2.3:4001", "[::1]:4001", "[::]:4001"} {
		l := listenTCP(t, addr)
		got, err := trustedListeners([]uint16{4001})
		if len(got) != 1 || got[0] != netip.MustParseAddrPort(addr) {
			t.Errorf("found %v, %v; want %s", got, err, addr)
		}
		l.Close()
	}
}
