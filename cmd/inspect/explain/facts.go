package explain

import (
	"cmp"
	"regexp"

	"github.com/nftproxy/nftproxy/cmd/inspect/probe"
	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
)

// podPlace matches the node in [screen.Endpoint]. The plugin blanks each node's own name
// in its messages, so nodes that fault the same pod would not agree with that pod's node.
var podPlace = regexp.MustCompile(`\bon [a-z0-9.-]+\)`)

// Facts holds verdicts, outcomes and the endpoints that the node knows of. Which of
// those it uses follows from its zone and its own pods.
func (r *Report) Facts() (f screen.Facts) {
	if u := r.Unserved; u != nil {
		f.AddMessage(u.Outcome, u.Reason)
	}
	for _, s := range r.Services {
		f.Add(s.Name, s.Verdict)
		f.AddMessage(s.Name, s.Intercepted)
		if s.Verdict != OK {
			f.AddMessage(s.Name, podPlace.ReplaceAllString(s.Summary, ""))
		}
		for _, finding := range s.Findings {
			f.AddMessage(s.Name, podPlace.ReplaceAllString(finding.Seen, ""))
		}
		for _, p := range s.Problems {
			f.Add(s.Name, p.Reason)
		}
		for _, a := range s.Addresses {
			for _, path := range a.Paths {
				f.Add(s.Name, a, path.From, path.Outcome)
			}
		}
		for _, t := range s.Traffic {
			if t.Listed || t.Silent {
				f.Add(s.Name, t.Address, t.Silent, cmp.Or(t.Probe, probe.Answered))
			}
		}
	}
	return f
}
