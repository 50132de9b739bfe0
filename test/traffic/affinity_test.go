package traffic

import (
	"fmt"
	"maps"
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
	if records := r.AffinityRecords(lengthened); len(records) != len(kept) {
		t.Errorf("%d of %d records are left", len(records), len(kept))
	}
	lab.Eventually(t, "the records to expire", func() error {
		if left := r.AffinityRecords(shortened); len(left) > 0 {
			return fmt.Errorf("they have %v left", left)
		}
		return nil
	})
	r.WantChoices("with a longer timeout", kept, lengthened)
	if maps.Equal(lost, r.Choices(shortened)) {
		t.Error("no client moved after the shorter timeout")
	}
}
