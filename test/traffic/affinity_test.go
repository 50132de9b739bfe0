package traffic

import (
	"maps"
	"strings"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

func TestANewAffinityTimeoutAppliesToOldClients(t *testing.T) {
	r := lab.NewRig(t)
	const short = 3 * time.Second
	lengthened, shortened := lab.NewService(1, r.A, r.B), lab.NewService(2, r.A, r.B)
	lengthened.AffinitySeconds, shortened.AffinitySeconds = 20, 600
	r.Apply(lengthened, shortened)
	r.Start()
	kept, lost := r.Choices(lengthened), r.Choices(shortened)

	lengthened.AffinitySeconds, shortened.AffinitySeconds = 600, int32(short.Seconds())
	r.Apply(lengthened, shortened)
	r.AwaitAffinityTimeout(lengthened)
	if listing := r.Node.NFT("list ruleset"); strings.Count(listing, "timeout 10m expires 9m") != len(kept) {
		t.Errorf("not all %d records have been given the longer time:\n%s", len(kept), listing)
	}
	lab.Eventually(t, "the records to expire", func() error {
		return r.AffinityRecords(shortened).Want(nil)
	})
	r.WantChoices("with a longer timeout", kept, lengthened)
	if maps.Equal(lost, r.Choices(shortened)) {
		t.Error("no client moved after the shorter timeout")
	}
}
