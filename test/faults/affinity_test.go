package faults

import (
	"maps"
	"strings"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

func TestANewAffinityTimeoutAppliesToOldClients(t *testing.T) {
	r := newRig(t)
	const short = 3 * time.Second
	lengthened, shortened := service(1, r.a, r.b), service(2, r.a, r.b)
	lengthened.AffinitySeconds, shortened.AffinitySeconds = 20, 600
	r.apply(lengthened, shortened)
	r.start()
	kept, lost := r.choices(lengthened), r.choices(shortened)

	lengthened.AffinitySeconds, shortened.AffinitySeconds = 600, int32(short.Seconds())
	r.apply(lengthened, shortened)
	r.awaitRecords(lengthened)
	if listing := r.nft("list ruleset"); strings.Count(listing, "timeout 10m expires 9m") != len(kept) {
		t.Errorf("not all %d records have been given the longer time:\n%s", len(kept), listing)
	}
	lab.Eventually(t, "the records to expire", func() error {
		return r.node.Ruleset().Matching(shortened.Name + ".").Matching(`"expires"`).Want(nil)
	})
	r.wantChoices("with a longer timeout", kept, []lab.Service{lengthened})
	if maps.Equal(lost, r.choices(shortened)) {
		t.Error("no client moved after the shorter timeout")
	}
}
