// Package foreign reads other programs' rules for the diagnostic commands: those of nftables, iptables-nft and
// legacy iptables.
//
// It turns a rule into text without the nft tool, and works out what a chain would do to a new connection. It
// knows only the common expressions. Any other is shown by its name in brackets, and whether it matches a packet
// is unknown.
package foreign

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

var familyNames = map[uint8]string{
	unix.NFPROTO_IPV4: "ip", unix.NFPROTO_IPV6: "ip6", unix.NFPROTO_INET: "inet",
	unix.NFPROTO_BRIDGE: "bridge", unix.NFPROTO_NETDEV: "netdev", unix.NFPROTO_ARP: "arp",
}

// Table names a table.
type Table struct {
	netfilter.Table
	// Legacy is set for a table of legacy iptables.
	Legacy bool
}

func (t Table) String() string { return familyNames[t.Proto] + " " + t.Name }

// IPTables returns the command that owns the table, or "" unless it is one of iptables'.
func (t Table) IPTables() string {
	family := slices.Index(netfilter.Proto[:], t.Proto)
	if family < 0 || !slices.Contains([]string{"raw", "mangle", "nat", "filter", "security"}, t.Name) {
		return ""
	}
	id := iptables.ID{Backend: iptables.NFT, Family: model.Family(family)}
	if t.Legacy {
		id.Backend = iptables.Legacy
	}
	return id.Program()
}

// Chain names a chain.
type Chain struct {
	Table Table
	Name  string
}

func (c Chain) String() string {
	if tool := c.Table.IPTables(); tool != "" {
		return fmt.Sprintf("%s table %s, chain %s", tool, c.Table.Name, c.Name)
	}
	return fmt.Sprintf("nftables table %s, chain %s", c.Table, c.Name)
}

// ListCommand returns the command that shows the chain's rules, numbered as [Rule.String] does.
func (c Chain) ListCommand() string {
	if tool := c.Table.IPTables(); tool != "" {
		return fmt.Sprintf("%s -t %s -L %s -nv --line-numbers", tool, c.Table.Name, c.Name)
	}
	return fmt.Sprintf("nft -a list chain %s %s", c.Table, c.Name)
}

// BaseChain is a chain that a hook calls.
type BaseChain struct {
	Chain
	netfilter.Hook
	DropPolicy bool
}

// Reader reads each chain once, when it is first needed. So it is for one question,
// and does not notice later changes.
type Reader struct {
	socket netfilter.Socket
	legacy iptables.Conn
	rules  map[Chain][]Rule
}

// NewReader returns a reader that has read nothing yet.
func NewReader() *Reader { return &Reader{rules: map[Chain][]Rule{}} }

// Close releases the sockets.
func (r *Reader) Close() {
	r.socket.Close()
	r.legacy.Close()
}

// BaseChains lists the chains that see a family's packets, in the order of their priorities.
// If legacy iptables cannot be read, it returns the others with the error.
func (r *Reader) BaseChains(family model.Family) ([]BaseChain, error) {
	var chains []BaseChain
	for _, proto := range []uint8{netfilter.Proto[family], unix.NFPROTO_INET} {
		tables, tablesErr := r.list(netfilter.Table{Proto: proto}, unix.NFT_MSG_GETTABLE, "")
		all, chainsErr := r.list(netfilter.Table{Proto: proto}, unix.NFT_MSG_GETCHAIN, "")
		if err := cmp.Or(tablesErr, chainsErr); err != nil {
			return nil, fmt.Errorf("list the nftables chains: %w", err)
		}
		dormant := map[string]bool{}
		for _, t := range tables {
			dormant[t.Get(netfilter.AttrTable).String()] = netfilter.Dormant(t)
		}
		for _, c := range all {
			table := Table{Table: netfilter.Table{Proto: proto, Name: c.Get(netfilter.AttrTable).String()}}
			if hook := netfilter.HookOf(c); hook.Type != "" && !dormant[table.Name] {
				chains = append(chains, BaseChain{Chain{table, c.Get(unix.NFTA_CHAIN_NAME).String()}, hook, netfilter.DropPolicy(c)})
			}
		}
	}
	legacy, err := r.legacyChains(family)
	chains = append(chains, legacy...)
	slices.SortStableFunc(chains, func(a, b BaseChain) int { return cmp.Compare(a.Priority, b.Priority) })
	return chains, err
}

// Rules returns a chain's rules. One that has gone has none.
func (r *Reader) Rules(c Chain) ([]Rule, error) {
	if rules, known := r.rules[c]; known {
		return rules, nil
	}
	messages, err := r.list(c.Table.Table, unix.NFT_MSG_GETRULE, c.Name)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", c, err)
	}
	var rules []Rule
	for i, m := range messages {
		rule := decodeRule(c.Table, m, func(set string) []netfilter.Attributes { return r.elements(c.Table, set) })
		rule.Chain, rule.Number = c, i+1
		rules = append(rules, rule)
	}
	r.rules[c] = rules
	return rules, nil
}

// Rule returns the rule with a handle. If it has gone, only its place is known.
func (r *Reader) Rule(c Chain, handle uint64) (Rule, error) {
	rules, err := r.Rules(c)
	if i := slices.IndexFunc(rules, func(rule Rule) bool { return rule.Handle == handle }); i >= 0 {
		return rules[i], nil
	}
	return Rule{Chain: c, Handle: handle, Text: "since removed"}, err
}

// DropsInvalid returns the rule that drops invalid packets, in the named chain of
// iptables' table filter. It is nil if there is none, or if that cannot be read.
func (r *Reader) DropsInvalid(chains []BaseChain, name string) *Rule {
	for _, c := range chains {
		if c.Point != unix.NF_INET_FORWARD || c.Table.IPTables() == "" || c.Table.Name != iptables.Filter {
			continue
		}
		rules, _ := r.Rules(Chain{c.Table, name})
		for _, rule := range rules {
			if rule.Action == Drop && strings.Contains(rule.Text, "invalid") {
				return &rule
			}
		}
	}
	return nil
}

// elements returns a set's elements, or nil if it cannot be read. The result of a lookup in it is then unknown.
func (r *Reader) elements(t Table, set string) (elements []netfilter.Attributes) {
	messages, _ := r.list(t.Table, unix.NFT_MSG_GETSETELEM, set)
	for _, m := range messages {
		for _, element := range m.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			elements = append(elements, element)
		}
	}
	return elements
}

// list starts again if a commit interrupts it.
func (r *Reader) list(t netfilter.Table, operation int, name string) (list []netfilter.Attributes, err error) {
	err = netfilter.Repeat(10, netfilter.ErrInterrupted, func() error {
		list = nil
		return r.socket.List(t, operation, name, func(a netfilter.Attributes) { list = append(list, slices.Clone(a)) })
	})
	if err != nil {
		return nil, err
	}
	return list, nil
}
