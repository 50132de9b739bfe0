package config

import (
	"bytes"
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/watch"
	"sigs.k8s.io/randfill"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/recorder"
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

func TestFirstListsAreConcurrentAndFiltered(t *testing.T) {
	s := newFakeServer(t, true)
	_, h, _ := run(t, s.client(options.Client{}), nil)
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
	h.Want(t, "synced services", "slice ns/a (batch)", "synced endpointslices", "synced nodes")

	s.watch("services", "1")
	s.watch("endpointslices", "1")
	node := &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node-1", ResourceVersion: "2"}}
	s.watch("nodes", "1").event(watch.Added, node).event(watch.Deleted, node)
	h.Want(t, "node node-1", "no node")
}

func TestStreamingListFollowsOneThatIsCut(t *testing.T) {
	inBothFormats(t, func(t *testing.T, s *fakeServer, c *Client) {
		s.streaming.Store(true)
		w, h, _ := run(t, c, nil)
		end := func(version string) *v1.Service {
			annotations := map[string]string{metav1.InitialEventsAnnotationKey: "true"}
			return &v1.Service{ObjectMeta: metav1.ObjectMeta{ResourceVersion: version, Annotations: annotations}}
		}
		s.cutList()
		s.watch("services", "").event(watch.Added, service("cut-short", "1")).end()
		s.cutList()
		r := s.watch("services", "").event(watch.Added, service("a", "1")).event(watch.Added, service("b", "2"))
		eventually(t, "half a list is stale", func() bool { return staleness(w, "services") > 0 })
		h.Want(t)
		r.event(watch.Bookmark, end("10")).event(watch.Added, service("c", "11"))
		h.Want(t, "service ns/a (batch)", "service ns/b (batch)", "synced services", "service ns/c")
		if stale := staleness(w, "services"); stale != 0 {
			t.Errorf("stale for %v after the list", stale)
		}

		r.event(watch.Error, &expired.ErrStatus).end()
		s.list("services", "11").reply(serviceList("20", service("a", "1")))
		h.Want(t, "service ns/a (batch)", "no service ns/b (batch)", "no service ns/c (batch)")
	})
}

func TestRelistIsOneBatch(t *testing.T) {
	for name, breakWatch := range map[string]func(*request){
		"410 event":     func(r *request) { r.event(watch.Error, &expired.ErrStatus).end() },
		"410 answer":    func(r *request) { r.refuse(expired) },
		"unknown event": func(r *request) { r.event("SURPRISE", service("a", "11")).end() },
		"bad gateway":   func(r *request) { r.write(http.StatusBadGateway, []byte("<html>")).end() },
	} {
		t.Run(name, func(t *testing.T) {
			inBothFormats(t, func(t *testing.T, s *fakeServer, c *Client) {
				_, h, _ := run(t, c, nil)
				listServices(t, s, h)
				breakWatch(s.watch("services", "10"))
				s.list("services", "10").reply(serviceList("20", service("a", "12"), service("new", "13")))
				s.watch("services", "20")
				h.Want(t, "service ns/a (batch)", "service ns/new (batch)", "no service ns/b (batch)")
			})
		})
	}
}

// Whatever conversion reads must reach it, in a list and in a watch.
func TestConversionSeesWholeObjects(t *testing.T) {
	inBothFormats(t, func(t *testing.T, s *fakeServer, c *Client) {
		var want v1.Service
		randfill.New().NilChance(0).NumElements(1, 3).Funcs(
			func(*metav1.TypeMeta, randfill.Continue) {},
			func(*metav1.ManagedFieldsEntry, randfill.Continue) {},
			func(*intstr.IntOrString, randfill.Continue) {},
			func(at *metav1.Time, c randfill.Continue) { *at = metav1.Unix(1+c.Int63n(1<<31), 0) },
		).Fill(&want)
		seen := make(chan *v1.Service, 2)
		r := withType(resource{name: model.Services, api: coreAPI}, func(in *v1.Service) Object {
			seen <- in
			return Object{}
		})
		w := &Watcher{handler: recorder.New(), sources: []*listWatch{{resource: r, client: c}}}
		background(t, w.Run)
		s.list("services", "0").reply(serviceList("10", &want))
		s.watch("services", "10").event(watch.Modified, &want)
		for range 2 {
			if diff := cmp.Diff(&want, <-seen); diff != "" {
				t.Errorf("-sent +converted:\n%s", diff)
			}
		}
	})
}

// The first item must be converted while the server has yet to send the last.
func TestListIsConvertedAsItArrives(t *testing.T) {
	inBothFormats(t, func(t *testing.T, s *fakeServer, c *Client) {
		names, result := make(chan string, 2), make(chan error)
		go func() {
			_, err := listEach(t.Context(), c.get(coreAPI, "services", metav1.ListOptions{}), func(in *v1.Service) { names <- in.Name })
			result <- err
		}()
		r := s.list("services", "")
		whole := r.encode(serviceList("10", service("first", "1"), service("last", "2")))
		half := bytes.Index(whole, []byte("last"))
		r.write(http.StatusOK, whole[:half])
		eventually(t, "the first item is decoded", func() bool { return len(names) == 1 })
		r.write(http.StatusOK, whole[half:]).end()
		lab.Must(t, <-result)
		if got := <-names + " " + <-names; got != "first last" {
			t.Errorf("got %s", got)
		}
	})
}

func TestBadListDeletesNothing(t *testing.T) {
	inBothFormats(t, func(t *testing.T, s *fakeServer, c *Client) {
		_, h, _ := run(t, c, nil)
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

func TestRefusalIsVisible(t *testing.T) {
	s := newFakeServer(t, true)
	w, h, log := run(t, s.client(options.Client{}), nil)
	eventually(t, "a watch that never started is stale", func() bool { return staleness(w, "services") > 0 })
	listServices(t, s, h)
	r := s.watch("services", "10").open()
	eventually(t, "the watch is healthy", func() bool { return staleness(w, "services") == 0 })

	r.event(watch.Error, &expired.ErrStatus).end()
	r = s.list("services", "10")
	lost := time.Now()
	for range 30 {
		r.refuse(forbidden)
		r = s.list("services", "10")
	}
	if least := time.Since(lost); staleness(w, "services") < least {
		t.Errorf("stale for %v, want at least %v", staleness(w, "services"), least)
	}
	if !strings.Contains(log.String(), "system:node-proxier") {
		t.Errorf("want the remedy in the log:\n%s", log)
	}
	r.reply(serviceList("11"))
	s.watch("services", "11").open()
	eventually(t, "the watch is healthy again", func() bool { return staleness(w, "services") == 0 })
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
			h.Want(t, "ranges a [fd00::/108 10.96.0.0/16] (batch)", "synced servicecidrs")
			s.watch("servicecidrs", "5").
				event(watch.Added, serviceCIDR("b", "7", "10.0.0.0/24")).
				event(watch.Deleted, serviceCIDR("a", "8"))
			h.Want(t, "ranges b [10.0.0.0/24]", "ranges a []")
		})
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
	lab.Must(t, <-result)
	h.Want(t, "service ns/a", "synced services", "synced endpointslices", "synced nodes")

	go func() { result <- List(t.Context(), c, "node-1", h) }()
	s.list("services", "0").refuse(forbidden)
	want := "list services from " + s.URL + ": things is forbidden: no rights; bind the ClusterRole system:node-proxier to this user"
	if err := <-result; err == nil || err.Error() != want {
		t.Errorf("got %v, want %s", err, want)
	}
}

func TestPreloadedListsAreNotFetchedAgain(t *testing.T) {
	s := newFakeServer(t, true)
	h, result := recorder.New(), make(chan error, 1)
	w := NewWatcher(s.client(options.Client{}), "node-1", h)
	go func() { result <- w.Preload(t.Context()) }()
	s.list("servicecidrs", "0").refuse(notFound)
	s.list("nodes", "0").reply(&v1.NodeList{ListMeta: metav1.ListMeta{ResourceVersion: "1"}})
	s.list("endpointslices", "0").reply(sliceList("1"))
	s.list("services", "0").reply(serviceList("10", service("a", "1")))
	lab.Must(t, <-result)
	h.Want(t)

	background(t, w.Run)
	h.Want(t, "service ns/a (batch)", "synced services", "synced endpointslices", "synced nodes")
	s.watch("services", "10").refuse(expired)
	s.list("services", "10").reply(serviceList("20"))
	h.Want(t, "no service ns/a (batch)")
}
