package config

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/json"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/ktesting"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/recorder"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

const patience = time.Minute

// fakeServer hands each request to the test, which answers it step by step.
type fakeServer struct {
	*httptest.Server
	t        *testing.T
	requests map[string]chan *request // by resource
	// streaming is set if the server offers streaming lists. Otherwise it refuses them by itself.
	streaming atomic.Bool
}

type request struct {
	*http.Request
	t      *testing.T
	writer http.ResponseWriter
	done   chan struct{}
}

var resourcePath = regexp.MustCompile(`^.*?/v1/(namespaces/[^/]+/)?`)

func newFakeServer(t *testing.T, http2 bool) *fakeServer {
	s := &fakeServer{t: t, requests: map[string]chan *request{}}
	for _, name := range []string{"services", "endpointslices", "nodes", "servicecidrs", "events"} {
		s.requests[name] = make(chan *request)
	}
	ctx := t.Context()
	s.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		req := &request{r, t, w, make(chan struct{})}
		if r.URL.Query().Has("sendInitialEvents") && !s.streaming.Load() {
			req.refuse(apierrors.NewBadRequest("sendInitialEvents is forbidden"))
			return
		}
		resource := strings.Split(resourcePath.ReplaceAllString(r.URL.Path, ""), "/")[0]
		select {
		case s.requests[resource] <- req:
		case <-r.Context().Done():
			return
		case <-ctx.Done():
			return
		}
		select {
		case <-req.done:
		case <-ctx.Done():
		}
	}))
	s.EnableHTTP2 = http2
	s.StartTLS()
	t.Cleanup(s.Close)
	return s
}

func (s *fakeServer) client(o options.Client) *Client {
	s.t.Helper()
	dir := s.t.TempDir()
	o.Kubeconfig = filepath.Join(dir, "kubeconfig")
	lab.Must(s.t, os.WriteFile(filepath.Join(dir, "ca"), pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: s.Certificate().Raw}), 0o600))
	lab.Must(s.t, os.WriteFile(o.Kubeconfig, fmt.Appendf(nil, `current-context: c
contexts: [{name: c, context: {cluster: c, user: u}}]
clusters: [{name: c, cluster: {server: %q, certificate-authority: ca}}]
users: [{name: u, user: {token: secret}}]
`, s.URL), 0o600))
	o.QPS = cmp.Or(o.QPS, -1)
	c, err := NewClient(o)
	lab.Must(s.t, err)
	return c
}

// next waits for a request, whose query must have each of the key=value pairs.
func (s *fakeServer) next(resource string, query ...string) *request {
	s.t.Helper()
	select {
	case r := <-s.requests[resource]:
		for _, pair := range query {
			if key, want, _ := strings.Cut(pair, "="); r.URL.Query().Get(key) != want {
				s.t.Fatalf("request %s, want %s", r.URL, pair)
			}
		}
		return r
	case <-time.After(patience):
		s.t.Fatalf("no request for %s", resource)
		return nil
	}
}

func (s *fakeServer) list(resource, version string) *request {
	s.t.Helper()
	return s.next(resource, "watch=", "resourceVersion="+version)
}

func (s *fakeServer) watch(resource, version string) *request {
	s.t.Helper()
	return s.next(resource, "watch=true", "resourceVersion="+version)
}

// cutList cuts the first list short, after which the client asks for a streaming one.
func (s *fakeServer) cutList() {
	s.t.Helper()
	s.list("services", "0").write(http.StatusOK, []byte(`{"items": [`)).end()
}

// wantHistoryCheck answers the one-item list that follows a resumed watch.
func (s *fakeServer) wantHistoryCheck(latest string) {
	s.t.Helper()
	s.next("services", "watch=", "limit=1", "resourceVersion=").reply(serviceList(latest))
}

func (r *request) isJSON() bool { return r.Header.Get("Accept") == runtime.ContentTypeJSON }

var testScheme = func() *runtime.Scheme {
	s := runtime.NewScheme()
	builder := runtime.NewSchemeBuilder(v1.AddToScheme, discoveryv1.AddToScheme, networkingv1.AddToScheme)
	if err := builder.AddToScheme(s); err != nil {
		panic(err)
	}
	return s
}()

// encode uses the API server's own serializers.
func (r *request) encode(o runtime.Object) []byte {
	var encoder runtime.Encoder = protobuf.NewSerializer(nil, nil)
	if r.isJSON() {
		encoder = json.NewSerializerWithOptions(nil, nil, nil, json.SerializerOptions{})
	}
	if kinds, _, err := testScheme.ObjectKinds(o); err == nil {
		o = o.DeepCopyObject()
		o.GetObjectKind().SetGroupVersionKind(kinds[0])
	}
	var b bytes.Buffer
	lab.Must(r.t, encoder.Encode(o, &b))
	return b.Bytes()
}

