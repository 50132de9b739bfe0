package healthcheck

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nftproxy/nftproxy/pkg/healthcheck/bind"
	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

func get(url string) (lab.Response, error) {
	client := http.Client{Timeout: lab.Patience, Transport: &http.Transport{DisableKeepAlives: true}}
	resp, err := client.Get(url)
	if err != nil {
		return lab.Response{}, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return lab.Response{Status: resp.StatusCode, Header: resp.Header, Body: string(body)}, err
}

func awaitOK(t *testing.T, url string) {
	t.Helper()
	lab.Eventually(t, url, func() error {
		resp, err := get(url)
		if err == nil && resp.Status != http.StatusOK {
			return fmt.Errorf("status %d", resp.Status)
		}
		return err
	})
}

func wantClosed(t *testing.T, addr string) {
	t.Helper()
	if resp, err := get("http://" + addr); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("%s: %+v, %v; want a refusal", addr, resp, err)
	}
}

func TestAServerCoversBothFamiliesAndFreesItsPort(t *testing.T) {
	s := NewServer("health", newNode().Handler())
	defer s.Close()
	s.Listen(netip.MustParseAddrPort("0.0.0.0:10256"), nil)
	awaitOK(t, "http://127.0.0.1:10256/livez")
	awaitOK(t, "http://[::1]:10256/livez")

	s.Listen(netip.MustParseAddrPort("127.0.0.1:10257"), nil)
	wantClosed(t, "127.0.0.1:10256")
	s.WhileClosed(func() bool {
		wantClosed(t, "127.0.0.1:10257")
		return true
	})
	awaitOK(t, "http://127.0.0.1:10257/livez")
	s.WhileClosed(func() bool { return false })
	wantClosed(t, "127.0.0.1:10257")
}

func TestATakenPortIsReportedAndRetried(t *testing.T) {
	addr, fatal := netip.MustParseAddrPort("127.0.0.1:10249"), make(chan error, 1)
	holder := lab.Listen(t, addr.String())
	s := NewServer("metrics", newNode().Handler())
	defer s.Close()
	s.Listen(addr, func(err error) { fatal <- err })
	if err := <-fatal; !errors.Is(err, syscall.EADDRINUSE) || !strings.Contains(err.Error(), "metrics") {
		t.Errorf("got %v, want the server's name and the cause", err)
	}

	s.Close()
	s.Listen(addr, nil)
	holder.Close()
	awaitOK(t, "http://127.0.0.1:10249/livez")
}

// pipeListener lets a server run on a fake clock.
type pipeListener struct {
	net.Listener
	conns chan net.Conn
	once  sync.Once
}

func (l *pipeListener) Accept() (net.Conn, error) {
	if conn, ok := <-l.conns; ok {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func (l *pipeListener) Close() error {
	l.once.Do(func() { close(l.conns) })
	return nil
}

func TestSlowClientsAreDropped(t *testing.T) {
	const request = "GET /livez HTTP/1.1\r\nHost: node\r\n"
	for _, c := range []struct {
		name, sends string
		reads       bool
		within      time.Duration
	}{
		{"silent", "", true, 10 * time.Second},
		{"unfinished headers", request, true, 10 * time.Second},
		{"unfinished body", request + "Content-Length: 9\r\n\r\n", true, 30 * time.Second},
		{"never reads", request + "\r\n", false, time.Minute},
		{"idle", request + "\r\n", true, 90 * time.Second},
	} {
		t.Run(c.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				server, listener := bind.NewClients().NewServer(newNode().Handler()), &pipeListener{conns: make(chan net.Conn)}
				closed := make(chan struct{})
				server.ConnState = func(_ net.Conn, state http.ConnState) {
					if state == http.StateClosed {
						close(closed)
					}
				}
				defer server.Close()
				go func() { _ = server.Serve(listener) }() // until it is closed
				client, accepted := net.Pipe()
				defer client.Close()
				listener.conns <- accepted
				if _, err := io.WriteString(client, c.sends); err != nil {
					t.Fatal(err)
				}
				if c.reads {
					go func() { _, _ = io.Copy(io.Discard, client) }()
				}
				select {
				case <-closed:
				case <-time.After(c.within + time.Second):
					t.Errorf("still connected after %v", c.within)
				}
			})
		})
	}
}
