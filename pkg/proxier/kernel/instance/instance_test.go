package instance

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"testing"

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

func listenTCP(t *testing.T, addr string) net.Listener {
	t.Helper()
	l := must(t, func() (net.Listener, error) { return net.Listen("tcp", addr) })
	t.Cleanup(func() { l.Close() })
	return l
}

func mustAcquire(t *testing.T) *Lock {
	t.Helper()
	lock := new(Lock)
	return must(t, func() (*Lock, error) { return lock, lock.TryAcquire() })
}

// startWaiter returns once an Acquire in the background is waiting.
func startWaiter(ctx context.Context, t *testing.T) <-chan error {
	t.Helper()
	waiting, result := make(chan struct{}), make(chan error, 1)
	go func() {
		var lock Lock
		err := lock.Acquire(ctx, sync.OnceFunc(func() { close(waiting) }))
		lock.Release()
		result <- err
	}()
	select {
	case <-waiting:
	case err := <-result:
		t.Fatalf("Acquire returned %v, want it to wait", err)
	}
	return result
}

func TestSecondInstanceWaits(t *testing.T) {
	first := mustAcquire(t)
	if err := new(Lock).TryAcquire(); !errors.Is(err, ErrLocked) {
		t.Errorf("TryAcquire returned %v, want %v", err, ErrLocked)
	}

	ctx, cancel := context.WithCancel(t.Context())
	cancelled, second := startWaiter(ctx, t), startWaiter(t.Context(), t)
	cancel()
	if err := <-cancelled; !errors.Is(err, context.Canceled) {
		t.Errorf("Acquire returned %v, want %v", err, context.Canceled)
	}
	first.Release()
	if err := <-second; err != nil {
		t.Error(err)
	}
}

func TestOtherNamespacesAreApart(t *testing.T) {
	defer mustAcquire(t).Release()
	defer must(t, Listen).Close()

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

func TestQuerySocket(t *testing.T) {
	odd := must(t, func() (net.Listener, error) { return net.Listen("unix", "@two\nlines") })
	defer odd.Close()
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

func TestListeners(t *testing.T) {
	for _, addr := range []string{"127.1.2.3:4001", "[::1]:4001", "[::]:4001"} {
		l := listenTCP(t, addr)
		got := must(t, Listeners)
		if len(got) != 1 || got[0].Addr != netip.MustParseAddrPort(addr) || !got[0].Trusted() {
			t.Fatalf("found %v, want %s", got, addr)
		}
		if own := must(t, OwnSockets); !slices.Contains(own, got[0].Inode) {
			t.Errorf("own sockets are %v, want %d among them", own, got[0].Inode)
		}
		l.Close()
	}
}
