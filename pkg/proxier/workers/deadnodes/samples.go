package deadnodes

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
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

// clockTick is the longest step of the kernel's clock.
const clockTick = 10 * time.Millisecond

// attempt is a connection or a query, as conntrack can find it again.
type attempt struct {
	client   netip.AddrPort
	frontend model.Frontend
}

// complaint says that an endpoint has left clients waiting.
type complaint struct {
	attempt
	regular bool // the attempt is that of one of the [regulars]
	sticky  bool // some client is bound to the endpoint by session affinity
}

// complaints holds one for each endpoint.
type complaints map[netip.Addr]complaint

func (all complaints) add(endpoint netip.Addr, c complaint) {
	earlier := all[endpoint]
	if earlier.regular && !c.regular {
		c.attempt, c.regular = earlier.attempt, true
	}
	c.sticky = c.sticky || earlier.sticky
	all[endpoint] = c
}

// suspicion is a complaint whose endpoint has been found in a Service.
type suspicion struct {
	endpoint
	complaint
}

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

// readSamples runs again for as long as there are any. It looks at each once, when
// that has had time for an answer.
func (w *Worker) readSamples(context.Context) (rest time.Duration, next time.Time) {
	now := time.Now()
	oldest := patience + now.Sub(w.sampled) + clockTick
	w.sampled = now
	for _, family := range model.Families {
		samples, err := w.reader.Samples(w.Table(), family, ruleset.Sampled)
		for _, s := range samples {
			next = now
			if age := ruleset.SampledTimeout - s.Left; age >= patience && age <= oldest {
				err = errors.Join(err, w.suspectIfUnanswered(s))
			}
		}
		if err != nil {
			klog.V(2).InfoS("Cannot read the samples of new connections", "family", family, "err", err)
		}
	}
	return patience / 2, next
}

func (w *Worker) suspectIfUnanswered(s nft.Sample) error {
	flow, err := w.flows.Find(s.Client, s.Frontend)
	if errors.Is(err, conntrack.ErrGone) {
		return nil // it was refused, which is an answer
	}
	if err != nil {
		return err
	}
	v := visit{s.Client.Addr(), flow.Target, flow.Protocol}
	if flow.State != conntrack.Unanswered {
		w.regulars.add(v)
		return nil
	}
	rules := w.Match(s.Frontend)
	c := complaint{attempt{s.Client, s.Frontend}, w.regulars.take(v), rules != nil && rules.Affinity() > 0}
	w.inspect(func(*ledger, time.Time) { w.complaints.add(flow.Target.Addr(), c) })
	w.triage.Wake()
	return nil
}
