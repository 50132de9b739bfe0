package config

import (
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/nftproxy/nftproxy/pkg/config/internal/recorder"
	"github.com/nftproxy/nftproxy/pkg/config/options"
)

var (
	expired   = apierrors.NewResourceExpired("too old resource version")
	forbidden = apierrors.NewForbidden(schema.GroupResource{Resource: "things"}, "", errors.New("no rights"))
	notFound  = apierrors.NewNotFound(schema.GroupResource{Resource: "things"}, "")
)

func inBothFormats(t *testing.T, test func(*testing.T, *fakeServer, *Client)) {
	for name, contentType := range map[string]string{"protobuf": runtime.ContentTypeProtobuf, "JSON": runtime.ContentTypeJSON} {
		t.Run(name, func(t *testing.T) {
			s := newFakeServer(t, true)
			test(t, s, s.client(options.Client{ContentType: contentType}))
		})
	}
}

// listServices answers the first list with Services a and b, at version 10.
func listServices(t *testing.T, s *fakeServer, h *recorder.Recorder) {
	t.Helper()
	s.list("services", "0").reply(serviceList("10", service("a", "1"), service("b", "2")))
	h.Want(t, "service ns/a (batch)", "service ns/b (batch)", "synced services")
}

func TestEventsReachTheHandler(t *testing.T) {
	inBothFormats(t, func(t *testing.T, s *fakeServer, c *Client) {
		_, h, _ := run(t, c, nil)
		listServices(t, s, h)
		w := s.watch("services", "10")
		w.event(watch.Added, service("c", "11")).event(watch.Modified, service("a", "12")).event(watch.Deleted, service("b", "13"))
		h.Want(t, "service ns/c", "service ns/a", "no service ns/b")

		w.event(watch.Bookmark, &v1.Service{ObjectMeta: metav1.ObjectMeta{ResourceVersion: "20"}}).end()
		s.watch("services", "20")
		h.Want(t)
	})
}

func TestFirstListsAreConcurrentFilteredAndNotThrottled(t *testing.T) {
	s := newFakeServer(t, true)
	_, h, _ := run(t, s.client(options.Client{QPS: 0.0001, Burst: 1}), nil)
	services := s.next("services", "resourceVersion=0", "labelSelector=", "fieldSelector=")
	endpointSlices := s.next("endpointslices", "resourceVersion=0", "labelSelector=!service.kubernetes.io/headless")
	nodes := s.next("nodes", "resourceVersion=0", "fieldSelector=metadata.name=node-1")
	s.list("servicecidrs", "0") // never answered
	if got := services.Header.Get("Authorization"); got != "Bearer secret" {
		t.Errorf("Authorization is %q", got)
	}
	services.reply(serviceList("1"))
	endpointSlices.reply(sliceList("1", "a"))
	nodes.reply(&v1.NodeList{ListMeta: metav1.ListMeta{ResourceVersion: "1"}})
	h.Want(t, "synced services", "slice ns/a (batch)", "synced slices", "synced node")

	s.watch("services", "1")
	s.watch("endpointslices", "1")
	node := &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node-1", ResourceVersion: "2"}}
	s.watch("nodes", "1").event(watch.Added, node).event(watch.Deleted, node)
	h.Want(t, "node node-1", "no node")
}

func TestRelistDeliversOnlyDifferencesInABatch(t *testing.T) {
	breaks := map[string]func(*request){
		"410 event":        func(r *request) { r.event(watch.Error, &expired.ErrStatus).end() },
		"410 answer":       func(r *request) { r.refuse(expired) },
		"unknown event":    func(r *request) { r.event("SURPRISE", service("a", "11")).end() },
		"server went away": func(r *request) { r.write(http.StatusBadGateway, []byte("<html>")).end() },
	}
	for name, breakWatch := range breaks {
		t.Run(name, func(t *testing.T) {
			inBothFormats(t, func(t *testing.T, s *fakeServer, c *Client) {
				_, h, _ := run(t, c, nil)
				s.list("services", "0").reply(serviceList("10", service("same", "1"), service("changed", "2"), service("gone", "3")))
				w := s.watch("services", "10")
				h.Take()
				breakWatch(w)
				s.list("services", "10").reply(serviceList("20", service("same", "1"), service("changed", "12"), service("new", "13")))
				s.watch("services", "20")
				h.Want(t, "service ns/changed (batch)", "service ns/new (batch)", "no service ns/gone (batch)")
			})
		})
	}
}

