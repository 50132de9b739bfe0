// Package buckets builds the consistent hash table of a source-hash pool.
//
// The kernel sends a client to bucket (jhash(client) * size) >> 32. Sizes are powers of two, so when a table doubles,
// the clients of bucket j land in buckets 2j and 2j+1. A table is built in three steps:
//
//  1. Each endpoint has its own pseudo-random sequence of buckets. The endpoints take turns to ask for their next
//     one, and a bucket goes to the first that asks. This is a rendezvous hash: an endpoint that comes or goes moves
//     no client between the others, but the shares are uneven.
//  2. Endpoints with too few buckets take some from those with too many, until every share is close to even.
//  3. While the table is smaller than wanted, each bucket is split in two, and step 2 is repeated. So a larger table
//     resembles the smaller one, and a pool that outgrows its table keeps most of its clients.
//
// Each split needs more evening out: when a pool of a thousand gains fifty endpoints, about a fifth of the clients
// move.
//
// Nodes that run different versions must agree on every table. Any change to the result, the constants included,
// moves clients during an upgrade.
package buckets

import (
	"encoding/binary"
	"math/bits"
	"net/netip"
	"slices"
)

// MaxSize is the size of the largest table.
const MaxSize = 1 << 16

const (
	// baseSize is the smallest table in which removing one endpoint of ten
	// reliably moves under 3% of the others' buckets. Smaller pools need it
	// too, since only tables split from the same base resemble each other.
	baseSize = 1024
	// A share may differ from even by one part in tolerance. Insisting on
	// exactly even shares would move more buckets whenever the pool changes.
	tolerance = 12
	// perEndpoint is the least number of buckets for each endpoint. With fewer, rounding a share to whole buckets
	// could exceed the tolerance.
	perEndpoint = 16
)

// Size returns the number of buckets for a pool. Each step of coarseness halves
// it, for as long as every endpoint still gets a bucket. Coarse tables are less
// even, and below 1024 buckets a change of size moves half of the clients or more.
func Size(endpoints, coarseness int) int {
	if endpoints <= 1 {
		return 1
	}
	endpoints = min(endpoints, MaxSize)
	finest := min(max(powerOfTwo(endpoints*perEndpoint), baseSize), MaxSize)
	return max(finest>>coarseness, powerOfTwo(endpoints))
}

// powerOfTwo rounds a positive n up to a power of two.
func powerOfTwo(n int) int { return 1 << bits.Len(uint(n-1)) }

// Table returns, for each of size buckets, an index into addrs. The address
// that a bucket gets depends only on the set of addresses: one that is repeated
// counts once, under its first index. The size must be a power of two, and
// addrs must not be empty.
func Table(addrs []netip.Addr, size int) []int {
	members := distinct(addrs)
	t := table{seeds: make([]uint64, len(members)), shares: make([]int, len(members))}
	for e, i := range members {
		t.seeds[e] = seed(addrs[i])
	}
	t.rendezvous(min(size, baseSize))
	for len(t.owners) < size {
		t.even(t.interimLimits())
		t.split()
	}
	t.even(t.limits())
	for b, e := range t.owners {
		t.owners[b] = members[e]
	}
	return t.owners
}

// distinct returns the first index of each address, in the addresses' order.
func distinct(addrs []netip.Addr) []int {
	order := make([]int, len(addrs))
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(i, j int) int { return addrs[i].Compare(addrs[j]) })
	return slices.CompactFunc(order, func(i, j int) bool { return addrs[i] == addrs[j] })
}

// table is a table under construction. Endpoints are numbered in address order.
type table struct {
	seeds  []uint64 // by endpoint
	shares []int    // by endpoint: how many buckets it owns
	owners []int    // by bucket
}

// choice returns the bucket that endpoint e asks for at a step of its sequence. It takes the top bits of a hash, as
// the kernel does, so in a table of twice the size it is one half of the same bucket.
func (t *table) choice(e int, step uint64) int {
	b, _ := bits.Mul64(mix(t.seeds[e]+step*0x9e3779b97f4a7c15), uint64(len(t.owners)))
	return int(b)
}

// rendezvous gives each bucket to the first endpoint that asks for it.
func (t *table) rendezvous(size int) {
	const nobody = -1
	t.owners = slices.Repeat([]int{nobody}, size)
	for step, free := uint64(0), size; free > 0; step++ {
		for e := range t.seeds {
			if b := t.choice(e, step); t.owners[b] == nobody {
				t.owners[b] = e
				t.shares[e]++
				free--
			}
		}
	}
}

// split doubles the table without moving a client.
func (t *table) split() {
	owners := make([]int, 2*len(t.owners))
	for b := range owners {
		owners[b] = t.owners[b/2]
	}
	t.owners = owners
	for e := range t.shares {
		t.shares[e] *= 2
	}
}

// limits returns, by endpoint, the bounds of a share in a finished table: the
// tolerance, or as near to even as whole buckets allow.
func (t *table) limits() (least, most []int) {
	size, n := len(t.owners), len(t.seeds)
	lower := min(size/n, ceilDiv(size*(tolerance-1), n*tolerance))
	upper := max(ceilDiv(size, n), size*(tolerance+1)/(n*tolerance))
	return slices.Repeat([]int{lower}, n), slices.Repeat([]int{upper}, n)
}

// interimLimits returns the bounds of each share in a table that is still to be split. Each endpoint has only a few
// buckets there. If all rounded their share alike, one more endpoint could lower the bound of all others at once, and
// move many clients. So each endpoint rounds with an offset that comes from its seed.
func (t *table) interimLimits() (least, most []int) {
	size, n := len(t.owners), len(t.seeds)
	least, most = make([]int, n), make([]int, n)
	for e, seed := range t.seeds {
		offset, _ := bits.Mul64(seed, uint64(n))
		share := (size + int(offset)) / n
		least[e], most[e] = share-1, share+1
	}
	return least, most
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

// even brings the shares within bounds. It first moves buckets from endpoints above their bounds to those below,
// since each such move helps two. Then it tops up those that are still below, and last trims those that are still
// above.
func (t *table) even(least, most []int) {
	t.transfer(least, most)
	t.transfer(least, least)
	t.transfer(most, most)
}

// transfer moves buckets from endpoints with more than keep to those with fewer than want, until either kind runs
// out. A taker asks for buckets in the order of its own sequence, so similar pools make similar moves.
func (t *table) transfer(want, keep []int) {
	var takers []int
	spare := 0
	for e, share := range t.shares {
		if share < want[e] {
			takers = append(takers, e)
		}
		spare += max(share-max(keep[e], 0), 0)
	}
	for step := uint64(0); spare > 0 && len(takers) > 0; step++ {
		remaining := takers[:0]
		for _, e := range takers {
			b := t.choice(e, step)
			if owner := t.owners[b]; t.shares[owner] > keep[owner] {
				t.owners[b] = e
				t.shares[owner]--
				t.shares[e]++
				spare--
			}
			if t.shares[e] < want[e] {
				remaining = append(remaining, e)
			}
		}
		takers = remaining
	}
}

func seed(addr netip.Addr) uint64 {
	b := addr.As16()
	return mix(mix(binary.BigEndian.Uint64(b[:8])+1) ^ binary.BigEndian.Uint64(b[8:]))
}

// mix is the finalizer of SplitMix64.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}
