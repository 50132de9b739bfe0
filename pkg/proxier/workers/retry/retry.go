// Package retry gives a TCP connection that one pod refuses to another.
//
// The kernel of a pod that has crashed or is exiting answers each SYN with a reset, until the pod has left
// its EndpointSlice. The pod has accepted nothing, so a second try is safe. The client makes that try itself,
// so traffic policies, masquerading and NetworkPolicies apply to it as to any connection.
//
// For example, a client dials 10.96.0.10:80 with a SYN of sequence number 1000, and pod A refuses it:
//
//  1. Conntrack deletes the connection's entry, as it does whenever the first reply is a reset. The rules
//     "hold" the reset: they drop it, and pass a copy to this worker through NFLOG.
//  2. The worker chooses pod B, and sends the rules an "instruction". That is a segment which a rule reads and
//     drops, after writing into a map that SYN 1000 to 10.96.0.10:80 goes to B. So a retry takes no commit.
//  3. The worker sends the client a "prompt": a segment from 10.96.0.10:80 that acknowledges a wrong number.
//     Linux then repeats its SYN at once: https://git.kernel.org/torvalds/c/9603d47bad46. Other clients
//     repeat it on their own timer.
//  4. The repeated SYN finds the choice in the map, and is translated to B. If B refuses too, the rules let
//     that reset pass, and log it so that the worker can count it.
//
// If no other endpoint is worth a try in step 2, the worker sends the client a reset itself. If the worker has
// not answered for a second, the rules let all resets pass until it does. So whatever fails here, the client
// gets the refusal that it would have had anyway.
//
// One goroutine, in [Worker.Run], reads the log and does steps 2 and 3. The sync loop calls [Worker.Apply],
// which takes back the choices of endpoints that have left. One mutex covers both.
//
// The rules' half is in ruleset/retry.go. ledger.go remembers who has refused, and chooses. frontends.go finds
// the address that a client dialled, and sender.go makes the segments.
package retry

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/segment"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
)

const (
	// bindPeriod is how often the worker tries to bind the NFLOG groups. A group takes only one
	// listener, and in an upgrade the old process may still have them.
	bindPeriod = time.Second
	// logBuffer is the size of the NFLOG socket's buffer. It has room for the burst of refusals that the rules allow.
	logBuffer = 4 << 20

	// ReasonRefusing is the reason of the event that tells a Service's owner of a pod whose refusals the retries hide.
	ReasonRefusing = "EndpointRefusing"
)

// Rules is the view of what is in the kernel.
type Rules interface {
	Host() ruleset.Host
	Services() []*ruleset.ServiceRules
	Match(model.Frontend) *ruleset.FrontendRules
}

// Worker implements [workers.Worker].
type Worker struct {
	rules   Rules
	metrics *metrics.Metrics
	warn    workers.Warn

	// mu is held from reading a pool until the choice is in the kernel and the ledger. Otherwise Apply
	// could miss a choice that was made from the pool as it was before its commit.
	mu        sync.Mutex
	sender    sender
	frontends frontendIndex
	ledger    ledger
	failure   error
}

// New returns a worker. It does not touch the kernel.
func New(rules Rules, m *metrics.Metrics, warn workers.Warn) *Worker {
	return &Worker{rules: rules, metrics: m, warn: warn, ledger: newLedger()}
}

// Apply implements [workers.Worker]. It takes back the choices of endpoints that have left.
//
// It must run before the conntrack worker looks for stale flows. Otherwise a client could repeat its SYN after
// that search, follow the choice to a pod that is gone, and hang there with a conntrack entry that nobody deletes.
func (w *Worker) Apply(c *workers.Commit) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.ledger.sweep(time.Now())
	mayBeOutdated := c.Full
	for _, change := range c.Changes {
		mayBeOutdated = mayBeOutdated || w.ledger.hasChoices(change.Name, time.Now())
		if change.New == nil && w.ledger.forget(change.Name) {
			w.metrics.ForgetRefusals(change.Name)
		}
	}
	if !mayBeOutdated {
		return // a flood of refusals must not slow the updates of other Services
	}
	for a, made := range w.ledger.retries {
		current := w.rules.Match(tcpFrontend(made.dialled))
		if current != made.rules && !stillInPool(current, made) {
			w.sender.revoke(a, made)
			delete(w.ledger.retries, a)
		}
	}
}

// stillInPool reports whether a chosen endpoint still takes new connections. r is nil if the frontend has gone.
func stillInPool(r *ruleset.FrontendRules, c choice) bool {
	if r == nil {
		return false
	}
	pool := r.Port.Backends(c.pool)
	i, found := pool.Index(c.endpoint)
	return found && pool[i].Weight > 0
}

// Run implements [workers.Worker].
func (w *Worker) Run(ctx context.Context) {
	toClients, err := segment.Open(ruleset.PromptPriority)
	if err != nil {
		w.setFailure(err)
		return
	}
	defer toClients.Close()
	toRules, err := segment.Open(ruleset.InstructionPriority)
	if err != nil {
		w.setFailure(err)
		return
	}
	defer toRules.Close()
	// This needs no lock, since Apply uses the sender only after listen has made a choice.
	w.sender = sender{toClients: toClients, toRules: toRules}
	for {
		err := w.listen(ctx)
		w.setFailure(err)
		if err == nil || runner.Sleep(ctx, bindPeriod) != nil {
			return
		}
	}
}

