package iptables

import "slices"

// maxReplaced rules, with a flush before them, are sure to fit one transaction.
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
	// Loading the output of "nft list" turns a match into a form that iptables cannot read.
	garbled := Rule{Match: Match{Unknown: true}, Target: Jump, Chain: o.Name}
	i := slices.IndexFunc(rules, func(r Rule) bool { return o.IsJump(r) || r == garbled && o.JumpMatch != Match{} })
	switch {
	case i < 0:
		return []Change{InsertRule(hook, 0, jump)}
	case rules[i].Comment == "" && !slices.Contains(rules, jump):
		// It also loses the comment, by which kube-proxy knows its jump.
		return []Change{InsertRule(hook, i, jump), DeleteRule(hook, i)}
	}
	return nil
}

// IsJump reports whether r sends all the packets through the chain that it must see.
func (o OwnedChain) IsJump(r Rule) bool {
	return r.Target == Jump && r.Chain == o.Name && (r.Match == Match{} || r.Match == o.JumpMatch)
}

// rewrite keeps the rules that are right and in order, with their counters. It
// adds before it deletes, so that what both lists accept is never refused.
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

// replace puts all rules in the place of the chain's, which may be thousands of kube-proxy's.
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
