package nft

import (
	"testing"

	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// loadWith loads all, calls midway once some elements are in, and counts the attempts.
func (r *rig) loadWith(midway func()) (attempts int) {
	step := r.state.Prepare()
	r.must(r.Load(func(yield func(*rule.Delta) bool) {
		attempts++
		parts := 0
		for part := range step.Everything() {
			parts++
			if attempts == 1 && parts == 4 {
				midway()
			}
			if !yield(part) {
				return
			}
		}
	}, func() {}))
	step.Finish()
	return attempts
}

func TestAWriteThatMutingHidesIsMadeGood(t *testing.T) {
	for command, wantAttempts := range map[string]int{
		"list tables":                        1,
		"flush map ip kube-proxy backends.1": 2,
		"flush ruleset":                      2,
	} {
		t.Run(command, func(t *testing.T) {
			r := newRig(t)
			for n := range 10 {
				r.put(n, 500, 0)
			}
			for n := range r.notices(1<<20, func() {
				if attempts := r.loadWith(func() { r.nft(command) }); attempts != wantAttempts {
					t.Errorf("the load took %d attempts, want %d", attempts, wantAttempts)
				}
				r.nft("add table ip filter")
			}) {
				if want := (Notice{IPTables: true, Process: "nft"}); n != want {
					t.Errorf("the first notice is %+v, want %+v", n, want)
				}
				break
			}
			if n := r.missing(0); n != 0 {
				t.Errorf("%d elements are missing", n)
			}
		})
	}
}
