package deadnodes

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
)

const (
	// With 30% of packets lost each way, all of suspectSYNs fail twice in 100,000 checks.
	suspectSYNs, witnessSYNs = 16, 4
	// headStart spares the witnesses and the API server if the suspect answers promptly.
	headStart = 50 * time.Millisecond

	// A dead node is probed anew every returnPeriod, and the kernel repeats each
	// SYN after a second. So it is back within about a second of its return.
	returnPeriod = 2 * time.Second
)

var (
	errNoAddress = errors.New("the Node is missing, or has no address")
	errMoved     = errors.New("the Node's addresses have changed")
)

// check is one look at a suspected node.
type check struct {
	node      string
	endpoint  netip.Addr // which raised the suspicion
	witnesses []string
	window    time.Duration
}

// judge checks a node and, if it is dead, stays with it until it is back in use.
func (w *Worker) judge(ctx context.Context, c check) {
	addrs, err := w.directory.lookUp(ctx, c.node)
	var e evidence
	if err == nil {
		e, err = w.gather(ctx, c, addrs)
	}
	found := e.finding()
	if err != nil {
		found = unknown
	}
	if ctx.Err() != nil {
		return
	}
	klog.V(2).InfoS("Checked a suspected node", "node", c.node, "endpoint", c.endpoint, "result", found, "err", err)
	w.Metrics.NodesChecked(found.String(), 1)
	if found != dead {
		w.conclude(c.node, found, e.roundTrip, "")
		return
	}

	w.conclude(c.node, dead, 0, fmt.Sprintf(
		"endpoint %s left a client waiting, and the node did not answer at %v within %v, while %d of %d control probes worked",
		c.endpoint, addrs, c.window, e.witnesses-e.silentWitnesses, e.witnesses))
	roundTrip, err := awaitReturn(ctx, addrs)
	switch {
	case ctx.Err() != nil:
	case err == nil:
		w.conclude(c.node, alive, roundTrip, "it answers again")
	default:
		w.conclude(c.node, unknown, 0, fmt.Sprintf("after %v, the readiness of its pods is up to date", maxAside))
	}
}

// gather probes the suspect. Unless that answers at once, it also probes the
// witnesses, and makes sure of the suspect's addresses.
func (w *Worker) gather(ctx context.Context, c check, addrs []netip.Addr) (evidence, error) {
	if len(addrs) == 0 {
		return evidence{}, errNoAddress
	}
	began := time.Now()
	ctx, cancel := context.WithCancel(ctx)
	var others errgroup.Group
	defer others.Wait() //nolint:errcheck // what they found matters only if the suspect is silent
	defer cancel()
	later := func(f func() error) {
		others.Go(func() error {
			if err := runner.Sleep(ctx, headStart); err != nil {
				return err
			}
			return f()
		})
	}

	answers := make([]error, len(c.witnesses))
	for i, witness := range c.witnesses {
		later(func() error {
			answers[i] = w.askWitness(ctx, witness, c.window)
			return nil
		})
	}
	later(func() error { return w.confirmAddresses(ctx, c, addrs) })

	roundTrip, err := probe(ctx, addrs, suspectSYNs, c.window)
	if !errors.Is(err, errSilent) {
		return evidence{answered: err == nil, roundTrip: roundTrip}, err
	}
	if err := others.Wait(); err != nil {
		return evidence{}, err
	}
	e := countWitnesses(answers)
	e.replied, err = w.anyReplied(c.node, began)
	return e, err
}

// countWitnesses leaves out those that could not be probed.
func countWitnesses(answers []error) (e evidence) {
	for _, answer := range answers {
		if errors.Is(answer, errSilent) {
			e.silentWitnesses++
			e.witnesses++
		} else if answer == nil {
			e.witnesses++
		}
	}
	return e
}

func (w *Worker) askWitness(ctx context.Context, node string, window time.Duration) error {
	fetching, cancel := context.WithTimeout(ctx, window)
	defer cancel()
	addrs, _ := w.directory.lookUp(fetching, node)
	if len(addrs) == 0 {
		return errNoAddress
	}
	_, err := probe(ctx, addrs, witnessSYNs, window)
	return err
}

// confirmAddresses passes if the API server does not answer: it may be on the dead node.
func (w *Worker) confirmAddresses(ctx context.Context, c check, addrs []netip.Addr) error {
	ctx, cancel := context.WithTimeout(ctx, c.window-headStart)
	defer cancel()
	fresh, err := w.directory.refresh(ctx, c.node)
	if err == nil && !slices.Equal(fresh, addrs) {
		return errMoved
	}
	return nil
}

func (w *Worker) anyReplied(node string, since time.Time) (bool, error) {
	for e := range w.Endpoints {
		if e.Node != node {
			continue
		}
		replied, err := w.answeredWithin(e.Addr, time.Since(since))
		if replied || err != nil {
			return replied, err
		}
	}
	return false, nil
}

// awaitReturn fails if the node stays silent for maxAside.
func awaitReturn(ctx context.Context, addrs []netip.Addr) (roundTrip time.Duration, err error) {
	err = wait.PollUntilContextTimeout(ctx, returnPeriod/4, maxAside, true, func(ctx context.Context) (bool, error) {
		_, err := probe(ctx, addrs, 1, returnPeriod)
		if err == nil {
			// That answer may have been to a repeated SYN, so only the next tells the distance.
			roundTrip, err = probe(ctx, addrs, witnessSYNs, returnPeriod)
		}
		return err == nil, nil
	})
	return roundTrip, err
}
