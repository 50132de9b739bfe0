package config

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/test/lab"
)

func realTiming(t *timing) { *t = defaultTiming }

// The delay is longer than any of our own, so nothing else can explain the wait.
func TestRetryAfterIsObeyed(t *testing.T) {
	t.Parallel()
	for name, streaming := range map[string]bool{"streaming list": true, "plain list": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const seconds = 5
			s := newFakeServer(t, true)
			s.streaming.Store(streaming)
			run(t, s.client(options.Client{}), realTiming)
			if streaming {
				s.cutList()
			}
			r := s.next("services")
			refused := time.Now()
			r.writer.Header().Set("Retry-After", fmt.Sprint(seconds))
			r.refuse(apierrors.NewTooManyRequests("busy", seconds))
			s.next("services")
			if waited := time.Since(refused); waited < seconds*time.Second {
				t.Errorf("asked again after %v, want %d s", waited, seconds)
			}
		})
	}
}

// A list that works must not reset the back-off, which starts at 0.8 s and doubles.
func TestRefusedWatchesSpaceOutTheLists(t *testing.T) {
	t.Parallel()
	s := newFakeServer(t, true)
	run(t, s.client(options.Client{}), realTiming)
	r := s.list("services", "0")
	for _, least := range []time.Duration{800 * time.Millisecond, 1600 * time.Millisecond, 3200 * time.Millisecond} {
		r.reply(serviceList("10"))
		r = s.watch("services", "10")
		refused := time.Now()
		r.refuse(apierrors.NewServiceUnavailable("overloaded"))
		r = s.list("services", "10")
		if waited := time.Since(refused); waited < least {
			t.Errorf("listed again after %v, want at least %v", waited, least)
		}
	}
}

// The list takes longer than any limit on silence, but never pauses for long.
func TestSlowListIsCompressedAndNotCut(t *testing.T) {
	t.Parallel()
	const limit = 3 * time.Second
	s := newFakeServer(t, true)
	_, h, _ := run(t, s.client(options.Client{}), func(t *timing) {
		t.maxHeaderWait, t.maxSilence = limit, limit
	})
	r := s.list("services", "0")
	if got := r.Header.Get("Accept-Encoding"); got != "gzip" {
		t.Fatalf("Accept-Encoding is %q, want gzip", got)
	}
	services := make([]*v1.Service, 1000)
	for i := range services {
		services[i] = service(fmt.Sprint("s", i), "1")
	}
	var packed bytes.Buffer
	packer := gzip.NewWriter(&packed)
	_, err := packer.Write(r.encode(serviceList("10", services...)))
	lab.Must(t, err)
	lab.Must(t, packer.Close())

	r.writer.Header().Set("Content-Encoding", "gzip")
	for part := range slices.Chunk(packed.Bytes(), packed.Len()/40) {
		r.write(http.StatusOK, part)
		time.Sleep(limit / 30)
	}
	r.end()
	s.watch("services", "10")
	if got := len(h.State().Services); got != len(services) {
		t.Errorf("%d Services arrived, want %d", got, len(services))
	}
}

// The reflector's back-off is set to an hour, so only our own can reconnect.
func TestRefusedConnectionResumesTheWatch(t *testing.T) {
	t.Parallel()
	s := newFakeServer(t, true)
	w, h, log := run(t, s.client(options.Client{}), func(t *timing) { t.refused = &wait.Backoff{Duration: time.Hour} })
	listServices(t, s, h)
	s.watch("services", "10").event(watch.Added, service("c", "11"))
	h.Want(t, "service ns/c")

	s.Listener.Close()
	s.CloseClientConnections()
	eventually(t, "the outage lasts", func() bool { return staleness(w, "services") > 200*time.Millisecond })
	eventually(t, "it is logged", func() bool { return strings.Contains(log.String(), "Cannot reach the API server") })
	if strings.Count(log.String(), "Cannot reach") != 1 {
		t.Errorf("want one complaint in the log:\n%s", log)
	}
	listener, err := net.Listen("tcp", s.Listener.Addr().String())
	lab.Must(t, err)
	t.Cleanup(func() { listener.Close() })
	back := &http.Server{Handler: s.Config.Handler, TLSConfig: s.TLS.Clone()}
	go func() { _ = back.ServeTLS(listener, "", "") }() // until the listener closes

	s.watch("services", "11").event(watch.Deleted, service("c", "12"))
	s.wantHistoryCheck("12")
	h.Want(t, "no service ns/c")
	if stale := staleness(w, "services"); stale != 0 {
		t.Errorf("stale for %v after the outage", stale)
	}
}

