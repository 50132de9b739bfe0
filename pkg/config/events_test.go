package config

import (
	"encoding/json"
	"fmt"
	"net/http"
	"path"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

var web = model.Name{Namespace: "shop", Name: "web"}

func nextEvent(t *testing.T, s *fakeServer, want string) (*request, *v1.Event) {
	t.Helper()
	r, ev := s.next("events"), new(v1.Event)
	lab.Must(t, json.NewDecoder(r.Body).Decode(ev))
	about := ev.InvolvedObject
	if got := fmt.Sprintf("%s %s %s %s %s/%s %s", r.URL.Path, ev.Type, ev.Reason, about.Kind, about.Name, about.UID, ev.Source.Host); got != want {
		t.Fatalf("got  %s\nwant %s", got, want)
	}
	return r, ev
}

func TestEvents(t *testing.T) {
	s := newFakeServer(t, true)
	e := NewEvents(t.Context(), s.client(options.Client{ContentType: runtime.ContentTypeJSON}), "node-1")
	e.NodeEvent("node-2", v1.EventTypeWarning, "Dead", "it does not answer")
	e.WarnService(web, "uid", model.Problem{Reason: "Long", Message: strings.Repeat("€", 1000)})
	e.WarnService(web, "uid", model.Problem{Reason: "Long", Message: strings.Repeat("€", 1000)})

	r, ev := nextEvent(t, s, "/api/v1/namespaces/default/events Warning Dead Node node-2/node-2 node-1")
	r.reply(ev)
	r, ev = nextEvent(t, s, "/api/v1/namespaces/shop/events Warning Long Service web/uid node-1")
	if ev.Message != strings.Repeat("€", maxEventMessage/3) {
		t.Errorf("the message is not cut between characters: %q", ev.Message)
	}
	r.reply(ev)

	r = s.next("events")
	if r.Method != http.MethodPatch || path.Base(r.URL.Path) != ev.Name {
		t.Errorf("a repeat is %s %s, want a patch of %s", r.Method, r.URL.Path, ev.Name)
	}
	r.reply(ev)
}
