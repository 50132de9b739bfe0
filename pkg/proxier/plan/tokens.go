package plan

import (
	"math"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// TokenBits is how many of a token's low bits the rules compare.
const TokenBits = 29

// Token returns the hash by which an affinity record names an endpoint. ruleset/affinity.go describes the records.
func Token(endpoint netip.AddrPort) uint32 { return rule.HashOfDest(endpoint, math.MaxUint32) }

// withDistinctTokens returns a pool of a Service with affinity, in which no two members have the same token. That is
// nearly always the whole pool. A client that was balanced to the second of two such members would be sent to the
// first at its next connection.
//
// The member with the most weight stays, so that the pool is never left with only members of weight zero.
func (b *builder) withDistinctTokens(port *Port, which Pool) Backends {
	token := func(member Backend) uint32 { return Token(member.Target()) % (1 << TokenBits) }
	pool := port.Backends(which)
	owners := make(map[uint32]int, len(pool))
	for i, member := range pool {
		t := token(member)
		if owner, taken := owners[t]; !taken || member.Weight > pool[owner].Weight {
			owners[t] = i
		}
	}
	if len(owners) == len(pool) {
		return pool
	}
	return slices.DeleteFunc(slices.Clone(pool), func(member Backend) bool {
		owner := pool[owners[token(member)]]
		if member == owner {
			return false
		}
		b.problem(ReasonOverLimit, "%s is not used, because affinity cannot tell it from %s, which has the same hash; replace either pod",
			member.Target(), owner.Target())
		if b.why != nil {
			b.why.Excluded = append(b.why.Excluded, Exclusion{
				Port: port.ServicePort, Pool: which, Target: member.Target(), Reason: "it has the same hash as " + owner.Target().String(),
			})
		}
		return true
	})
}
