package rule

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// TableName is the name of the table in each family. It is kube-proxy's, so
// that either proxy replaces the other's rules, and CNIs that look there for
// the proxy's mode find it.
const TableName = "kube-proxy"

// RecordsPrefix starts the name of every map of [Set.Records].
const RecordsPrefix = "clients."

// MaxRecords is the size of such a map. The kernel preallocates by the low 16
// bits of a size, so with this one an empty map costs next to nothing.
const MaxRecords = 1 << 18

// Table is one generation of one family's table. A load fills a new generation
// beside the one that serves, and then points the base chains at it.
type Table struct {
	Family     model.Family
	Generation int
}

// SetName returns the kernel's name for s.
func (t Table) SetName(s *Set) string {
	if s.Records {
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
	if dot < 0 || err != nil || generation <= 0 || strings.HasPrefix(qualified, RecordsPrefix) {
		return qualified, 0
	}
	return qualified[:dot], generation
}

// Set is a set or, with Value or Jumps, a map.
type Set struct {
	Name, Comment string
	Key, Value    []Column
	// Jumps makes each element name a chain.
	Jumps bool
	// Counters gives each element a packet counter.
	Counters bool
	// Records marks a map that packets fill, whose elements expire. It
	// outlives generations.
	Records bool
}

// Intervals reports whether the set's keys are ranges.
func (s *Set) Intervals() bool { return slices.Contains(s.Key, RangeColumn) }

// Typeof reports whether the set is declared by example. nft has no name for
// the type of a generated number, and could not load its own listing otherwise.
func (s *Set) Typeof() bool {
	return slices.Contains(s.Key, NumberColumn)
}

// Column is a field of an [Element], as part of a set's key or value.
type Column uint8

// The columns.
const (
	AddrColumn       Column = iota // Frontend.Addr
	ProtocolColumn                 // Frontend.Protocol
	PortColumn                     // Frontend.Port
	NumberColumn                   // Number
	RangeColumn                    // Range
	TargetAddrColumn               // Target.Addr
	TargetPortColumn               // Target.Port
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
	default:
		return Field{Source: DestAddr}
	}
}

// Element is a member of a set. The set's columns say which fields count.
type Element struct {
	Set      *Set
	Frontend model.Frontend
	Number   uint32
	Range    netip.Prefix
	Target   netip.AddrPort
	Chain    string
	Comment  string
}

// Record is an element of a map of [Set.Records].
type Record struct {
	Client, Endpoint netip.Addr
	// Timeout is the one that the record was made with. Left is what remains
	// of the one that it was last renewed with.
	Timeout, Left time.Duration
}

// Delta is a change to both families' tables. Its parts apply in field order.
type Delta struct {
	AddSets []Change[*Set]
	// PutChains are created if they are missing, and their rules replaced.
	PutChains    []Change[*Chain]
	Delete, Add  []Change[Element]
	DeleteChains []Change[*Chain]
	DeleteSets   []Change[*Set]
}

// Change is one object of a [Delta].
type Change[T interface{ *Set | *Chain | Element }] struct {
	Object T
	Family model.Family
	// Service is the one to blame if the kernel refuses, or nil.
	Service *model.Name
}

// Elements counts the elements that d writes.
func (d *Delta) Elements() int { return len(d.Delete) + len(d.Add) }

// Empty reports whether d changes nothing.
func (d *Delta) Empty() bool {
	return d.Elements()+len(d.AddSets)+len(d.PutChains)+len(d.DeleteChains)+len(d.DeleteSets) == 0
}

// Refusal is the kernel's rejection of one Service's part of a [Delta].
type Refusal struct {
	Service model.Name
	// Set is the set that refused an element, or nil.
	Set *Set
	Err error
}

func (r *Refusal) Error() string { return "Service " + r.Service.String() + ": " + r.Err.Error() }
func (r *Refusal) Unwrap() error { return r.Err }
