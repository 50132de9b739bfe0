//go:build soak

package soak

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

func TestAFloodedServiceTakesNoAffinityFromOthers(t *testing.T) {
	s := newSite(t)
	sticky := lab.Service{Name: "sticky", ClusterIP: lab.ClusterIP(1).Only(lab.IPv4), AffinitySeconds: 3600, Endpoints: lab.Endpoints(s.a, s.b)}
	s.files.Apply(sticky.Objects()...)
	proxy := startProxy(s.node, s.flags...)
	proxy.Kill()
	s.fillRecords()
	proxy.Relaunch()
	proxy.AwaitReady()

	wantOnePod := func(not string) {
		pods := map[string]bool{}
		for range 40 {
			o := s.client.Send(lab.Probe{To: sticky.ClusterIP.At(lab.IPv4, port), Timeout: lab.Patience})
			lab.Must(t, o.Want(lab.Answered))
			pods[o.Pod] = true
		}
		if len(pods) != 1 || pods[not] {
			t.Errorf("the client reaches %v", pods)
		}
	}
	wantOnePod("")
	if !strings.Contains(s.node.NFT("list map ip nftproxy overflow-clients"), "expires") {
		t.Error("the client's record did not overflow, so the map was not full")
	}

	sticky.Endpoints = lab.Endpoints(s.b, s.node.AddPod("c"))
	s.files.Apply(sticky.Slices()...)
	s.change()
	wantOnePod("a")
}

// fillRecords fills the map of clients with those of some other Service.
func (s *site) fillRecords() {
	size := regexp.MustCompile(`size (\d+)`).FindStringSubmatch(s.node.NFT("list map ip nftproxy clients"))
	capacity, err := strconv.Atoi(size[1])
	lab.Must(s.T, err)
	var script strings.Builder
	for i := range capacity {
		fmt.Fprintf(&script, "%s . 1:1 timeout 1h : 2:2,\n", crowdEndpoint(i).IP[lab.IPv4])
	}
	s.node.NFT("add element ip nftproxy clients {\n" + script.String() + "}\n")
}
