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

// patience is how long an endpoint may take to answer before its node is suspected. The conntrack entry
// stays unanswered even if the client gives up sooner, or gets an ICMP error from a router.
const patience = 200 * time.Millisecond

// clockTick is the longest jiffy. The kernel gives the age of a sample only to the nearest one.
const clockTick = 10 * time.Millisecond

// attempt is a TCP connection or a DNS query, with what it takes to find its conntrack entry.
type attempt struct {
	client   netip.AddrPort
	frontend model.Frontend
}

// complaint says that an endpoint has left clients waiting.
type complaint struct {
	attempt
	regular bool // the attempt's client is one of the [regulars]
	sticky  bool // one of the clients came through a Service with session affinity
}

// complaints holds one for each endpoint.
type complaints map[netip.Addr]complaint

// add merges a complaint with any earlier one. The attempt of a regular client is kept, as it is the stronger evidence.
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

// readSamples is the sampler task. It asks to run again for as long as the set has samples. A sample stays there
// for several runs, and is looked up only in the first run after it has reached the age of patience.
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
		// The connection was refused, which is an answer. The kernel deletes an entry whose only reply is a reset: see
		// nf_conntrack_tcp_packet in https://github.com/torvalds/linux/blob/master/net/netfilter/nf_conntrack_proto_tcp.c.
		return nil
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
	c := complaint{
		attempt: attempt{s.Client, s.Frontend},
		regular: w.regulars.take(v),
		sticky:  rules != nil && rules.Affinity() > 0,
	}
	w.inspect(func(*ledger, time.Time) { w.complaints.add(flow.Target.Addr(), c) })
	w.triage.Wake()
	return nil
}
