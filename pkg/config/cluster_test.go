//go:build e2e

package config

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"os/exec"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/ktesting"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/recorder"
)

func realClient(t testing.TB, o options.Client) *Client {
	c, err := NewClient(o)
	lab.Must(t, err)
	return c
}

func labService(i, endpoints int) lab.Service {
	s := lab.Service{Name: fmt.Sprint("svc-", i), ClusterIP: lab.ClusterIP(i).Only(lab.IPv4)}
	for n := i * endpoints; n < (i+1)*endpoints; n++ {
		s.Endpoints = append(s.Endpoints, lab.Endpoint{
			IP:  lab.ParseIPs("10.128.0.1", "fd00::1").Add(n),
			Pod: fmt.Sprint("pod-", n), Node: fmt.Sprint("node-", n%1000), Zone: fmt.Sprint("zone-", n%3),
		})
	}
	return s
}

// follow starts a Watcher with the real timing. The function it returns waits
// until the handler has just the given Services, and equals a fresh list.
func follow(t *testing.T, c *cluster.Cluster, o options.Client) (*Watcher, func(what string, services ...lab.Service)) {
	h := recorder.New()
	w := NewWatcher(realClient(t, o), "node-1", h)
	background(t, w.Run)
	direct := realClient(t, options.Client{Kubeconfig: c.Kubeconfig})
	return w, func(what string, services ...lab.Service) {
		t.Helper()
		start := time.Now()
		lab.Must(t, lab.Poll(2*time.Minute, func() error {
			got, fresh := h.State(), recorder.New()
			for _, s := range services {
				slice := got.Slices[model.Name{Namespace: "default", Name: s.Name + "-ipv4"}]
				if slice == nil || len(slice.Endpoints) != len(s.Endpoints) || got.Services[model.Name{Namespace: "default", Name: s.Name}] == nil {
					return fmt.Errorf("%s: %s is missing or out of date", what, s.Name)
				}
			}
			if err := List(t.Context(), direct, "node-1", fresh); err != nil {
				return err
			}
			if got.Node == nil || len(got.Ranges) != 2 || !reflect.DeepEqual(got, fresh.State()) {
				return fmt.Errorf("%s: the handler has %v, a fresh list gives %v", what, got, fresh.State())
			}
			return nil
		}))
		t.Logf("%s: caught up in %v", what, time.Since(start).Round(time.Millisecond))
	}
}

