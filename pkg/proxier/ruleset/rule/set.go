package rule

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// TableName is the name of a table, which is the same in both families.
type TableName string

// The tables that can hold the rules.
const (
	// SharedTable is that of kube-proxy's nftables mode. In that mode it is ours too, so that either
	// proxy replaces the other's rules, and Calico finds it when it looks for the proxy's mode.
	SharedTable TableName = "kube-proxy"
	// OwnTable is for the other modes, in which kube-proxy deletes SharedTable as it starts.
	OwnTable TableName = "nftproxy"
)

// Ours reports whether a table of this name holds the rules in some mode.
func (n TableName) Ours() bool { return n == SharedTable || n == OwnTable }

// Table is one generation of one family's table. A load fills a new generation
// beside the one that serves, and then points the base chains at it.
type Table struct {
	Name       TableName
	Family     model.Family
	Generation int
}

// SetName returns the kernel's name for s.
func (t Table) SetName(s *Set) string {
	if s.Dynamic {
		return s.Name
	}
	return t.Qualify(s.Name)
}

// ChainName returns the kernel's name for c.
func (t Table) ChainName(c *Chain) string {
	if c.Hook != nil {
		return c.Name
	}
	return t.Qualify(c.Name)
}

// Qualify adds the generation to a name.
func (t Table) Qualify(name string) string { return name + "." + strconv.Itoa(t.Generation) }

// GenerationOf undoes Qualify. It returns zero for any other name.
func GenerationOf(qualified string) (name string, generation int) {
	dot := strings.LastIndexByte(qualified, '.')
	generation, err := strconv.Atoi(qualified[dot+1:])
	// The affinity maps of stored format 1 end with a port number.
	if dot < 0 || err != nil || generation <= 0 || strings.Count(qualified, ".") > 1 {
		return qualified, 0
	}
	return qualified[:dot], generation
}

// Set is a set or, with Value, a map.
type Set struct {
	Name, Comment string
	Key, Value    []Column
	// Size, if not zero, is the most elements that the set can hold.
	Size uint32
	// Counters gives each element a packet counter.
	Counters bool
	// Dynamic marks a set that packets fill, and whose elements expire. Its name has no generation, so it keeps its
	// elements across loads and restarts.
	Dynamic bool
}

// Typeof reports whether nft must declare the set with "typeof" and expressions, instead of "type" and the names of
// types. nft has no name for the type of a numgen or jhash result, and could not load its own listing otherwise. Such
// a declaration can have at most four columns.
func (s *Set) Typeof() bool { return slices.Contains(s.Key, NumberColumn) }

// Column is a field of an [Element], as part of a set's key or value.
type Column uint8

// The columns.
const (
	AddrColumn       Column = iota // Frontend.Addr
	ProtocolColumn                 // Frontend.Protocol
	PortColumn                     // Frontend.Port
	NumberColumn                   // Number
	FirstColumn                    // the first address of Range
	LastColumn                     // the last address of Range
	TargetAddrColumn               // Target.Addr
	TargetPortColumn               // Target.Port
	IDColumn                       // ID
	TokenColumn                    // Token
	PriorityColumn                 // Priority
)

// Field returns a packet field of c's type.
func (c Column) Field() Field {
	switch c {
	case ProtocolColumn:
		return Field{Source: Protocol}
	case PortColumn, TargetPortColumn:
		return Field{Source: DestPort}
	case NumberColumn:
		return Field{Source: Random, N: 1}
	case IDColumn, TokenColumn, PriorityColumn:
		return Field{Source: MetaPriority}
	default:
		return Field{Source: DestAddr}
	}
}

// Element is a member of a set. The set's columns say which fields count.
type Element struct {
	Set                         *Set
	Frontend                    model.Frontend
	Number, ID, Token, Priority uint32
	Range                       netip.Prefix
	Target                      netip.AddrPort
	Comment                     string
	// Timeout is the lifetime that the element was created with. Left, if not zero, is what remains of it, and must
	// not exceed Timeout.
	Timeout, Left time.Duration
}

// Addr returns the value of a column that holds an address.
func (e *Element) Addr(c Column) netip.Addr {
	switch c {
	case FirstColumn:
		return e.Range.Addr()
	case LastColumn:
		return LastAddr(e.Range)
	case TargetAddrColumn:
		return e.Target.Addr()
	default:
		return e.Frontend.Addr
	}
}

// LastAddr returns the last address of a prefix.
func LastAddr(p netip.Prefix) netip.Addr {
	b := p.Addr().AsSlice()
	for bit := p.Bits(); bit < 8*len(b); bit++ {
		b[bit/8] |= 0x80 >> (bit % 8)
	}
	last, _ := netip.AddrFromSlice(b)
	return last
}

// Record is an element of a [Set.Dynamic] set.
type Record = Change[Element]

// Delta is a change to both families' tables. Its parts apply in field order.
type Delta struct {
	// Table is set in the first part of a load. Other deltas go where the last load went.
	Table   TableName
	AddSets []Change[*Set]
	// PutChains are created if they are missing, and their rules replaced.
	PutChains   []Change[*Chain]
	Delete, Add []Change[Element]
	// DeleteChains need not exist.
	DeleteChains []Change[*Chain]
}

// Change is one object of a [Delta].
type Change[T interface{ *Set | *Chain | Element }] struct {
	Object T
	Family model.Family
}

// Elements counts the elements that d writes.
func (d *Delta) Elements() int { return len(d.Delete) + len(d.Add) }

// Empty reports whether d changes nothing.
func (d *Delta) Empty() bool {
	return d.Elements()+len(d.AddSets)+len(d.PutChains)+len(d.DeleteChains) == 0
}
