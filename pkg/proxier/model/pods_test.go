package model

import (
	"slices"
	"testing"
	"unsafe"

	"pgregory.net/rapid"
)

func TestPodNamesComeBack(t *testing.T) {
	name := rapid.StringMatching(`(|web-|web-canary-7d9c8-|>)[a-z0-9]{0,6}`)
	rapid.Check(t, func(t *rapid.T) {
		names := rapid.SliceOf(name).Draw(t, "names")
		s := &EndpointSlice{Endpoints: make([]Endpoint, len(names))}
		s.SetPods(names)
		if got := s.Pods(); !slices.Equal(got, names) {
			t.Fatalf("got %q", got)
		}
	})
}

func TestThePodsOfADeploymentCostOneStem(t *testing.T) {
	s := &EndpointSlice{Endpoints: make([]Endpoint, 3)}
	s.SetPods([]string{"web-7d9c8-abcde", "web-7d9c8-fghij", "web-7d9c8-klmno"})
	if s.PodStems != ">web-7d9c8-" {
		t.Errorf("the stems are %q", s.PodStems)
	}
	var e Endpoint
	if word := unsafe.Alignof(e); word == 8 && unsafe.Sizeof(e)-unsafe.Offsetof(e.PodSuffix) >= word {
		t.Error("the suffix makes every endpoint larger")
	}
}
