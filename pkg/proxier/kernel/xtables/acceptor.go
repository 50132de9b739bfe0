package xtables

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	// restPeriod is the least time between two checks.
	restPeriod = 200 * time.Millisecond
	// checkPeriod covers lost notifications, and paces retries.
	checkPeriod = 5 * time.Second
)

// writing lets one goroutine at a time change the tables.
var writing sync.Mutex

// Accept says what a host firewall that drops by default must let through. The
// zero value asks for nothing.
type Accept struct {
	// Families are those that get rules.
	Families model.PerFamily[bool]
	// Mark is the masquerade mark: the value, not the bit's number. Forwarded
	// packets that have it are accepted, and so are established connections.
	Mark uint32
	// HealthPorts are the health check node ports, in any order.
	HealthPorts model.PerFamily[[]uint16]
}

// Acceptor keeps accept rules in iptables-nft's filter table, for as long as its
// FORWARD or INPUT chain drops by default. They cannot be in a table of our own,
// because a packet must pass every table.
//
// It writes nothing before the first [Acceptor.Set], so the rules of an earlier
// run serve until this one knows better. Its methods are safe for concurrent use.
type Acceptor struct {
	want     atomic.Pointer[Accept]
	nextMark atomic.Uint32
	wake     chan struct{}
}

// NewAcceptor returns an Acceptor. It does not touch the kernel.
func NewAcceptor() *Acceptor { return &Acceptor{wake: make(chan struct{}, 1)} }

// Set replaces what is wanted, and keeps no reference to it. It does not block,
// and costs nothing more if want is unchanged.
func (a *Acceptor) Set(want Accept) {
	for family, ports := range want.HealthPorts {
		want.HealthPorts[family] = slices.Sorted(slices.Values(ports))
	}
	old := a.want.Swap(&want)
	if old == nil || old.Families != want.Families || old.Mark != want.Mark ||
		!slices.EqualFunc(old.HealthPorts[:], want.HealthPorts[:], slices.Equal) {
		a.Recheck()
	}
}

// Expect accepts mark as well as the one in force, before it returns. Call it
// before packets get a new mark: Set comes after that, too late for the first.
func (a *Acceptor) Expect(mark uint32) error {
	a.nextMark.Store(mark)
	return a.Sync()
}

// Recheck tells Run that a filter table may have changed. It does not block, and
// calls coalesce. A check that finds all in order commits nothing, so reporting
// the Acceptor's own commits does no harm.
func (a *Acceptor) Recheck() {
	select {
	case a.wake <- struct{}{}:
	default:
	}
}

// Run keeps the kernel in line until ctx ends, and leaves the rules in place.
func (a *Acceptor) Run(ctx context.Context) {
	var failing bool
	for {
		select {
		case <-ctx.Done():
			return
		case <-a.wake:
		case <-time.After(checkPeriod):
		}
		err := a.Sync()
		if err != nil && !failing {
			klog.ErrorS(err, "Cannot update the accept rules in iptables, and will keep trying")
		}
		failing = err != nil
		select {
		case <-ctx.Done():
		case <-time.After(restPeriod):
		}
	}
}

// Sync brings the kernel in line before it returns. It must have succeeded
// before [RemoveLeftovers] is called, which would take away kube-proxy's accept
// rules with none in their place.
func (a *Acceptor) Sync() error {
	writing.Lock()
	defer writing.Unlock()
	if want := a.want.Load(); want != nil {
		return want.sync(a.nextMark.Load())
	}
	return nil
}

// Cleanup removes the rules of any Acceptor.
func Cleanup() error {
	a := NewAcceptor()
	a.Set(Accept{})
	return a.Sync()
}

func (want Accept) sync(nextMark uint32) error {
	return eachTable([]string{filterTable}, func(t table) error {
		var forward, health []newRule
		if want.Families[t.family] {
			forward = []newRule{acceptMark(want.Mark), acceptEstablished()}
			if nextMark != 0 && nextMark != want.Mark {
				forward = append(forward, acceptMark(nextMark))
			}
			for _, port := range want.HealthPorts[t.family] {
				health = append(health, acceptHealthPort(port))
			}
		}
		update := func(g gate, rules []newRule) error {
			changed, err := g.sync(t, rules)
			if changed {
				klog.InfoS("Updated the accept rules in iptables", "ipFamily", t.family, "chain", g.chain)
			}
			return err
		}
		if err := update(forwardGate, forward); err != nil {
			return err
		}
		return update(healthGate, health)
	})
}

// Hook describes iptables-nft's FORWARD or INPUT chain when it drops by default.
type Hook struct {
	Family model.Family
	Chain  string // FORWARD or INPUT
	// Accepting says that it jumps to the accept rules of nftproxy or kube-proxy.
	Accepting bool
}

// ClosedHooks lists the chains that drop by default, by their policy or by a
// catch-all rule. It changes nothing.
func ClosedHooks() (closed []Hook, err error) {
	err = eachTable([]string{filterTable}, func(t table) (err error) {
		for _, g := range []gate{forwardGate, healthGate} {
			hook, readErr := t.chain(g.hook)
			err = errors.Join(err, readErr)
			if hook.closed() {
				closed = append(closed, Hook{t.family, g.hook, slices.ContainsFunc(hook.rules, g.isJump)})
			}
		}
		return err
	})
	return closed, err
}
