package netfilter

import (
	"errors"
	"iter"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// AttrTable is where every nftables message names its table.
const AttrTable = 1

// The verdicts of linux/netfilter.h.
const VerdictDrop, VerdictAccept, VerdictStolen, VerdictQueue = 0, 1, 2, 3

// Table names an nftables table. In a request, one with no name stands for all of its family.
type Table struct {
	// Proto is one of the NFPROTO_ families.
	Proto uint8
	Name  string
}

// TableOf names a table of the ip or the ip6 family.
func TableOf(family model.Family, name string) Table { return Table{Proto[family], name} }

// names adds what a message is about: a table, and any chain or set in it.
func (e *Encoder) names(t Table, operation int, name string) {
	if t.Name != "" {
		e.String(AttrTable, t.Name)
	}
	switch {
	case name == "":
	case operation == unix.NFT_MSG_NEWCHAIN, operation == unix.NFT_MSG_GETCHAIN, operation == unix.NFT_MSG_DELCHAIN:
		e.String(unix.NFTA_CHAIN_NAME, name)
	default:
		e.String(unix.NFTA_RULE_CHAIN, name) // sets and their elements use the same number
	}
}

// List dumps a table's chains or sets or, with a name, the rules of a chain or the elements of a set. A table,
// chain or set that does not exist is no error, and has nothing to visit.
func (s *Socket) List(t Table, operation int, name string, visit func(Attributes)) error {
	return s.ask(t, operation, unix.NLM_F_DUMP, name, nil, visit)
}

// Get is List for a single object. Unless it is nil, fill adds further attributes.
func (s *Socket) Get(t Table, operation int, name string, fill func(*Encoder), visit func(Attributes)) error {
	return s.ask(t, operation, 0, name, fill, visit)
}

func (s *Socket) ask(t Table, operation int, flags uint16, name string, fill func(*Encoder), visit func(Attributes)) error {
	err := s.Do(Header{Type: NFTables(operation), Flags: flags, Proto: t.Proto}, func(e *Encoder) {
		e.names(t, operation, name)
		if fill != nil {
			fill(e)
		}
	}, func(m Message) {
		// The kernel ignores the table's name in a dump of tables or chains, and sends those of the whole family.
		if a := m.Attributes(); t.Name == "" || a.Get(AttrTable).String() == t.Name {
			visit(a)
		}
	})
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

// GenID reads the nftables generation id, which a commit to any table raises.
func (s *Socket) GenID() (id uint32, err error) {
	err = s.Do(Header{Type: NFTables(unix.NFT_MSG_GETGEN)}, nil, func(m Message) {
		id = uint32(m.Attributes().Get(unix.NFTA_GEN_ID).Number())
	})
	return id, err
}

// Dormant reports whether the description of a table says that its chains are not hooked in.
func Dormant(table Attributes) bool {
	return table.Get(unix.NFTA_TABLE_FLAGS).Number()&unix.NFT_TABLE_F_DORMANT != 0
}

// Hook attaches a base chain to the network stack. Other chains have the zero value.
type Hook struct {
	Type     string // filter, nat or route
	Point    uint32 // one of the NF_INET_ hooks
	Priority int32
}

// Hook adds the attributes that make a new chain a base chain.
func (e *Encoder) Hook(h Hook) {
	e.String(unix.NFTA_CHAIN_TYPE, h.Type)
	hook := e.Nest(unix.NFTA_CHAIN_HOOK)
	e.Uint32(unix.NFTA_HOOK_HOOKNUM, h.Point)
	e.Uint32(unix.NFTA_HOOK_PRIORITY, uint32(h.Priority))
	e.Close(hook)
}

// HookOf reads the hook in the description of a chain.
func HookOf(chain Attributes) Hook {
	hook := chain.Get(unix.NFTA_CHAIN_HOOK)
	return Hook{
		Type:     chain.Get(unix.NFTA_CHAIN_TYPE).String(),
		Point:    uint32(hook.Get(unix.NFTA_HOOK_HOOKNUM).Number()),
		Priority: int32(hook.Get(unix.NFTA_HOOK_PRIORITY).Number()),
	}
}

// DropPolicy reports whether the description of a chain has policy drop.
func DropPolicy(chain Attributes) bool {
	policy := chain.Get(unix.NFTA_CHAIN_POLICY)
	return policy != nil && policy.Number() == VerdictDrop
}

// Expressions yields the name and the data of each expression of an nftables rule.
func Expressions(rule Attributes) iter.Seq2[string, Attributes] {
	return func(yield func(string, Attributes) bool) {
		for _, e := range rule.Get(unix.NFTA_RULE_EXPRESSIONS).All() {
			if !yield(e.Get(unix.NFTA_EXPR_NAME).String(), e.Get(unix.NFTA_EXPR_DATA)) {
				return
			}
		}
	}
}

// Verdict returns the verdict that an nftables rule states, if any: an NF_ or
// NFT_ code, and the chain of a jump or goto.
func Verdict(rule Attributes) (code int32, chain string, ok bool) {
	for name, data := range Expressions(rule) {
		if v := data.Get(unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VERDICT); name == "immediate" && v != nil {
			return int32(v.Get(unix.NFTA_VERDICT_CODE).Number()), v.Get(unix.NFTA_VERDICT_CHAIN).String(), true
		}
	}
	return 0, "", false
}