func TestReconnectingNeverWaitsLong(t *testing.T) {
	delay := defaultTiming.reconnect.DelayFunc()
	var last time.Duration
	for range 100 {
		last = delay()
		if last > 10*time.Second {
			t.Fatalf("waits for %v", last)
		}
	}
	if last < time.Second {
		t.Errorf("the delay settles at %v, which would flood a server that comes back", last)
	}
}

func TestRestoredEtcdIsNoticed(t *testing.T) {
	s := newFakeServer(t, true)
	_, h, _ := run(t, s.client(options.Client{}), nil)
	listServices(t, s, h)
	s.watch("services", "10").event(watch.Added, service("c", "11")).end()
	h.Want(t, "service ns/c")

	s.watch("services", "11").open()
	s.wantHistoryCheck("9")
	s.list("services", "").reply(serviceList("9", service("a", "1")))
	s.watch("services", "9")
	h.Want(t, "service ns/a (batch)", "no service ns/b (batch)", "no service ns/c (batch)")
}

func TestBrokenWatchResumes(t *testing.T) {
	s := newFakeServer(t, true)
	_, h, _ := run(t, s.client(options.Client{}), nil)
	listServices(t, s, h)
	s.watch("services", "10").event(watch.Added, service("c", "11")).write(http.StatusOK, []byte{0, 0, 1, 0, 'x'}).end()
	s.watch("services", "11").event(watch.Deleted, service("c", "12"))
	s.wantHistoryCheck("12")
	h.Want(t, "service ns/c", "no service ns/c")
}

const silenceLimit = 2 * time.Second

func impatient(t *timing) { t.maxHeaderWait, t.maxSilence = silenceLimit, silenceLimit }

func TestSilentServerIsGivenUp(t *testing.T) {
	t.Parallel()
	for name, http2 := range map[string]bool{"HTTP1": false, "HTTP2": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newFakeServer(t, http2)
			_, h, _ := run(t, s.client(options.Client{}), impatient)
			s.list("services", "0").write(http.StatusOK, []byte("k8s"))
			listServices(t, s, h)
			s.watch("services", "10") // not even a header
			s.watch("services", "10").event(watch.Deleted, service("b", "11"))
			s.wantHistoryCheck("11")
			h.Want(t, "no service ns/b")
		})
	}
}

func TestQuietWatchLastsOverHTTP2(t *testing.T) {
	t.Parallel()
	s := newFakeServer(t, true)
	_, h, _ := run(t, s.client(options.Client{}), impatient)
	listServices(t, s, h)
	w := s.watch("services", "10").open()
	select {
	case <-w.Context().Done():
		t.Fatal("the client has cut a watch on a live connection")
	case <-time.After(2 * silenceLimit):
	}
	w.event(watch.Deleted, service("b", "11"))
	h.Want(t, "no service ns/b")
}

// A check of the history would hold up the event, since nobody answers it.
func TestQuietWatchIsResumedWithoutAListOverHTTP1(t *testing.T) {
	t.Parallel()
	s := newFakeServer(t, false)
	_, h, _ := run(t, s.client(options.Client{}), impatient)
	listServices(t, s, h)
	s.watch("services", "10").open()
	s.watch("services", "10").event(watch.Deleted, service("b", "11")).end()
	s.watch("services", "11").open()
	h.Want(t, "no service ns/b")
	s.wantHistoryCheck("11") // this time it was the server that hung up
}

func TestStopsWhileBackingOff(t *testing.T) {
	s := newFakeServer(t, true)
	s.streaming.Store(true)
	c := s.client(options.Client{})
	c.timing.refused = &wait.Backoff{Duration: time.Hour}
	w := &Watcher{sources: []*listWatch{{resource: resource{api: coreAPI, name: "services"}, client: c, listCut: true}}}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	stopped := make(chan struct{}, 1)
	go func() {
		w.Run(ctx)
		stopped <- struct{}{}
	}()
	s.next("services").refuse(apierrors.NewTooManyRequests("busy", 0))
	time.AfterFunc(200*time.Millisecond, cancel) // by when the reflector sleeps
	eventually(t, "Run returns", func() bool { return len(stopped) == 1 })
}
