package xtables

import (
	"slices"
	"strings"

	"github.com/mdlayher/netlink"
)

// gate is a chain of accept rules, and the jump to it from a built-in chain.
//
// The names and the jumps' comments are exactly kube-proxy's. So its rules turn
// into ours with no gap and in the same place, and when it comes back it takes
// the chains for its own: iptables mode refills them, nftables mode deletes them.
type gate struct {
	hook, chain, jumpComment string
}

var (
	forwardGate = gate{"FORWARD", ForwardChain, "kubernetes forwarding rules"}
	healthGate  = gate{"INPUT", HealthChain, "kubernetes health check service ports"}
)

// closed reports whether a built-in chain refuses what no rule accepts. A
// catch-all REJECT, as in Red Hat's stock firewall, is as good as a drop policy.
func (c chain) closed() bool {
	return c.dropPolicy || slices.ContainsFunc(c.rules, func(r rule) bool { return r.refuses && !r.matches })
}

// ours reports whether an Acceptor wrote the chain.
func (c chain) ours() bool {
	return slices.ContainsFunc(c.rules, func(r rule) bool { return strings.HasPrefix(r.comment, signature) })
}

// sync makes the gate hold rules if its hook is closed, and otherwise removes it.
func (g gate) sync(t table, rules []newRule) (changed bool, err error) {
	return t.edit(func() ([]netlink.Message, error) {
		own, err := t.chain(g.chain)
		if err != nil || len(rules) == 0 && !own.ours() {
			return nil, err
		}
		hook, err := t.chain(g.hook)
		switch {
		case err != nil:
			return nil, err
		case len(rules) > 0 && hook.closed():
			return g.install(t, hook, own, rules), nil
		case own.ours():
			return g.remove(t, hook, own), nil
		}
		return nil, nil
	})
}

// install adds before it deletes, so that no prefix of it refuses more than
// both the old rules and the new.
func (g gate) install(t table, hook, own chain, rules []newRule) (changes []netlink.Message) {
	missing := make(map[string]bool, len(rules))
	for _, r := range rules {
		missing[r.comment] = true
	}
	var deletions []netlink.Message
	for _, r := range own.rules {
		if missing[r.comment] && r.accepts && !r.nativeConntrack {
			delete(missing, r.comment)
		} else {
			deletions = append(deletions, t.deleteRule(g.chain, r))
		}
	}

	if !own.exists() {
		changes = append(changes, t.addChain(g.chain))
	}
	if !slices.ContainsFunc(hook.rules, g.isJump) {
		changes = append(changes, t.addRule(g.hook, 0, jump(g.chain, g.jumpComment)))
	}
	for _, r := range rules {
		if missing[r.comment] {
			delete(missing, r.comment)
			changes = append(changes, t.addRule(g.chain, netlink.Append, r))
		}
	}
	return append(changes, deletions...)
}

func (g gate) remove(t table, hook, own chain) (changes []netlink.Message) {
	for _, r := range hook.rules {
		if g.isJump(r) {
			changes = append(changes, t.deleteRule(g.hook, r))
		}
	}
	if own.use > len(own.rules)+len(changes) { // someone else jumps here
		return append(changes, t.flushChain(g.chain))
	}
	return append(changes, t.flushChain(g.chain), t.deleteChain(g.chain))
}

func (g gate) isJump(r rule) bool { return r.target == g.chain }