func startCluster(t *testing.T, flags ...string) *cluster.Cluster {
	c := cluster.Start(t, flags...)
	c.Apply(&v1.Node{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Node"}, ObjectMeta: metav1.ObjectMeta{Name: "node-1"}})
	return c
}

// relay passes connections on to the API server, like a load balancer.
type relay struct {
	url   string
	epoch atomic.Int32 // connections of an earlier epoch stay open, but pass nothing
	down  atomic.Bool  // new connections are closed
}

func newRelay(t *testing.T, to netip.AddrPort) *relay {
	listener, err := net.Listen("tcp", net.JoinHostPort(to.Addr().String(), "0"))
	lab.Must(t, err)
	context.AfterFunc(t.Context(), func() { listener.Close() })
	r := &relay{url: "https://" + listener.Addr().String()}
	go func() {
		for {
			front, err := listener.Accept()
			if err != nil {
				return
			}
			back, err := net.Dial("tcp", to.String())
			if err != nil {
				front.Close()
				continue
			}
			go r.pass(front, back, r.epoch.Load())
			go r.pass(back, front, r.epoch.Load())
		}
	}()
	return r
}

func (r *relay) pass(to, from net.Conn, epoch int32) {
	defer to.Close()
	for buffer := make([]byte, 4096); !r.down.Load(); {
		n, err := from.Read(buffer)
		if r.epoch.Load() != epoch {
			_, _ = io.Copy(io.Discard, from)
			return
		}
		if _, writeErr := to.Write(buffer[:n]); err != nil || writeErr != nil {
			return
		}
	}
}

func TestRealServerOutage(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct{ flag, contentType string }{
		"streaming lists":          {cluster.StreamingLists, ""},
		"no streaming lists, JSON": {cluster.NoStreamingLists, "application/json"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := startCluster(t, tc.flag)
			kept, deleted := labService(1, 2), labService(2, 2)
			c.Apply(kept.Objects()...)
			r := newRelay(t, c.Addr)
			w, want := follow(t, c, options.Client{Kubeconfig: c.Kubeconfig, Master: r.url, ContentType: tc.contentType, QPS: 5, Burst: 10})
			want("first list", kept)
			c.Apply(deleted.Objects()...)
			want("watch", kept, deleted)

			r.down.Store(true)
			c.StopAPIServer()
			eventually(t, "the outage shows", func() bool { return staleness(w, "services") > 0 })
			c.StartAPIServer()
			kept = labService(1, 3)
			c.Apply(kept.Slices()...)
			c.Delete(deleted.Objects()...)
			r.down.Store(false)
			want("restart", kept)
			eventually(t, "the watch is healthy", func() bool { return staleness(w, "services") == 0 })
		})
	}
}

func TestRealServerGoesSilent(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	r := newRelay(t, c.Addr)
	_, want := follow(t, c, options.Client{Kubeconfig: c.Kubeconfig, Master: r.url})
	want("first list")

	client := realClient(t, options.Client{Kubeconfig: c.Kubeconfig})
	e := NewEvents(t.Context(), client, "node-2")
	e.NodeEvent("node-1", v1.EventTypeNormal, "Starting", "Starting nftproxy")
	e.WarnService(model.Name{Namespace: "default", Name: "kubernetes"}, "", model.Problem{Reason: "Trouble", Message: "some words"})
	eventually(t, "kubectl shows both events", func() bool {
		return strings.Contains(c.Kubectl("describe", "node", "node-1"), "Starting nftproxy") &&
			strings.Contains(c.Kubectl("events", "--for=service/kubernetes"), "some words")
	})

	r.epoch.Add(1)
	s := labService(1, 1)
	c.Apply(s.Objects()...)
	want("silence", s)

	// These need no more rights than kube-proxy has.
	node, err := client.Node(t.Context(), "node-1")
	lab.Must(t, err)
	absent, err := client.Node(t.Context(), "node-2")
	lab.Must(t, err)
	if node == nil || node.Name != "node-1" || absent != nil {
		t.Errorf("got Nodes %v and %v, want node-1 and none", node, absent)
	}
	infos, err := client.Describe(t.Context(), model.Name{Namespace: "default", Name: s.Name})
	lab.Must(t, err)
	if got, want := fmt.Sprint(infos), "map[10.128.0.2:{pod-1 node-1 zone-1}]"; got != want {
		t.Errorf("the endpoints are %s, want %s", got, want)
	}
}

// A second, younger cluster behind the same address stands for a restored etcd.
func TestRealServerIsRestored(t *testing.T) {
	t.Parallel()
	before, after := startCluster(t), startCluster(t)
	lost, kept := labService(1, 1), labService(2, 1)
	after.Apply(kept.Objects()...)
	for i := range 100 {
		before.Apply(labService(1, 1+i%2).Slices()...)
	}
	before.Apply(lost.Objects()...)

	var backend atomic.Pointer[httputil.ReverseProxy]
	use := func(c *cluster.Cluster) {
		transport, err := rest.TransportFor(c.RESTConfig())
		lab.Must(t, err)
		proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "https", Host: c.Addr.String()})
		proxy.Transport, proxy.FlushInterval = transport, -1
		backend.Store(proxy)
	}
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { backend.Load().ServeHTTP(w, r) }))
	t.Cleanup(front.Close)
	use(before)
	h := recorder.New()
	background(t, NewWatcher(realClient(t, options.Client{Master: front.URL}), "node-1", h).Run)
	has := func(s lab.Service) bool {
		return h.State().Services[model.Name{Namespace: "default", Name: s.Name}] != nil
	}
	eventually(t, "the first list is in", func() bool { return has(lost) })
	before.Apply(labService(3, 1).Objects()...)
	eventually(t, "the watch works", func() bool { return has(labService(3, 1)) })

	use(after)
	front.CloseClientConnections()
	eventually(t, "the restored state is in", func() bool { return has(kept) && !has(lost) })
}

// Lost packets must end the connection long before HTTP/2's ping would.
func TestNetworkPartition(t *testing.T) {
	t.Parallel()
	s := newFakeServer(t, true)
	h := recorder.New()
	w := NewWatcher(s.client(options.Client{}), "node-1", h)
	log := ktesting.NewLogger(t, ktesting.NewConfig(ktesting.BufferLogs(true)))
	background(t, func(ctx context.Context) { w.Run(klog.NewContext(ctx, log)) })
	listServices(t, s, h)
	s.watch("services", "10").open()
	eventually(t, "the watch is healthy", func() bool { return w.sources[0].lost.Load() == nil })

	nft := func(script string) {
		if out, err := exec.Command(lab.Tool(t, "nft"), script).CombinedOutput(); err != nil {
			t.Fatalf("nft: %v: %s", err, out)
		}
	}
	start := time.Now()
	nft(fmt.Sprintf("table ip partition { chain input { type filter hook input priority 0; tcp sport %d drop; tcp dport %[1]d drop; }; }",
		s.Listener.Addr().(*net.TCPAddr).Port))
	eventually(t, "the partition shows", func() bool { return staleness(w, "services") > 0 })
	if text := log.GetSink().(ktesting.Underlier).GetBuffer().String(); !strings.Contains(text, "connection timed out") {
		t.Errorf("the kernel did not end the connection:\n%s", text)
	}
	noticed := time.Now()
	nft("delete table ip partition")
	s.watch("services", "10")
	t.Logf("noticed in %v, back in %v", noticed.Sub(start), time.Since(noticed))
}