// write sends bytes at once. The client may have hung up.
func (r *request) write(code int, body []byte) *request {
	if header := r.writer.Header(); header.Get("Content-Type") == "" {
		header.Set("Content-Type", strings.Split(r.Header.Get("Accept"), ",")[0])
		r.writer.WriteHeader(code)
	}
	_, _ = r.writer.Write(body)
	_ = http.NewResponseController(r.writer).Flush()
	return r
}

func (r *request) end()                   { close(r.done) }
func (r *request) open() *request         { return r.write(http.StatusOK, nil) }
func (r *request) reply(o runtime.Object) { r.write(http.StatusOK, r.encode(o)).end() }

func (r *request) refuse(err *apierrors.StatusError) {
	r.write(int(err.ErrStatus.Code), r.encode(&err.ErrStatus)).end()
}

func (r *request) event(kind watch.EventType, o runtime.Object) *request {
	event := &metav1.WatchEvent{Type: string(kind), Object: runtime.RawExtension{Raw: r.encode(o)}}
	if r.isJSON() {
		return r.write(http.StatusOK, r.encode(event))
	}
	frame, err := event.Marshal()
	lab.Must(r.t, err)
	return r.write(http.StatusOK, append(binary.BigEndian.AppendUint32(nil, uint32(len(frame))), frame...))
}

// run starts a Watcher with short delays, and returns its log.
func run(t *testing.T, c *Client, adjust func(*timing)) (*Watcher, *recorder.Recorder, ktesting.Buffer) {
	c.timing.refused = &wait.Backoff{Duration: time.Millisecond}
	c.timing.reconnect, c.timing.unavailable = *c.timing.refused, *c.timing.refused
	c.timing.staleAfter = 20 * time.Millisecond
	if adjust != nil {
		adjust(&c.timing)
	}
	h := recorder.New()
	w := NewWatcher(c, "node-1", h)
	log := ktesting.NewLogger(t, ktesting.NewConfig(ktesting.BufferLogs(true), ktesting.Verbosity(0)))
	background(t, func(ctx context.Context) { w.Run(klog.NewContext(ctx, log)) })
	return w, h, log.GetSink().(ktesting.Underlier).GetBuffer()
}

// background runs f until the test ends, and then waits for it.
func background(t *testing.T, f func(context.Context)) {
	done := make(chan struct{})
	t.Cleanup(func() { <-done })
	go func() {
		defer close(done)
		f(t.Context())
	}()
}

func staleness(w *Watcher, resource model.Resource) time.Duration {
	for _, s := range w.Staleness() {
		if s.Resource == resource {
			return time.Duration(s.Seconds * float64(time.Second))
		}
	}
	panic("no watch of " + resource)
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func meta(name, version string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: "ns", Name: name, ResourceVersion: version}
}

func service(name, version string) *v1.Service {
	return &v1.Service{ObjectMeta: meta(name, version), Spec: v1.ServiceSpec{ClusterIP: "10.96.0.1", Ports: []v1.ServicePort{{Port: 80}}}}
}

func serviceList(version string, items ...*v1.Service) *v1.ServiceList {
	list := &v1.ServiceList{ListMeta: metav1.ListMeta{ResourceVersion: version}}
	for _, s := range items {
		list.Items = append(list.Items, *s)
	}
	return list
}

func sliceList(version string, names ...string) *discoveryv1.EndpointSliceList {
	list := &discoveryv1.EndpointSliceList{ListMeta: metav1.ListMeta{ResourceVersion: version}}
	for _, name := range names {
		list.Items = append(list.Items, discoveryv1.EndpointSlice{ObjectMeta: meta(name, "1")})
	}
	return list
}

func serviceCIDR(name, version string, cidrs ...string) *networkingv1.ServiceCIDR {
	return &networkingv1.ServiceCIDR{ObjectMeta: metav1.ObjectMeta{Name: name, ResourceVersion: version}, Spec: networkingv1.ServiceCIDRSpec{CIDRs: cidrs}}
}

func serviceCIDRList(version string, item *networkingv1.ServiceCIDR) *networkingv1.ServiceCIDRList {
	return &networkingv1.ServiceCIDRList{ListMeta: metav1.ListMeta{ResourceVersion: version}, Items: []networkingv1.ServiceCIDR{*item}}
}
