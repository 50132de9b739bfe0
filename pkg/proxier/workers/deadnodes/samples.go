package deadnodes

import (
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// patience is how long an endpoint may take to answer. Conntrack remembers the
// attempt even if the client gives up, or a router's ICMP error ends it.
const patience = 200 * time.Millisecond

// awaitSamples calls wake whenever the rules say that there are samples, until ctx ends.
func awaitSamples(ctx context.Context, wake func()) error {
	var socket netfilter.Socket
	defer socket.Close()
	if err := socket.BindLog(ruleset.SampleLogGroup, 1); err != nil {
		return fmt.Errorf("listen to NFLOG group %d, which needs the module nfnetlink_log and no other listener: %w",
			ruleset.SampleLogGroup, err)
	}
	return socket.Listen(ctx, func(netfilter.Message) { wake() }, wake)
}

// readSamples runs again for as long as there are any.
func (w *Worker) readSamples(context.Context) (rest time.Duration, next time.Time) {
	for _, family := range model.Families {
		samples, err := w.reader.Samples(w.Table(), family, ruleset.Sampled)
		for _, s := range samples {
			next = time.Now()
			if ruleset.SampledTimeout-s.Left < patience {
				continue
			}
			switch flow, failure := w.flows.Find(s.Client, s.Frontend); {
			case failure == nil && flow.State == conntrack.Unanswered:
				w.inspect(func(*ledger, time.Time) { w.suspects[flow.Target.Addr()] = true })
				w.triage.Wake()
			case failure != nil && !errors.Is(failure, conntrack.ErrGone):
				err = failure
			}
		}
		if err != nil {
			klog.V(2).InfoS("Cannot read the samples of new connections", "family", family, "err", err)
		}
	}
	return patience, next
}
