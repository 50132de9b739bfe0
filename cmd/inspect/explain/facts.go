package explain

import (
	"cmp"
	"regexp"

	"github.com/nftproxy/nftproxy/cmd/inspect/probe"
	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
)

// podPlace matches the node's name in the output of [screen.Endpoint], so that Facts can remove it. Before the plugin
// compares messages, it replaces each node's own name with NODE. For a faulty pod on n2, n1 would then say "(web-0 on
// n2)" and n2 would say "(web-0 on NODE)", and the two would seem to disagree.
var podPlace = regexp.MustCompile(`\bon [a-z0-9.-]+\)`)

// Facts returns what the plugin compares between nodes: verdicts, findings, outcomes and the known endpoints. It leaves
// out which endpoints a node uses, since topology hints and Local policies make that differ between healthy nodes.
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
