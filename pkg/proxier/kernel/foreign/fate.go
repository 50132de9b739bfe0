package foreign

import "slices"

// Fate is what a base chain does to a packet. A [Packet] leaves some things unknown, such as its interface, so it
// stands for many real packets. A rule is "certain" if it matches all of them.
type Fate struct {
	// Rule is the certain rule, or the chain's policy, that drops, rejects, translates or untracks the packet. It
	// is nil if there is none.
	Rule *Rule
	// Exceptions is set if an earlier rule, which is not certain, may let some of the packets pass.
	Exceptions bool
	// Visited names the chains that the packet is sure to enter.
	Visited []string
}

// Fate follows a packet through a base chain, and the chains that it jumps to.
// The chains named in skip are taken to be empty.
func (r *Reader) Fate(c BaseChain, p Packet, skip ...string) (Fate, error) {
	return walk{reader: r, packet: p, skip: skip}.from(c)
}

// FateBefore is Fate up to where the packet enters the chain named end, if it does.
func (r *Reader) FateBefore(c BaseChain, p Packet, end string) (Fate, error) {
	return walk{reader: r, packet: p, end: end}.from(c)
}

func (w walk) from(c BaseChain) (Fate, error) {
	w.accepts = map[Chain]bool{}
	decided := w.chain(c.Chain)
	if !decided && c.DropPolicy {
		policy := DropPolicy(c.Chain)
		w.Rule = &policy
	}
	return w.Fate, w.err
}

type walk struct {
	Fate
	reader  *Reader
	packet  Packet
	skip    []string
	end     string
	accepts map[Chain]bool // whether each chain may accept the packet
	err     error
}

// candidates returns the rules of a chain that may match, and says of each whether it is certain. A rule with an
// anonymous verdict map counts as one rule for each element.
func (w *walk) candidates(c Chain) (rules []Rule, certain []bool) {
	if slices.Contains(w.skip, c.Name) {
		return nil, nil
	}
	all, err := w.reader.Rules(c)
	if err != nil {
		w.err = err
	}
	consider := func(r Rule) {
		sure := true
		for _, m := range r.matches {
			matches, known := m.test(w.packet)
			if known && !matches {
				return
			}
			sure = sure && known
		}
		rules, certain = append(rules, r), append(certain, sure)
	}
	for _, r := range all {
		if len(r.cases) == 0 {
			consider(r)
		}
		for _, one := range r.cases {
			r.matches, r.Action, r.Target = one.matches, one.Action, one.Target
			consider(r)
		}
	}
	return rules, certain
}

// chain follows the packet through a chain, and reports whether it got a verdict. The recursion ends, because the
// kernel refuses rules that form a loop.
func (w *walk) chain(c Chain) (decided bool) {
	w.Visited = append(w.Visited, c.Name)
	if c.Name == w.end {
		return true
	}
	rules, certain := w.candidates(c)
	returned := false // some packets have left the chain, and so escape its later rules
	for i, r := range rules {
		switch {
		case !certain[i] || r.Action == undecided:
			w.Exceptions = w.Exceptions || w.lets(r)
			returned = returned || r.Action == leave || r.Action == goTo
		case r.Action == leave:
			return false
		case r.Action == jump || r.Action == goTo:
			decided = w.chain(Chain{c.Table, r.Target})
			if decided || r.Action == goTo {
				w.Exceptions = w.Exceptions || returned && decided
				return decided
			}
		case r.Action == Accept:
			return true
		case r.Action != "":
			w.Rule, w.Exceptions = &r, w.Exceptions || returned
			return true
		}
	}
	return false
}

// lets reports whether a rule can lead to a packet's being accepted.
func (w *walk) lets(r Rule) bool {
	if r.Action != jump && r.Action != goTo {
		return r.Action == Accept || r.Action == undecided
	}
	target := Chain{r.Chain.Table, r.Target}
	if _, known := w.accepts[target]; !known {
		w.accepts[target] = false
		rules, _ := w.candidates(target)
		for _, next := range rules {
			w.accepts[target] = w.accepts[target] || w.lets(next)
		}
	}
	return w.accepts[target]
}