func TestRelistAfterEtcdIsRestored(t *testing.T) {
	s := newFakeServer(t, true)
	_, h, _ := run(t, s.client(options.Client{}), nil)
	listServices(t, s, h)
	s.watch("services", "10").refuse(apierrors.NewServiceUnavailable("starting"))

	tooLarge := apierrors.NewTimeoutError("Too large resource version", 0)
	tooLarge.ErrStatus.Details.Causes = []metav1.StatusCause{{Type: metav1.CauseTypeResourceVersionTooLarge}}
	s.list("services", "10").refuse(tooLarge)
	s.list("services", "").reply(serviceList("1", service("a", "1")))
	s.watch("services", "1")
	h.Want(t, "no service ns/b (batch)")
}

func TestBadListDeletesNothing(t *testing.T) {
	inBothFormats(t, func(t *testing.T, s *fakeServer, c *Client) {
		_, h, _ := run(t, c, func(t *timing) { t.lastRetry = time.Millisecond })
		listServices(t, s, h)
		s.watch("services", "10").refuse(expired)

		r := s.list("services", "10")
		whole := r.encode(serviceList("20", service("c", "11"), service("d", "12")))
		bodies := [][]byte{[]byte("{}"), []byte("null"), []byte("<html>")}
		for size := 0; size < len(whole)-5; size += 3 { // what follows the list itself does not matter
			bodies = append(bodies, whole[:size])
		}
		for _, body := range bodies {
			r.write(http.StatusOK, body).end()
			r = s.list("services", "10")
		}
		h.Want(t)
	})
}

func TestBrokenWatchResumes(t *testing.T) {
	s := newFakeServer(t, true)
	_, h, _ := run(t, s.client(options.Client{}), nil)
	listServices(t, s, h)
	s.watch("services", "10").event(watch.Added, service("c", "11")).write(http.StatusOK, []byte{0, 0, 1, 0, 'x'}).end()
	s.watch("services", "11").event(watch.Deleted, service("c", "12"))
	h.Want(t, "service ns/c", "no service ns/c")
}

func TestSilentServerIsGivenUp(t *testing.T) {
	t.Parallel()
	for name, http2 := range map[string]bool{"HTTP1": false, "HTTP2": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newFakeServer(t, http2)
			const silence = 2 * time.Second
			_, h, _ := run(t, s.client(options.Client{}), func(t *timing) {
				t.listSilence, t.watchSilence, t.pingedWatchSilence = silence, silence, silence
			})
			s.list("services", "0").write(http.StatusOK, []byte("k8s"))
			listServices(t, s, h)
			s.watch("services", "10").open()
			s.watch("services", "10") // not even a header
			s.list("services", "10").reply(serviceList("11", service("a", "1")))
			h.Want(t, "no service ns/b (batch)")
		})
	}
}

