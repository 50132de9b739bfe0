//go:build e2e || vm

package instance

import (
	"errors"
	"fmt"
	"io"
	"net"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// asStranger calls f with another user's identity and no capabilities. Sockets
// keep the identity that made them.
func asStranger(t *testing.T, f func()) {
	t.Helper()
	setEUID := func(uid uintptr) {
		const unchanged = ^uintptr(0)
		// The raw call changes this thread alone.
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, unchanged, uid, unchanged); errno != 0 {
			t.Fatalf("becoming user %d, which takes real root: %v", uid, errno)
		}
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	setEUID(12345)
	defer setEUID(0)
	f()
}

func TestStrangerCannotBlockTheDaemon(t *testing.T) {
	asStranger(t, func() {
		listenTCP(t, "127.0.0.1:10249")
		if err := new(Lock).TryAcquire(); err == nil || !strings.Contains(err.Error(), "CAP_NET_ADMIN") {
			t.Errorf("TryAcquire returned %v, want it to name the capability", err)
		}
	})
	if got := must(t, Listeners); len(got) != 1 || got[0].Trusted() {
		t.Errorf("found %v, want one listener that is not trusted", got)
	}
	mustAcquire(t).Release()
}

func TestStrangerCannotPassForTheDaemon(t *testing.T) {
	asStranger(t, func() {
		for i := range 50 {
			l := must(t, func() (net.Listener, error) { return net.Listen("unix", fmt.Sprint(socketPrefix, i)) })
			t.Cleanup(func() { l.Close() })
			if i%2 == 0 { // the others never accept
				go greet(l, "stranger")
			}
		}
	})
	if _, err := Dial(t.Context()); !errors.Is(err, ErrNoDaemon) {
		t.Errorf("Dial returned %v, want %v", err, ErrNoDaemon)
	}
	l := must(t, Listen)
	defer l.Close()
	go greet(l, "daemon")
	wantGreeting(t, "daemon")
}

func TestStrangerCannotQuery(t *testing.T) {
	l := must(t, Listen)
	defer l.Close()
	go greet(l, "daemon")
	asStranger(t, func() {
		if _, err := Dial(t.Context()); !errors.Is(err, ErrForbidden) {
			t.Errorf("Dial returned %v, want %v", err, ErrForbidden)
		}
		conn := must(t, func() (net.Conn, error) { return net.Dial("unix", l.Addr().String()) })
		defer conn.Close()
		if got, _ := io.ReadAll(conn); len(got) > 0 {
			t.Errorf("a stranger read %q", got)
		}
	})
	wantGreeting(t, "daemon")
}
