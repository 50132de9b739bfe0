package deadnodes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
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
		if len(samples) > 0 {
			next = time.Now()
		}
		if err = errors.Join(err, w.suspectUnanswered(samples)); err != nil {
			klog.V(2).InfoS("Cannot read the samples of new connections", "family", family, "err", err)
		}
	}
	return patience, next
}

// suspectUnanswered goes by each endpoint's latest sample that has had time for an answer.
func (w *Worker) suspectUnanswered(samples []nft.Sample) error {
	slices.SortFunc(samples, func(a, b nft.Sample) int { return cmp.Compare(a.Left, b.Left) })
	unanswered := map[netip.Addr]bool{}
	for _, s := range samples {
		if ruleset.SampledTimeout-s.Left < patience {
			break
		}
		flow, err := w.flows.Find(s.Client, s.Frontend)
		if err == nil {
			unanswered[flow.Target.Addr()] = flow.State == conntrack.Unanswered
		} else if !errors.Is(err, conntrack.ErrGone) {
			return err
		}
	}
	maps.DeleteFunc(unanswered, func(_ netip.Addr, is bool) bool { return !is })
	if len(unanswered) > 0 {
		w.inspect(func(*ledger, time.Time) { maps.Copy(w.suspects, unanswered) })
		w.triage.Wake()
	}
	return nil
}
