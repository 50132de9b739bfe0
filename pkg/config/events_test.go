package config

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

var web = model.Name{Namespace: "shop", Name: "web"}

func nextEvent(t *testing.T, s *fakeServer, want string) (*request, *v1.Event) {
	t.Helper()
	r, ev := s.next("events"), new(v1.Event)
	check(t, json.NewDecoder(r.Body).Decode(ev))
	about := ev.InvolvedObject
	if got := fmt.Sprintf("%s %s %s %s %s/%s %s", r.URL.Path, ev.Type, ev.Reason, about.Kind, about.Name, about.UID, ev.Source.Host); got != want {
		t.Fatalf("got  %s\nwant %s", got, want)
	}
	return r, ev
}

func TestEventsAreSentOnceAndRetried(t *testing.T) {
	s := newFakeServer(t, true)
	e := NewEvents(s.client(options.Client{}), "node-1")
	e.firstRetry = time.Millisecond
	background(t, e.Run)
	e.Starting("node-1")
	for range 3 {
		e.Warn(web, "uid", model.Problem{Reason: "Refused"})
	}
	e.Warn(web, "uid", model.Problem{Reason: "Long", Message: strings.Repeat("€", 1000)})

	const starting = "/api/v1/namespaces/default/events Normal Starting Node node-1/node-1 node-1"
	r, first := nextEvent(t, s, starting)
	r.refuse(apierrors.NewServiceUnavailable("starting"))
	r, second := nextEvent(t, s, starting)
	if first.Name != second.Name {
		t.Errorf("a retry is named %s, not %s, and could be a duplicate", second.Name, first.Name)
	}
	r.write(http.StatusCreated, nil).end()

	r, _ = nextEvent(t, s, "/api/v1/namespaces/shop/events Warning Refused Service web/uid node-1")
	r.refuse(forbidden)
	r, long := nextEvent(t, s, "/api/v1/namespaces/shop/events Warning Long Service web/uid node-1")
	if long.Message != strings.Repeat("€", maxEventMessage/3) {
		t.Errorf("the message is not cut between characters: %q", long.Message)
	}
	r.write(http.StatusCreated, nil).end()
}

func TestEventsAreBounded(t *testing.T) {
	e := NewEvents(nil, "node-1")
	warn := func(i int) { e.Warn(web, "uid", model.Problem{Message: fmt.Sprint(i)}) }
	for i := range 2 * eventQueue {
		warn(i)
	}
	for len(e.queue) > 0 {
		<-e.queue
	}
	if warn(eventQueue); len(e.queue) != 1 {
		t.Fatal("an event that was dropped cannot be reported again")
	}
	for i := range 2 * eventsRecalled {
		warn(-1 - i)
		<-e.queue
	}
	if len(e.queued) > eventsRecalled {
		t.Errorf("%d events are remembered", len(e.queued))
	}
}