func (w *Worker) setFailure(err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if err != nil && w.failure == nil {
		klog.InfoS("Refused connections are not retried", "reason", err)
	}
	w.failure = err
}

// Failure says why refused connections are not retried, or is nil if they are.
func (w *Worker) Failure() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	settings := w.rules.Host().Settings
	loaded := settings.Families != (model.PerFamily[bool]{})
	if w.failure == nil && loaded && !settings.Retry {
		return errors.New("the kernel lacks a module that the log names")
	}
	return w.failure
}

// Refusing lists the endpoints that have lately refused connections.
func (w *Worker) Refusing() []Refusing {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.ledger.list(time.Now())
}

// listen handles the logged resets until ctx ends or the socket fails.
func (w *Worker) listen(ctx context.Context) error {
	var socket netfilter.Socket
	defer socket.Close()
	for _, group := range []uint16{ruleset.PassedLogGroup, ruleset.HeldLogGroup} {
		if err := socket.BindLog(group, ruleset.RefusalSnapLen); err != nil {
			return fmt.Errorf("listen to NFLOG group %d, which needs the module nfnetlink_log and no other listener: %w", group, err)
		}
	}
	socket.GrowReceiveBuffer(logBuffer)
	w.setFailure(nil)
	for _, family := range model.Families {
		w.sender.report(family) // the rules may have stopped holding resets while no daemon listened
	}
	// If the socket overflows, the clients concerned repeat their SYNs on their own timers, and are balanced anew.
	return socket.Listen(ctx, w.hear, func() {})
}

// hear handles one logged reset.
func (w *Worker) hear(m netfilter.Message) {
	group, mark, packet := m.Logged()
	reset, ok := segment.Parse(packet)
	if !ok {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	// A reset acknowledges the SYN's sequence number plus one.
	a := attempt{client: reset.To, sequence: reset.Ack - 1}
	if group == ruleset.PassedLogGroup {
		w.passed(a, reset.From, time.Now())
	} else {
		w.held(a, reset.From, mark, time.Now())
	}
}

// held answers a client whose refusal the rules have dropped.
func (w *Worker) held(a attempt, refuser netip.AddrPort, frontendHash uint32, now time.Time) {
	family := model.FamilyOf(a.client.Addr())
	dialled, r := w.frontends.find(w.rules, frontendHash, refuser, now)
	if r == nil {
		w.sender.report(family)
		w.count(nil, metrics.Retried) // the client repeats its SYN on its own timer, and is balanced anew
		return
	}
	w.note(r, refuser, now)

	// A client that is meant to stay with one pod gets the same choice every time, and on every node.
	seed := rand.Uint32()
	if r.Affinity() > 0 || r.Hashed() {
		seed = rule.HashOfSource(a.client.Addr(), 1<<31)
	}
	pool := r.Pool(originOf(a.client.Addr(), r, w.rules.Host()))
	endpoint, found := w.ledger.choose(r.Port.Backends(pool), seed, now)
	if !found {
		w.sender.report(family)
		w.count(r, metrics.Refused)
		w.sender.refuse(dialled, a)
		return
	}
	made := choice{dialled: dialled, endpoint: endpoint, rules: r, pool: pool, at: now}
	w.ledger.retries[a] = made
	w.sender.instruct(a, made)
	w.count(r, metrics.Retried)
	w.sender.prompt(dialled, a)
}

// originOf says where a client is, which decides whether externalTrafficPolicy Local limits it to this node's
// endpoints. The rules may also go by the interface that a packet came in on, which the worker does not know.
// So a client counts as an outside one unless its address shows otherwise: a local endpoint is right for any client.
func originOf(client netip.Addr, r *ruleset.FrontendRules, host ruleset.Host) plan.Origin {
	switch {
	case host.Has(client):
		return plan.FromNode
	// At a Local NodePort, another node's pod must get a local endpoint. Its address does not tell it from our own pods.
	case host.PodCIDR[r.Family()].Contains(client) && !r.IsNodePort():
		return plan.FromPod
	}
	return plan.FromOutside
}

// passed counts a refusal that has reached its client.
func (w *Worker) passed(a attempt, refuser netip.AddrPort, now time.Time) {
	w.sender.report(model.FamilyOf(a.client.Addr()))
	r := w.ledger.retries[a].rules // nil unless this worker has retried the attempt
	delete(w.ledger.retries, a)
	if r != nil {
		w.note(r, refuser, now)
	}
	w.count(r, metrics.Refused)
}

// note enters a refusal in the ledger, and tells the Service's owner of an endpoint that keeps refusing.
func (w *Worker) note(r *ruleset.FrontendRules, refuser netip.AddrPort, now time.Time) {
	if news := w.ledger.refused(r.Service(), refuser, now); news != nil {
		w.warn(r.Service(), model.Problem{Reason: ReasonRefusing, Message: fmt.Sprintf(
			"%s has refused %s in %v, though it is an endpoint; those that another endpoint can take are retried",
			refuser, model.Count(news.Count, "connection"), now.Sub(news.Since).Round(time.Second))})
	}
}

// count adds a refusal to the metrics. r is nil if the frontend is not known.
func (w *Worker) count(r *ruleset.FrontendRules, outcome metrics.RefusalOutcome) {
	w.metrics.CountRefusal(outcome)
	if r != nil && r.Counts(model.Forwarded) {
		w.metrics.CountServiceRefusal(r.Service(), r.PortLabel(), outcome)
	}
}
