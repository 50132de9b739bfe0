package xtables

import (
	"context"
	"slices"

	"github.com/mdlayher/netlink"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// FindLeftovers counts the chains that kube-proxy left. It changes nothing, and
// lists a table's chains only if a few lookups by name show that there are some.
func FindLeftovers() (chains model.PerFamily[int], err error) {
	err = eachTable(Tables[:], func(t table) error {
		fixed, err := t.readFixed()
		if err != nil || !fixed.remain() {
			return err
		}
		all, err := t.chainHeaders()
		for name := range all {
			if _, isFixed := fixed.chains[name]; isFixed || isServiceChain(t.name, name) {
				chains[t.family]++
			}
		}
		return err
	})
	return chains, err
}

// Serving reports whether packets pass through the Service rules of kube-proxy.
// Unlike FindLeftovers, it takes no longer in a large cluster.
func Serving() (serving bool, err error) {
	err = eachTable([]string{natTable}, func(t table) error {
		hook, err := t.chain("PREROUTING")
		serving = serving || slices.ContainsFunc(hook.rules, func(r rule) bool { return r.target == "KUBE-SERVICES" })
		return err
	})
	return serving, err
}

// RemoveLeftovers deletes kube-proxy's chains, and the jumps to them from the
// built-in chains. A chain that someone else jumps to is emptied instead, and
// the chains of an [Acceptor] stay. If it is interrupted, the next call resumes.
//
// Connections that those chains translated carry on, since conntrack holds the
// translation and the kernel applies it while any nat chain is hooked in.
func RemoveLeftovers(ctx context.Context) error {
	// An Acceptor must not adopt a chain between our reading and emptying it.
	writing.Lock()
	defer writing.Unlock()
	return eachTable(Tables[:], func(t table) error {
		found, err := t.readFixed()
		if err != nil || !found.remain() {
			return err
		}
		// KUBE-SERVICES can be too long to read between two commits of a busy
		// neighbour, so only the jumps are read again for each attempt.
		if _, err := t.edit(func() ([]netlink.Message, error) { return found.disconnect(t) }); err != nil {
			return err
		}
		if t.name == natTable {
			if err := t.deleteServiceChains(ctx); err != nil {
				return err
			}
		}
		// These go last, because they are how the next call finds the rest.
		_, err = t.edit(func() ([]netlink.Message, error) {
			fixed, err := t.readFixed()
			return fixed.deleteUnused(t), err
		})
		return err
	})
}

// fixed is what a table has of kube-proxy's fixed chains.
type fixed struct {
	chains map[string]chain
	hooked bool // a built-in chain jumps to one of them
}

func (t table) readFixed() (fixed, error) {
	f := fixed{chains: make(map[string]chain)}
	for _, name := range fixedChains[t.name] {
		c, err := t.chain(name)
		if err != nil {
			return fixed{}, err
		}
		if c.exists() && !c.ours() {
			f.chains[name] = c
		}
	}
	if len(f.chains) == 0 {
		return f, nil
	}
	jumps, err := f.unhook(t)
	f.hooked = len(jumps) > 0
	return f, err
}

// unhook plans the deletion of kube-proxy's jumps from the built-in chains.
func (f fixed) unhook(t table) (changes []netlink.Message, err error) {
	for _, name := range BuiltinChains {
		hook, err := t.chain(name)
		if err != nil {
			return nil, err
		}
		for _, r := range hook.rules {
			if _, ok := f.chains[r.target]; ok && r.target != MarkChain {
				changes = append(changes, t.deleteRule(name, r))
			}
		}
	}
	return changes, nil
}

// remain reports whether there is anything to remove.
func (f fixed) remain() bool {
	for _, c := range f.chains {
		if c.unused() || c.active() {
			return true
		}
	}
	return f.hooked
}

// unused reports whether no rule jumps to c.
func (c chain) unused() bool { return c.use == len(c.rules) }

// active reports whether c has rules that must go even if c cannot.
func (c chain) active() bool { return len(c.rules) > 0 && c.name != MarkChain }

// disconnect takes kube-proxy's rules out of the path of packets.
func (f fixed) disconnect(t table) ([]netlink.Message, error) {
	changes, err := f.unhook(t)
	for _, c := range f.chains {
		if c.active() {
			changes = append(changes, t.flushChain(c.name))
		}
	}
	return changes, err
}

func (f fixed) deleteUnused(t table) (changes []netlink.Message) {
	for _, c := range f.chains {
		if c.unused() {
			changes = append(changes, t.flushChain(c.name), t.deleteChain(c.name))
		}
	}
	return changes
}

// deleteServiceChains empties the chains of Services and endpoints, which jump
// to each other, and then deletes them. It never reads their rules. These names
// are kube-proxy's alone, so other programs' commits need not start it again.
func (t table) deleteServiceChains(ctx context.Context) error {
	flushed := make(map[string]bool)
	for {
		all, err := t.chainHeaders()
		if err != nil {
			return err
		}
		var changes []netlink.Message
		for name, c := range all {
			switch {
			case !isServiceChain(t.name, name):
			case c.use == 0:
				changes = append(changes, t.deleteChain(name))
			case !flushed[name]:
				flushed[name] = true
				changes = append(changes, t.flushChain(name))
			}
		}
		if len(changes) == 0 {
			return nil
		}
		for batch := range slices.Chunk(changes, maxBatch) {
			if err := ctx.Err(); err != nil {
				return err
			}
			if err := t.commit(anyGeneration, batch); err != nil {
				return err
			}
		}
	}
}
