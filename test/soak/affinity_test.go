//go:build soak

package soak

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

func TestAFullAffinityTableStopsNoTraffic(t *testing.T) {
	s := newSite(t)
	sticky := lab.Service{Name: "sticky", ClusterIP: lab.ClusterIP(1).Only(lab.IPv4), AffinitySeconds: 3600, Endpoints: lab.Endpoints(s.a, s.b)}
	s.files.Apply(sticky.Objects()...)
	proxy := startProxy(s.node, s.flags...)
	proxy.Kill()
	capacity := s.fillRecords(s.a)
	proxy.Relaunch()
	proxy.AwaitReady()

	// A start-up reads every record, which takes seconds and must hold up nothing.
	s.node.Run(lab.Tool(t, "nft"), "flush chain ip kube-proxy nat-prerouting")
	if took := s.change(); took > time.Second {
		t.Errorf("a repair took %v", took)
	}

	reached := func() map[string]bool {
		pods := map[string]bool{}
		for range 40 {
			o := s.client.Send(lab.Probe{To: sticky.ClusterIP.At(lab.IPv4, port), Timeout: lab.Patience})
			lab.Must(t, o.Want(lab.Answered))
			pods[o.Pod] = true
		}
		return pods
	}
	if pods := reached(); len(pods) != 2 {
		t.Fatalf("the client sticks to %v, so the table is not full", pods)
	}

	// The records go with their endpoint, which makes room.
	sticky.Endpoints = lab.Endpoints(s.b, s.node.AddPod("c"))
	s.files.Apply(sticky.Slices()...)
	began := time.Now()
	lab.Eventually(t, "the client to stick", func() error {
		if pods := reached(); len(pods) != 1 || pods["a"] {
			time.Sleep(100 * time.Millisecond) // each try leaves flows in the table
			return fmt.Errorf("it reaches %v", pods)
		}
		return nil
	})
	t.Logf("a table of %d records had room %v after their endpoint went", capacity, time.Since(began).Round(time.Millisecond))
}

// fillRecords fills the one affinity map with clients of a pod, and returns how many it took.
func (s *site) fillRecords(pod *lab.Pod) int {
	nft := lab.Tool(s, "nft")
	found := regexp.MustCompile(`map (clients\.\S+) \{[^}]*size (\d+)`).FindStringSubmatch(s.node.Run(nft, "--terse", "list", "ruleset"))
	if found == nil {
		s.Fatal("there is no affinity map with a size")
	}
	capacity, err := strconv.Atoi(found[2])
	lab.Must(s.T, err)

	var script strings.Builder
	fmt.Fprintf(&script, "add element ip kube-proxy %s {\n", found[1])
	for i := range capacity {
		fmt.Fprintf(&script, "%s timeout 1h : %s,\n", crowdEndpoint(i).IP[lab.IPv4], pod.IP[lab.IPv4])
	}
	path := s.TempDir() + "/fill.nft"
	lab.Must(s.T, os.WriteFile(path, []byte(script.String()+"}\n"), 0o600))
	s.node.Run(nft, "-f", path)
	return capacity
}
