//go:build soak

package soak

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

const (
	port = 80
	mib  = 1 << 20
)

// startProxy runs nftproxy so that measure can have it collect its garbage.
func startProxy(n *lab.Node, flags ...string) *lab.Proxy {
	return n.StartProxy(lab.NFTProxy, append(flags, "--cluster-cidr="+lab.ClusterCIDR.String(), "--profiling")...)
}

func awaitMetric(t *testing.T, p *lab.Proxy, name string, want int) {
	t.Helper()
	lab.Eventually(t, name, func() error {
		if got := p.Metrics().Sum(name); got != float64(want) {
			return fmt.Errorf("%v, want %d", got, want)
		}
		return nil
	})
}

// footprint is what a proxy holds on to.
type footprint struct {
	heap, goroutines, descriptors, series, kernelObjects int
}

func (f footprint) String() string {
	return fmt.Sprintf("heap %.2f MiB, %d goroutines, %d descriptors, %d metric series, %d kernel objects",
		float64(f.heap)/mib, f.goroutines, f.descriptors, f.series, f.kernelObjects)
}

// measure leaves out the kernel's objects, which are slow to list.
func measure(t *testing.T, p *lab.Proxy) footprint {
	t.Helper()
	// This gives the heap right after a collection. The metric would include the
	// garbage of making the profile, which grows with the age of the process.
	var heap int
	for range 2 { // the second empties sync.Pools
		profile, err := p.Node.Get(lab.MetricsURL + "/debug/pprof/heap?gc=1&debug=1")
		lab.Must(t, err)
		heap = numberAfter(t, profile.Body, "# HeapAlloc =")
	}
	m := p.Metrics()
	// The client's series grow with the status codes that it has met.
	series := 0
	for name := range m {
		if !strings.HasPrefix(name, "rest_client_") {
			series++
		}
	}
	return footprint{
		heap: heap, goroutines: int(m.Sum("go_goroutines")), descriptors: int(m.Sum("process_open_fds")),
		series: series,
	}
}

// baseline takes the highest counts, as a watch may just be reconnecting.
func baseline(t *testing.T, p *lab.Proxy) footprint {
	t.Helper()
	return sample(t, p, slices.Max)
}

// sample measures for some seconds, since work such as a scan comes and goes.
func sample(t *testing.T, p *lab.Proxy, pick func([]int) int) footprint {
	t.Helper()
	var heap, goroutines, descriptors, series []int
	for range 8 {
		time.Sleep(500 * time.Millisecond)
		f := measure(t, p)
		heap, goroutines = append(heap, f.heap), append(goroutines, f.goroutines)
		descriptors, series = append(descriptors, f.descriptors), append(series, f.series)
	}
	// Packets write the elements that expire, so their number comes and goes with the traffic.
	objects := p.Node.Ruleset()
	lasting := len(objects) - len(objects.Matching(`"expires"`))
	return footprint{slices.Min(heap), pick(goroutines), pick(descriptors), pick(series), lasting}
}

// heapSlack covers what timers keep for a while, such as dead HTTP/2 connections.
const heapSlack = mib / 4

func wantNoLeak(t *testing.T, p *lab.Proxy, start footprint) {
	t.Helper()
	end := sample(t, p, slices.Min)
	t.Logf("%s at the start: %v", p.Node.Name, start)
	t.Logf("%s at the end:   %v", p.Node.Name, end)
	if end.heap > start.heap+heapSlack || end.goroutines > start.goroutines || end.descriptors > start.descriptors ||
		end.series > start.series || end.kernelObjects != start.kernelObjects {
		t.Errorf("%s has leaked", p.Node.Name)
	}
}

// peakMemory returns the most bytes that the proxy has had resident.
func peakMemory(t *testing.T, p *lab.Proxy) int {
	t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.Pid()))
	lab.Must(t, err)
	return numberAfter(t, string(status), "VmHWM:") << 10
}

func numberAfter(t *testing.T, text, label string) (n int) {
	t.Helper()
	_, rest, _ := strings.Cut(text, label)
	if _, err := fmt.Sscan(rest, &n); err != nil {
		t.Fatalf("no number after %q: %v", label, err)
	}
	return n
}
