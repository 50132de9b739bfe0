package bind

import (
	"net"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

func TestRetriesBackOffUntilThePortIsFreeOrClosed(t *testing.T) {
	addr := netip.MustParseAddrPort("127.0.0.1:30000")
	holder, err := net.Listen("tcp", addr.String())
	if err != nil {
		t.Fatal(err)
	}
	defer holder.Close()
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		var failures []int64
		served := make(chan time.Duration)
		kept := Open(addr, Config{
			Serve:  func(*net.TCPListener) { served <- time.Since(start) },
			Failed: func(error) { failures = append(failures, time.Since(start).Milliseconds()) },
		})
		abandoned := Open(addr, Config{
			Serve:  func(*net.TCPListener) { t.Error("a closed port was bound") },
			Failed: func(error) {},
		})
		time.Sleep(12 * time.Second)
		abandoned.Close()
		holder.Close()

		if got, want := <-served, 16300*time.Millisecond; got != want {
			t.Errorf("bound after %v, want %v", got, want)
		}
		if want := []int64{0, 100, 300, 700, 1500, 3100, 6300, 11300}; !slices.Equal(failures, want) {
			t.Errorf("failed at %v ms, want %v", failures, want)
		}
		kept.Close()
		time.Sleep(time.Minute)
	})
	free, err := net.Listen("tcp", addr.String())
	if err != nil {
		t.Fatalf("after Close: %v", err)
	}
	free.Close()
}
