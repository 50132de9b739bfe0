package plan

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// percents gives "1:25 2:75", where the first number ends the address.
func percents(pool Backends) string {
	var list []string
	for i, share := range pool.Shares() {
		list = append(list, fmt.Sprintf("%d:%.3g", pool[i].Addr.As4()[3], 100*share))
	}
	return strings.Join(list, " ")
}

func TestSplit(t *testing.T) {
	canary, next := model.Share{Prefix: "web-canary-", Percent: 5}, model.Share{Prefix: "web-next-", Percent: 15}
	for _, c := range []struct {
		name      string
		split     []model.Share
		endpoints []string
		want      string
	}{
		{"one canary", []model.Share{canary}, []string{"1 pod=web-a", "2 pod=web-canary-a"}, "1:95 2:5"},
		{"two share it", []model.Share{canary}, []string{"1", "2 pod=web-canary-a", "3 pod=web-canary-b"}, "1:95 2:2.5 3:2.5"},
		{"two groups", []model.Share{canary, next}, []string{"1", "2 pod=web-canary-a", "3 pod=web-next-a"}, "1:80 2:5 3:15"},
		{"no canary is ready", []model.Share{canary}, []string{"1", "2 pod=web-canary-a unready", "3"}, "1:50 3:50"},
		{"no others", []model.Share{canary, next}, []string{"2 pod=web-canary-a", "3 pod=web-next-a"}, "2:25 3:75"},
		{"the longest prefix wins", []model.Share{{Prefix: "web-", Percent: 45}, canary}, []string{"1", "2 pod=web-canary-a", "3 pod=web-a"}, "1:50 2:5 3:45"},
		{"all to the canary", []model.Share{{Prefix: "b", Percent: 100}}, []string{"1 pod=a", "2 pod=b"}, "2:100"},
		{"all to a missing canary", []model.Share{{Prefix: "b", Percent: 100}}, []string{"1 pod=a", "2 pod=a"}, "1:50 2:50"},
		{"an ended pod's address is reused", []model.Share{canary}, []string{"1 pod=web-canary-a unready", "1 pod=web-b", "2"}, "1:50 2:50"},
	} {
		svc := service()
		svc.Split = c.split
		if got := percents(Build(Input{Service: svc, Slices: []*model.EndpointSlice{slice("a", c.endpoints...)}, Node: here}).Ports[0].Cluster); got != c.want {
			t.Errorf("%s: %s, want %s", c.name, got, c.want)
		}
	}
}

func TestWeightZeroDrainsUnlessNothingElseIsLeft(t *testing.T) {
	for _, c := range []struct {
		name, drained, other, cluster, local string
		localReady                           int32
	}{
		{"beside a ready one", "1 local", "2 local", "2", "2", 1},
		{"alone on the node", "1 local", "2", "2", "1", 0},
		{"beside an unready one", "1 local", "2 unready", "1", "1", 1},
		{"beside a terminating one", "1 local", "2 draining", "1", "1", 1},
		{"alone in the zone", "1 zone=east", "2 zone=west", "2", "", 0},
	} {
		drained := slice("a", c.drained)
		drained.Drained = true
		p := Build(Input{Service: service(), Slices: []*model.EndpointSlice{drained, slice("b", c.other)}, Node: here})
		port := p.Ports[0]
		if numbers(port.Cluster) != c.cluster || numbers(port.Local) != c.local || p.LocalReady[model.IPv4] != c.localReady {
			t.Errorf("%s: pools %q and %q, with %d ready here", c.name, numbers(port.Cluster), numbers(port.Local), p.LocalReady[model.IPv4])
		}
		if !strings.HasPrefix(numbers(port.Serving), "1") {
			t.Errorf("%s: its flows may not stay", c.name)
		}
	}
}

func TestARampAtMostDoublesAShare(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		svc, warming := service(), map[netip.Addr]uint8{}
		svc.Split = rapid.SampledFrom([][]model.Share{nil, {{Prefix: "b", Percent: 10}}}).Draw(t, "split")
		in := Input{Service: svc, Node: here}
		for n := range rapid.IntRange(1, 12).Draw(t, "pods") {
			s := slice(fmt.Sprint(n), fmt.Sprint(n+1, " pod=", rapid.SampledFrom([]string{"a", "b"}).Draw(t, "pod")))
			s.Weight = rapid.SampledFrom([]uint8{0, 0, 7}).Draw(t, "weight")
			warming[s.Endpoints[0].Addr] = rapid.Uint8Range(1, RampSteps).Draw(t, "step")
			in.Slices = append(in.Slices, s)
		}
		warm := Build(in).Ports[0].Cluster.Shares()
		in.Observed.Warming = warming
		for i, share := range Build(in).Ports[0].Cluster.Shares() {
			if share <= 0 || share > 2.0001*warm[i] {
				t.Fatalf("pod %d has a share of %v, and %v without ramps", i+1, share, warm[i])
			}
		}
	})
}