func TestOutageIsVisibleAndLoggedOnce(t *testing.T) {
	s := newFakeServer(t, true)
	w, h, log := run(t, s.client(options.Client{}), nil)
	eventually(t, "a watch that never started is stale", func() bool { return staleness(w, "services") > 0 })
	listServices(t, s, h)
	r := s.watch("services", "10").open()
	eventually(t, "the watch is healthy", func() bool { return staleness(w, "services") == 0 })

	r.end()
	s.watch("services", "10").refuse(forbidden)
	r = s.watch("services", "10")
	lost := time.Now()
	for range 10 {
		r.refuse(forbidden)
		r = s.watch("services", "10")
	}
	if least := time.Since(lost); staleness(w, "services") < least {
		t.Errorf("stale for %v, want at least %v", staleness(w, "services"), least)
	}
	if strings.Count(log.String(), "system:node-proxier") != 1 {
		t.Errorf("want the remedy once in the log:\n%s", log)
	}
	r.open()
	eventually(t, "the watch is healthy again", func() bool { return staleness(w, "services") == 0 })
	h.Want(t)
}

func TestServiceCIDRsAreOptional(t *testing.T) {
	for name, refusal := range map[string]*apierrors.StatusError{"missing": notFound, "forbidden": forbidden} {
		t.Run(name, func(t *testing.T) {
			s := newFakeServer(t, true)
			w, h, log := run(t, s.client(options.Client{}), nil)
			for range 6 {
				s.list("servicecidrs", "0").refuse(refusal)
			}
			r := s.list("servicecidrs", "0")
			if lines := log.Data(); len(lines) != 1 || lines[0].Err != nil || staleness(w, "servicecidrs") != 0 {
				t.Errorf("want no staleness and one note, got %v and:\n%s", staleness(w, "servicecidrs"), log)
			}

			r.reply(serviceCIDRList("5", serviceCIDR("a", "1", "fd00::/108", "10.96.0.0/16")))
			h.Want(t, "ranges [10.96.0.0/16 fd00::/108] (batch)")
			s.watch("servicecidrs", "5").
				event(watch.Added, serviceCIDR("same", "6", "10.96.0.0/16")).
				event(watch.Added, serviceCIDR("b", "7", "10.0.0.0/24")).
				event(watch.Deleted, serviceCIDR("a", "8"))
			h.Want(t, "ranges [10.0.0.0/24 10.96.0.0/16 fd00::/108]", "ranges [10.0.0.0/24 10.96.0.0/16]")
		})
	}
}

func TestRetryDelays(t *testing.T) {
	for _, tc := range []struct {
		name        string
		err         error
		least, most time.Duration
	}{
		{"outage", errors.New("connection refused"), 1500 * time.Millisecond, 3 * time.Second},
		{"Retry-After", apierrors.NewTooManyRequests("busy", 30), 3 * time.Second, 4500 * time.Millisecond},
		{"not offered", notFound, 150 * time.Second, 5 * time.Minute},
	} {
		f := &follower{mirror: newMirror(nil, serviceCIDRs(nil), nil, defaultTiming)}
		var delay time.Duration
		for range 100 {
			delay = f.nextDelay(tc.err)
		}
		if delay < tc.least || delay > tc.most {
			t.Errorf("%s: the delay settles at %v, want %v to %v", tc.name, delay, tc.least, tc.most)
		}
	}
}

func TestList(t *testing.T) {
	s := newFakeServer(t, true)
	c, h, result := s.client(options.Client{}), recorder.New(), make(chan error, 1)
	go func() { result <- List(t.Context(), c, "node-1", h) }()
	s.list("services", "0").reply(serviceList("1", service("a", "1")))
	s.list("endpointslices", "0").reply(sliceList("1"))
	s.list("nodes", "0").reply(&v1.NodeList{ListMeta: metav1.ListMeta{ResourceVersion: "1"}})
	s.list("servicecidrs", "0").refuse(forbidden)
	check(t, <-result)
	h.Want(t, "service ns/a (batch)", "synced services", "synced slices", "synced node")

	go func() { result <- List(t.Context(), c, "node-1", h) }()
	s.list("services", "0").refuse(forbidden)
	want := "list services from " + s.URL + ": things is forbidden: no rights; bind the ClusterRole system:node-proxier to this user"
	if err := <-result; err == nil || err.Error() != want {
		t.Errorf("got %v, want %s", err, want)
	}
}
