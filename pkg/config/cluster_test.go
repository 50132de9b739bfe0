//go:build e2e

package config

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os/exec"
	"reflect"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/ktesting"

	"github.com/nftproxy/nftproxy/pkg/config/internal/recorder"
	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

func realClient(t testing.TB, o options.Client) *Client {
	c, err := NewClient(o)
	check(t, err)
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
		check(t, lab.Poll(2*time.Minute, func() error {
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
	check(t, err)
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

	e := NewEvents(realClient(t, options.Client{Kubeconfig: c.Kubeconfig}), "node-1")
	background(t, e.Run)
	e.Starting("node-1")
	e.Warn(model.Name{Namespace: "default", Name: "kubernetes"}, "", model.Problem{Reason: "Trouble", Message: "some words"})
	eventually(t, "kubectl shows both events", func() bool {
		return strings.Contains(c.Kubectl("describe", "node", "node-1"), "Starting nftproxy") &&
			strings.Contains(c.Kubectl("events", "--for=service/kubernetes"), "some words")
	})

	r.epoch.Add(1)
	s := labService(1, 1)
	c.Apply(s.Objects()...)
	want("silence", s)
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
	eventually(t, "the watch is healthy", func() bool { return w.followers[0].lost.Load() == nil })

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
	s.next("services", "resourceVersion=10")
	t.Logf("noticed in %v, back in %v", noticed.Sub(start), time.Since(noticed))
}

// BenchmarkList compares listing with only downloading the same lists.
func BenchmarkList(b *testing.B) {
	for _, size := range [][2]int{{10000, 2}, {5000, 50}} {
		b.Run(fmt.Sprintf("%dx%d", size[0], size[1]), func(b *testing.B) {
			c := cluster.New(b)
			var objects []lab.Object
			for i := range size[0] {
				objects = append(objects, labService(i, size[1]).Objects()...)
			}
			c.Seed(objects...)
			c.StartAPIServer()
			client := realClient(b, options.Client{Kubeconfig: c.Kubeconfig})
			check(b, lab.Poll(time.Minute, func() error { return List(b.Context(), client, "node-1", recorder.New()) }))
			b.Run("download", func(b *testing.B) { benchmarkDownload(b, client) })
			b.Run("list", func(b *testing.B) { benchmarkList(b, client) })
		})
	}
}

// reportCPU is for a deferred call: it reports the processor time used from now on.
func reportCPU(b *testing.B) func() {
	used := func() float64 {
		var usage syscall.Rusage
		check(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return float64(usage.Utime.Nano()+usage.Stime.Nano()) / 1e6
	}
	start := used()
	return func() { b.ReportMetric((used()-start)/float64(b.N), "cpu-ms/op") }
}

func benchmarkDownload(b *testing.B, client *Client) {
	h := recorder.New()
	defer reportCPU(b)()
	for b.Loop() {
		results := make(chan error)
		for _, r := range []resource{services(h), endpointSlices(h)} {
			go func() {
				a, err := newMirror(client, r, h, defaultTiming).get(b.Context(), map[string][]string{}, time.Minute)
				if err == nil {
					defer a.close()
					_, err = io.Copy(io.Discard, a)
				}
				results <- err
			}()
		}
		check(b, <-results)
		check(b, <-results)
	}
}

func benchmarkList(b *testing.B, client *Client) {
	heap := func() float64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC() // for what sync.Pools hold
		runtime.ReadMemStats(&stats)
		return float64(stats.HeapAlloc) / (1 << 20)
	}
	before := heap()
	var h *recorder.Recorder
	b.ReportAllocs()
	defer reportCPU(b)()
	for b.Loop() {
		h = recorder.New()
		check(b, List(b.Context(), client, "node-1", h))
	}
	h.Take()
	b.ReportMetric(heap()-before, "MiB-kept")
	runtime.KeepAlive(h)
}
