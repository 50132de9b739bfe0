package gone

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/segment"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// endFlowsOfTheGone deletes all stranded flows of the pods that are gone, in one pass over conntrack for each family.
func (w *Worker) endFlowsOfTheGone(ctx context.Context) error {
	gone := map[netip.Addr]int{} // with the number of flows ended
	var families model.PerFamily[bool]
	for _, f := range w.flows {
		if pod := f.Target.Addr(); w.silences[pod].provesGone(f) {
			gone[pod] = 0
			families[model.FamilyOf(pod)] = true
		}
	}
	if len(gone) == 0 {
		return nil
	}
	w.rules.CatchUp() // a commit that is under way may be putting a pod back in its Service
	for _, family := range model.FamiliesIn(families) {
		err := w.table.Dump(serviceFlows(family), func(f conntrack.Flow) error {
			if _, isGone := gone[f.Target.Addr()]; !isGone {
				return ctx.Err()
			}
			ended, err := w.end(f)
			if ended {
				gone[f.Target.Addr()]++
			}
			return errors.Join(err, ctx.Err())
		})
		if err != nil {
			return err
		}
	}
	for pod, count := range gone {
		klog.InfoS("Ended connections to an endpoint that has left, and answers nobody", "endpoint", pod, "connections", count)
	}
	w.flows = slices.DeleteFunc(w.flows, func(f *watched) bool {
		_, isGone := gone[f.Target.Addr()]
		return isGone
	})
	return nil
}

// end deletes a flow and prompts its client, unless the pod still serves that flow's Service.
func (w *Worker) end(f conntrack.Flow) (ended bool, err error) {
	rules := stranded(f, w.rules)
	if rules == nil {
		return false, nil
	}
	switch err := w.table.Delete(f); {
	case errors.Is(err, conntrack.ErrGone):
		return false, nil
	case err != nil:
		return false, err
	}
	// The client may be idle, or its retransmissions two minutes apart. It answers this SYN at once with an ACK, as
	// a pod does in [prober.probeInside], and that ACK draws the reset. The ACK flag keeps conntrack from making an entry.
	w.toClients.Send(segment.Segment{From: f.Destination, To: f.Source, Flags: segment.SYN | segment.ACK})
	w.metrics.CountReset()
	if rules.Counts(model.Forwarded) {
		w.metrics.CountServiceReset(rules.Service(), rules.PortLabel())
	}
	return true, nil
}
