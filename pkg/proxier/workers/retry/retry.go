// Package retry gives a TCP connection that one pod refuses to another.
//
// A pod that has crashed or is exiting answers each SYN with a reset, until the API has caught up. It has
// accepted nothing, so a second try is safe. The client makes that try itself, so traffic policies,
// masquerading and NetworkPolicies apply as to any connection:
//
//  1. The rules drop the pod's reset, and log it. Conntrack has already forgotten the attempt.
//  2. The worker chooses another endpoint, and writes that into a map, keyed by the SYN's sequence number.
//  3. It prompts the client with a segment that acknowledges the wrong number. Linux then repeats its SYN
//     at once: https://git.kernel.org/torvalds/c/9603d47bad46. Other clients do so on their own timer.
//  4. That SYN finds the choice. If it is refused too, the reset goes on to the client.
//
// If no other endpoint is worth a try, the worker sends the reset itself. If the worker has not
// answered for a second, the rules let all resets through until it does. So whatever fails here, the
// client gets the refusal that it would have had anyway.
//
// The rules' half is in ruleset/retry.go. They talk to the worker through NFLOG, and the worker to them by
// segments that a rule reads and drops (sender.go), so a retry takes no commit. The ledger remembers who has
// refused, and chooses (ledger.go, which does no I/O). frontends.go finds the address that a client dialled.
package retry

import (
	"cmp"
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
	// bindPeriod is how often the worker tries to listen. In an upgrade, the old process may still do so.
	bindPeriod = time.Second
	// logBuffer holds the rules' burst of refusals.
	logBuffer = 4 << 20

	// ReasonRefusing is that of the event which tells a Service's owner what retries hide.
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

	// mu is held from reading a pool until the choice is written, so that Apply sees every choice that its commit outdates.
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

// Apply implements [workers.Worker]. It takes back the choices of endpoints that have left. That must come
// before the search for stale flows, or a client that repeats its SYN later would hang at one.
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
		if now := w.rules.Match(tcpFrontend(made.dialled)); now != made.rules && !serves(now, made) {
			w.sender.revoke(a, made)
			delete(w.ledger.retries, a)
		}
	}
}

func serves(r *ruleset.FrontendRules, c choice) bool {
	if r == nil {
		return false
	}
	pool := r.Port.Backends(c.pool)
	i, found := pool.Index(c.endpoint)
	return found && pool[i].Weight > 0
}

// Run implements [workers.Worker].
func (w *Worker) Run(ctx context.Context) {
	toClients, clientsErr := segment.Open(ruleset.PromptPriority)
	defer toClients.Close()
	toRules, rulesErr := segment.Open(ruleset.InstructionPriority)
	defer toRules.Close()
	if err := cmp.Or(clientsErr, rulesErr); err != nil {
		w.setFailure(err)
		return
	}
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
	if settings := w.rules.Host().Settings; w.failure == nil && !settings.Retry && settings.Families != (model.PerFamily[bool]{}) {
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
		w.sender.report(family) // the rules may have given up on an earlier run
	}
	// A client whose message is lost repeats its SYN on its own timer, and is balanced anew.
	return socket.Listen(ctx, w.hear, func() {})
}

// hear handles one logged reset. Nothing is done about a segment that cannot be sent: see listen.
func (w *Worker) hear(m netfilter.Message) {
	group, mark, packet := m.Logged()
	reset, ok := segment.Parse(packet)
	if !ok {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	// The reset acknowledges the SYN.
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
		w.count(nil, metrics.Retried) // on the client's own timer
		return
	}
	w.note(r, refuser, now)

	seed := rand.Uint32()
	if r.Affinity() > 0 || r.Hashed() {
		seed = rule.HashOfSource(a.client.Addr(), 1<<31) // the same on every node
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

// originOf takes a client for an outside one unless its address proves otherwise. Local endpoints suit anybody.
func originOf(client netip.Addr, r *ruleset.FrontendRules, host ruleset.Host) plan.Origin {
	switch {
	case host.Has(client):
		return plan.FromNode
	// Another node's pod gets a local endpoint at a Local NodePort.
	case host.PodCIDR[r.Family()].Contains(client) && !r.IsNodePort():
		return plan.FromPod
	}
	return plan.FromOutside
}

// passed counts a refusal that has reached its client.
func (w *Worker) passed(a attempt, refuser netip.AddrPort, now time.Time) {
	w.sender.report(model.FamilyOf(a.client.Addr()))
	r := w.ledger.retries[a].rules // nil unless it is a second refusal
	delete(w.ledger.retries, a)
	if r != nil {
		w.note(r, refuser, now)
	}
	w.count(r, metrics.Refused)
}

func (w *Worker) note(r *ruleset.FrontendRules, refuser netip.AddrPort, now time.Time) {
	if news := w.ledger.refused(r.Service(), refuser, now); news != nil {
		w.warn(r.Service(), model.Problem{Reason: ReasonRefusing, Message: fmt.Sprintf(
			"%s has refused %s in %v, though it is an endpoint; those that another endpoint can take are retried",
			refuser, model.Count(news.Count, "connection"), now.Sub(news.Since).Round(time.Second))})
	}
}

// count takes nil if the frontend is not known.
func (w *Worker) count(r *ruleset.FrontendRules, outcome metrics.RefusalOutcome) {
	w.metrics.CountRefusal(outcome)
	if r != nil && r.Counts(model.Forwarded) {
		w.metrics.CountServiceRefusal(r.Service(), r.PortLabel(), outcome)
	}
}
