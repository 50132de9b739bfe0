package model

import (
	"bytes"
	"strings"
)

// Any Service may be given a [SplitAnnotation] at any time, so the proxy keeps the name of every pod. As strings
// those would add a sixth to its memory. But the pods of a workload differ only in their last five characters. So an
// endpoint holds just that suffix, in bytes that would otherwise be padding. The rest of the name is its stem, and
// the slice holds that once for each run of endpoints that share it. For example:
//
//	pods       web-5d4f-abcde   web-5d4f-fghij   db-7c9b-klmno
//	suffixes   abcde            fghij            klmno
//	stems      ">web-5d4f-\n\n>db-7c9b-"

// PodSuffix is the end of a pod's name, filled up with zeros.
type PodSuffix [5]byte

// PodStems has a line for each endpoint of a slice, up to the last change of stem.
// The line is empty if the endpoint has the stem of the one before it.
type PodStems string

// stemMark starts a line that has a stem, even an empty one.
const stemMark = ">"

// SetPods stores the names of the endpoints' pods, which may be empty.
func (s *EndpointSlice) SetPods(names []string) {
	var stems []byte
	previous, lines := "", 0
	for i, name := range names {
		name, _, _ = strings.Cut(name, "\n") // no pod has such a name, but a slice may claim so
		stem := name[:max(len(name)-len(PodSuffix{}), 0)]
		copy(s.Endpoints[i].PodSuffix[:], name[len(stem):])
		if stem == previous {
			continue
		}
		for ; lines < i; lines++ {
			stems = append(stems, '\n')
		}
		stems = append(append(stems, stemMark...), stem...)
		previous = stem
	}
	s.PodStems = PodStems(stems)
}

// Pods returns what SetPods was given.
func (s *EndpointSlice) Pods() []string {
	names := make([]string, len(s.Endpoints))
	stem, rest := "", string(s.PodStems)
	for i := range names {
		var line string
		line, rest, _ = strings.Cut(rest, "\n")
		if next, changes := strings.CutPrefix(line, stemMark); changes {
			stem = next
		}
		names[i] = stem + string(bytes.TrimRight(s.Endpoints[i].PodSuffix[:], "\x00"))
	}
	return names
}
