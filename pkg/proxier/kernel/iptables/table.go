// Package iptables reads and edits the tables of iptables without its programs.
//
// One model, a [Table] and the [Change]s to it, stands over two back ends:
// iptables-nft, which is nftables over netlink, and legacy iptables, where a
// table is one blob behind socket options.
//
// The tables are shared with kubelet, network plugins and the administrator. So
// others' rules and counters pass through untouched, and ours are written with
// the xt extensions that every iptables release can save and restore.
package iptables

import (
	"fmt"
	"net/netip"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Backend is one of the kernel's two implementations. Both can hold rules at
// once, and a packet must then pass both.
type Backend uint8

// The back ends.
const (
	NFT Backend = iota
	Legacy
)

// Backends lists both back ends, in index order.
var Backends = [...]Backend{NFT, Legacy}

func (b Backend) String() string { return [...]string{"nft", "legacy"}[b] }

// Tables.
const (
	Filter = "filter"
	NAT    = "nat"
	Mangle = "mangle"
)

// Built-in chains.
const (
	Prerouting  = "PREROUTING"
	Input       = "INPUT"
	Forward     = "FORWARD"
	Output      = "OUTPUT"
	Postrouting = "POSTROUTING"
)

// Builtins lists the built-in chains by the number of their hook.
var Builtins = [...]string{Prerouting, Input, Forward, Output, Postrouting}

// ID names a table.
type ID struct {
	Backend Backend
	Family  model.Family
	Name    string
}

// Program names the command that shows the table, such as ip6tables-legacy.
func (id ID) Program() string {
	return fmt.Sprintf("%s-%s", model.PerFamily[string]{"iptables", "ip6tables"}[id.Family], id.Backend)
}

func (id ID) String() string { return id.Program() + " table " + id.Name }

// Table holds those chains of a table that were asked for, and exist.
type Table struct {
	Exists bool
	Chains map[string]Chain
}

// Has reports whether the chain exists.
func (t Table) Has(chain string) bool {
	_, ok := t.Chains[chain]
	return ok
}

// Chain is a built-in or a user-defined chain.
type Chain struct {
	Rules []Rule
	// Packets holds, for each of Rules, how many packets it has matched.
	Packets    []uint64
	DropPolicy bool
	// References counts the rules of the whole table that jump or go to it.
	References int
}

// Rule describes a rule by its content, and can be compared with ==. Equal rules do the same thing, unless they
// have [Match.Unknown] or [UnknownTarget]. Rules with either of those cannot be written.
type Rule struct {
	Match
	Comment string
	Target  Target
	// Chain is where Jump and Goto lead.
	Chain string
	// Bits are what SetMark sets, and what FlipMark and FlipConnMark invert.
	Bits uint32
}

// Match selects packets. The zero value selects all.
type Match struct {
	Source      netip.Prefix
	NotSource   bool // inverts Source
	Destination netip.Prefix
	TCPPort     uint16 // the destination port
	Mark        uint32 // bits that must all be set
	NotMark     bool   // inverts Mark
	Tag         model.Tag

	States    State
	NotStates bool // inverts States
	// Original is where the connection was going before DNAT. A NodePort matches any address. It is written only if
	// States is set too.
	Original model.Frontend

	// Unknown says that the rule has a further condition. It may also have one of the above in another encoding than
	// encodeRule writes, such as a native nftables mark match, which some releases of iptables-save lose.
	Unknown bool
}

// State is a set of conntrack states, as in --ctstate.
type State uint16

// The states, with the values of linux/netfilter/xt_conntrack.h.
const (
	Invalid     State = 1 << 0
	Established State = 1 << 1
	Related     State = 1 << 2
	New         State = 1 << 3
	DNAT        State = 1 << 7
)

// Target is what a rule does to the packets that it matches.
type Target uint8

// The targets. Goto is only ever read. Reject is written with ICMP port-unreachable, and
// Masquerade with fully random ports. Reset rejects with a TCP reset, and its rule matches only TCP.
const (
	UnknownTarget Target = iota
	Accept
	Drop
	Reject
	Reset
	Return
	Jump
	Goto
	SetMark
	FlipMark
	FlipConnMark
	Masquerade
)

// Change is one step of an edit. Indexes count the rules of the chain as it was
// read, whatever earlier steps did to it.
type Change struct {
	op    operation
	chain string
	index int
	rule  Rule
}

type operation uint8

const (
	addChain operation = iota
	flushChain
	deleteChain
	insertRule
	deleteRule
)

// AddChain makes a chain that is missing, and its table if need be. Of the
// built-in chains it can make those of tables filter and nat.
func AddChain(chain string) Change { return Change{op: addChain, chain: chain} }

// FlushChain deletes all the rules of a chain.
func FlushChain(chain string) Change { return Change{op: flushChain, chain: chain} }

// DeleteChain deletes an empty chain that no rule refers to.
func DeleteChain(chain string) Change { return Change{op: deleteChain, chain: chain} }

// InsertRule adds a rule before the one at index, or after the last.
func InsertRule(chain string, index int, r Rule) Change { return Change{insertRule, chain, index, r} }

// DeleteRule deletes the rule at index.
func DeleteRule(chain string, index int) Change {
	return Change{op: deleteRule, chain: chain, index: index}
}
