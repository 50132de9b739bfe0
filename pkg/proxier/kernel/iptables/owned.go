package iptables

import "slices"

// maxReplaced is a number of rules that is sure to fit in one transaction together with a flush.
const maxReplaced = 16

// OwnedChain is a user-defined chain whose every rule is ours.
type OwnedChain struct {
	Name  string
	Rules []Rule // without repeats
	// Hooks are the built-in chains that jump to it.
	Hooks       []string
	JumpComment string
	// JumpMatch, if set, limits the jumps that are added.
	JumpMatch Match
}

// Chains lists what Ensure and Remove must see of the table.
func (o OwnedChain) Chains() []string { return append([]string{o.Name}, o.Hooks...) }

// Ensure is the [Plan] that puts the chain and its jumps in place. A missing jump
// goes first in its hook. One that exists is never moved, so that others can put
// their exceptions before it.
func (o OwnedChain) Ensure(t Table) (changes []Change) {
	if !t.Has(o.Name) {
		changes = append(changes, AddChain(o.Name))
	}
	changes = append(changes, o.rewrite(t.Chains[o.Name].Rules)...)
	for _, hook := range o.Hooks {
		if !t.Has(hook) {
			changes = append(changes, AddChain(hook))
		}
		changes = append(changes, o.ensureJump(hook, t.Chains[hook].Rules)...)
	}
	return changes
}

func (o OwnedChain) ensureJump(hook string, rules []Rule) []Change {
	jump := Rule{Match: o.JumpMatch, Comment: o.JumpComment, Target: Jump, Chain: o.Name}
	// If a node saves its ruleset with "nft list" and loads it again, our jump's xt matches become native
	// expressions, which iptables cannot read. Such a jump is still recognized as ours.
	garbled := Rule{Match: Match{Unknown: true}, Target: Jump, Chain: o.Name}
	i := slices.IndexFunc(rules, func(r Rule) bool { return o.IsJump(r) || r == garbled && o.JumpMatch != Match{} })
	switch {
	case i < 0:
		return []Change{InsertRule(hook, 0, jump)}
	case rules[i].Comment == "" && !slices.Contains(rules, jump):
		// That round trip also drops the comment, without which kube-proxy would not find the jump after a
		// rollback. Replace the jump in its place.
		return []Change{InsertRule(hook, i, jump), DeleteRule(hook, i)}
	}
	return nil
}

// IsJump reports whether r is a jump to the chain that has no conditions, or only those of JumpMatch.
func (o OwnedChain) IsJump(r Rule) bool {
	return r.Target == Jump && r.Chain == o.Name && (r.Match == Match{} || r.Match == o.JumpMatch)
}

// rewrite returns the changes that turn the rules have into o.Rules. Rules that are right and in order stay, and
// keep their counters. Insertions come before deletions, so a packet that both the old and the new rules accept is
// also accepted in between.
func (o OwnedChain) rewrite(have []Rule) []Change {
	position := make(map[Rule]int, len(o.Rules))
	for i, r := range o.Rules {
		position[r] = i
	}
	var insertions, deletions []Change
	next := 0 // the first wanted rule that has no place yet
	for i, r := range have {
		at, wanted := position[r]
		if !wanted || at < next {
			deletions = append(deletions, DeleteRule(o.Name, i))
			continue
		}
		for _, missing := range o.Rules[next:at] {
			insertions = append(insertions, InsertRule(o.Name, i, missing))
		}
		next = at + 1
	}
	for _, missing := range o.Rules[next:] {
		insertions = append(insertions, InsertRule(o.Name, len(have), missing))
	}
	if len(deletions) == len(have) && len(have) > 0 && len(o.Rules) <= maxReplaced {
		return o.replace(len(have))
	}
	return append(insertions, deletions...)
}

// replace flushes the chain and adds all of o.Rules, in one transaction. Deleting kube-proxy's rules one by one
// could take thousands of changes, and so several transactions. present is the number of rules that the chain has.
func (o OwnedChain) replace(present int) []Change {
	changes := []Change{FlushChain(o.Name)}
	for _, r := range o.Rules {
		changes = append(changes, InsertRule(o.Name, present, r))
	}
	return changes
}

// Remove is the [Plan] that deletes the chain and the jumps from its hooks. If
// another rule refers to it, it is emptied instead.
func (o OwnedChain) Remove(t Table) (changes []Change) {
	own, exists := t.Chains[o.Name]
	if !exists {
		return nil
	}
	for _, hook := range o.Hooks {
		for i, r := range t.Chains[hook].Rules {
			if r.Chain == o.Name {
				changes = append(changes, DeleteRule(hook, i))
			}
		}
	}
	shared := own.References > len(changes)
	if len(own.Rules) > 0 {
		changes = append(changes, FlushChain(o.Name))
	}
	if !shared {
		changes = append(changes, DeleteChain(o.Name))
	}
	return changes
}
