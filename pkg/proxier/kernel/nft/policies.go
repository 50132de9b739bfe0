package nft

import (
	"fmt"
	"slices"

	"github.com/google/nftables"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// DropPolicy is a base chain, in anyone's table, that drops what it does not accept.
type DropPolicy struct {
	// Table has its family in front, as in "inet filter".
	Table, Chain string
	Families     []model.Family
	// Forward is set for the forward hook; the other one is input.
	Forward bool
	// Bare is set if the chain has no rules, and so drops everything.
	Bare bool
}

// DropPolicies lists the input and forward chains whose policy is drop.
func DropPolicies() (list []DropPolicy, err error) {
	conn := new(nftables.Conn)
	chains, err := conn.ListChains()
	if err != nil {
		return nil, fmt.Errorf("list the nftables chains: %w", err)
	}
	kinds := map[nftables.TableFamily]DropPolicy{
		nftables.TableFamilyIPv4: {Table: "ip", Families: []model.Family{model.IPv4}},
		nftables.TableFamilyIPv6: {Table: "ip6", Families: []model.Family{model.IPv6}},
		nftables.TableFamilyINet: {Table: "inet", Families: slices.Clone(model.Families[:])},
	}
	for _, c := range chains {
		p, carriesIP := kinds[c.Table.Family]
		if !carriesIP || c.Hooknum == nil || c.Policy == nil || *c.Policy != nftables.ChainPolicyDrop {
			continue
		}
		if p.Forward = *c.Hooknum == *nftables.ChainHookForward; p.Forward || *c.Hooknum == *nftables.ChainHookInput {
			rules, err := conn.GetRules(c.Table, c) // fails on a rule that the library cannot decode
			p.Table, p.Chain, p.Bare = p.Table+" "+c.Table.Name, c.Name, err == nil && len(rules) == 0
			list = append(list, p)
		}
	}
	return list, nil
}
