package host

import (
	"context"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

// watcher is a WatchAddresses that stands still until its report is read.
type watcher struct {
	t       *testing.T
	reports chan []netip.Addr
}

func startWatcher(t *testing.T, setUp string) watcher {
	t.Helper()
	ns := isolated(t)
	run(t, "ip -batch -", "link add eth0 type veth peer name pod0\n"+setUp)
	w := watcher{t, make(chan []netip.Addr)}
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error)
	go func() {
		done <- ns.Do(func() error {
			WatchAddresses(ctx, func(addrs []netip.Addr) {
				select {
				case w.reports <- addrs:
				case <-ctx.Done():
				}
			})
			return nil
		})
	}()
	t.Cleanup(func() { cancel(); lab.Must(t, <-done) })
	return w
}

func (w watcher) next() []netip.Addr {
	w.t.Helper()
	select {
	case addrs := <-w.reports:
		return addrs
	case <-time.After(lab.Patience):
		w.t.Fatal("no report")
		return nil
	}
}

func (w watcher) wantNext(want string) {
	w.t.Helper()
	if got := fmt.Sprint(w.next()); got != want {
		w.t.Fatalf("reported %s, want %s", got, want)
	}
}

func TestAddressesAreFollowed(t *testing.T) {
	w := startWatcher(t, `addr add 192.0.2.1/24 dev eth0
link add kube-ipvs0 type bridge
addr add 10.96.0.1/32 dev kube-ipvs0`)
	w.wantNext("[127.0.0.1 192.0.2.1 ::1]")

	run(t, "ip addr add 2001:db8::1/64 dev eth0 nodad", "")
	w.wantNext("[127.0.0.1 192.0.2.1 ::1 2001:db8::1]")

	// None of these changes the set, so the next report is of the last line alone.
	run(t, "ip -batch -", `link set eth0 up
link set pod0 up
addr add fe80::1/64 dev pod0
addr add fd00:96::1/128 dev kube-ipvs0
addr add 192.0.2.1/32 dev pod0
addr del 192.0.2.1/24 dev eth0
addr change 2001:db8::1/64 dev eth0 preferred_lft 100
`)
	run(t, "ip addr add 198.51.100.1 peer 198.51.100.2 dev eth0", "")
	w.wantNext("[127.0.0.1 192.0.2.1 198.51.100.1 ::1 2001:db8::1]")
	if got, err := Addresses(); len(got) != 5 || err != nil {
		t.Errorf("Addresses() = %v, %v; want the same five", got, err)
	}

	run(t, "ip link del eth0", "")
	for fmt.Sprint(w.next()) != "[127.0.0.1 ::1]" {
	}
}

func TestLostNotifications(t *testing.T) {
	w := startWatcher(t, "addr add 192.0.2.1/24 dev eth0")
	w.next()
	// The watcher stalls on its next report, and its socket overflows.
	const many = 2000
	var flood strings.Builder
	for i := range many {
		fmt.Fprintf(&flood, "addr add 10.0.%d.%d/32 dev pod0\n", i/250, i%250)
	}
	run(t, "ip -batch -", flood.String()+"addr del 192.0.2.1/24 dev eth0")
	for {
		addrs := w.next()
		if len(addrs) == many+2 && addrs[many].IsLoopback() {
			break
		}
	}
	run(t, "ip addr add 192.0.2.2/24 dev eth0", "")
	if addrs := w.next(); len(addrs) != many+3 {
		t.Errorf("%d addresses after one more, want %d", len(addrs), many+3)
	}
}
