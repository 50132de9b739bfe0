package buckets

import (
	"crypto/sha256"
	"fmt"
	"math"
	"math/bits"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
)

// sequence returns n consecutive addresses, as a node's IPAM hands them out.
func sequence(first string, n int) []netip.Addr {
	addrs := make([]netip.Addr, n)
	for i, addr := 0, netip.MustParseAddr(first); i < n; i, addr = i+1, addr.Next() {
		addrs[i] = addr
	}
	return addrs
}

// scattered returns n different addresses of 10.0.0.0/8.
func scattered(r *rand.Rand, n int) []netip.Addr {
	addrs := make([]netip.Addr, 0, n)
	for seen := map[netip.Addr]bool{}; len(addrs) < n; {
		v := r.Uint32()
		if addr := netip.AddrFrom4([4]byte{10, byte(v), byte(v >> 8), byte(v >> 16)}); !seen[addr] {
			seen[addr] = true
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

func pools(r *rand.Rand, n int) [][]netip.Addr {
	return [][]netip.Addr{sequence("10.244.1.2", n), sequence("fd00:10:244::2", n), scattered(r, n)}
}

func seeded() *rand.Rand { return rand.New(rand.NewPCG(1, 2)) }

func owners(addrs []netip.Addr, size int) []netip.Addr {
	out := make([]netip.Addr, size)
	for b, i := range Table(addrs, size) {
		out[b] = addrs[i]
	}
	return out
}

func finest(addrs []netip.Addr) []netip.Addr { return owners(addrs, Size(len(addrs), 0)) }

// lookup does what the kernel does with a client's hash.
func lookup(table []netip.Addr, hash uint32) netip.Addr {
	return table[uint64(hash)*uint64(len(table))>>32]
}

// moved returns the fraction of clients that change endpoint, among those that
// did not belong to gone.
func moved(before, after []netip.Addr, gone netip.Addr) float64 {
	var changed, total float64
	for hash, step := uint64(0), uint64(1<<32)/uint64(max(len(before), len(after))); hash < 1<<32; hash += step {
		if was := lookup(before, uint32(hash)); was != gone {
			total++
			if lookup(after, uint32(hash)) != was {
				changed++
			}
		}
	}
	return changed / total
}

// movedByRemoval takes one endpoint out of a pool whose table is before.
func movedByRemoval(addrs, before []netip.Addr, i int) float64 {
	return moved(before, finest(slices.Delete(slices.Clone(addrs), i, i+1)), addrs[i])
}

func shareRange(addrs []netip.Addr, size int) (least, most int) {
	shares := make([]int, len(addrs))
	for _, i := range Table(addrs, size) {
		shares[i]++
	}
	return slices.Min(shares), slices.Max(shares)
}

func TestSize(t *testing.T) {
	for _, c := range []struct{ endpoints, coarseness, want int }{
		{0, 0, 1}, {1, 0, 1}, {2, 0, 1024}, {64, 0, 1024}, {65, 0, 2048}, {128, 0, 2048}, {129, 0, 4096},
		{4096, 0, MaxSize}, {20000, 0, MaxSize}, {math.MaxInt, 0, MaxSize},
		{10, 1, 512}, {10, 6, 16}, {10, 7, 16}, {10, 1000, 16}, {20000, 5, 32768},
	} {
		if got := Size(c.endpoints, c.coarseness); got != c.want {
			t.Errorf("Size(%d, %d) = %d, want %d", c.endpoints, c.coarseness, got, c.want)
		}
	}
	for n := 1; n <= MaxSize; n++ {
		for coarseness := range 12 {
			if size := Size(n, coarseness); bits.OnesCount(uint(size)) != 1 || size < n || size > MaxSize {
				t.Fatalf("Size(%d, %d) = %d, want a power of two from the pool's size to MaxSize", n, coarseness, size)
			}
		}
	}
}

// If this fails, nodes will disagree during an upgrade: change the code back.
func TestTablesNeverChange(t *testing.T) {
	for _, c := range []struct {
		first                 string
		endpoints, coarseness int
		want                  string
	}{
		{"10.244.1.2", 2, 0, "dd1d1aba1f4a7d48"},
		{"10.244.1.2", 10, 0, "bdcf0711e0ab14e5"},
		{"10.244.1.2", 10, 4, "82095ac15834ec17"},
		{"10.244.1.2", 100, 0, "f53fda6d921ce728"},
		{"10.244.1.2", 5000, 0, "a54589fc62e01fc4"},
		{"fd00:10:244::2", 10, 0, "ce66dcee669c69f6"},
		{"fd00:10:244::2", 300, 1, "e14d3c2382b77a6a"},
	} {
		table := Table(sequence(c.first, c.endpoints), Size(c.endpoints, c.coarseness))
		if got := fmt.Sprintf("%.8x", sha256.Sum256(fmt.Append(nil, table))); got != c.want {
			t.Errorf("%d endpoints from %s, coarseness %d: digest %s, want %s", c.endpoints, c.first, c.coarseness, got, c.want)
		}
	}
}

func TestOrderAndRepeatsDoNotMatter(t *testing.T) {
	r := seeded()
	for _, n := range []int{1, 2, 10, 100, 1500} {
		addrs := scattered(r, n)
		shuffled := slices.Concat(addrs, addrs[:n/2])
		r.Shuffle(len(shuffled), func(i, j int) { shuffled[i], shuffled[j] = shuffled[j], shuffled[i] })
		input := slices.Clone(shuffled)
		if size := Size(n, 0); !slices.Equal(owners(addrs, size), owners(shuffled, size)) {
			t.Errorf("%d endpoints: another order gave another table", n)
		}
		if !slices.Equal(input, shuffled) {
			t.Errorf("%d endpoints: Table changed its input", n)
		}
	}
}

func TestSharesAreWithinTenPercentOfEven(t *testing.T) {
	r := seeded()
	for n := 1; n <= 4096; n += 1 + n/128*61 {
		for _, addrs := range pools(r, n) {
			size := Size(n, 0)
			even := float64(size) / float64(n)
			if least, most := shareRange(addrs, size); float64(least) < 0.9*even || float64(most) > 1.1*even {
				t.Errorf("%d endpoints from %s: shares of %d to %d buckets, want about %.1f", n, addrs[0], least, most, even)
			}
		}
	}
}

func TestEveryEndpointHasABucket(t *testing.T) {
	r := seeded()
	for _, n := range []int{2, 3, 16, 17, 100, 1024, 1025, 20000} {
		for _, coarseness := range []int{0, 1, 3, 16} {
			if least, _ := shareRange(scattered(r, n), Size(n, coarseness)); least == 0 {
				t.Errorf("%d endpoints, coarseness %d: an endpoint has no bucket", n, coarseness)
			}
		}
	}
}

func TestRemovingOneOfTenMovesFewOthers(t *testing.T) {
	r := seeded()
	all := pools(r, 10)
	for range 200 {
		all = append(all, scattered(r, 10))
	}
	for _, addrs := range all {
		before := finest(addrs)
		for i := range addrs {
			if got := movedByRemoval(addrs, before, i); got >= 0.03 {
				t.Errorf("removing %s from %s moved %.1f%% of the others' clients", addrs[i], addrs, 100*got)
			}
		}
	}
}

func TestRemovingOneMovesFewOthersAtAnySize(t *testing.T) {
	r := seeded()
	sizes := []int{257, 513, 1025, 2049, 4097, 20000} // the first four shrink their tables, as do 65 and 129
	for n := 2; n <= 130; n++ {
		sizes = append(sizes, n)
	}
	for _, n := range sizes {
		addrs := scattered(r, n)
		if got := movedByRemoval(addrs, finest(addrs), 0); got >= 0.08 {
			t.Errorf("removing one endpoint of %d moved %.1f%% of the others' clients", n, 100*got)
		}
	}
}

func TestAPoolThatOutgrowsItsTableKeepsItsClients(t *testing.T) {
	r := seeded()
	for _, c := range []struct{ from, to int }{{64, 65}, {60, 70}, {100, 200}, {10, 300}, {2048, 2049}} {
		for _, addrs := range pools(r, c.to) {
			before, after := finest(addrs[:c.from]), finest(addrs)
			if len(after) <= len(before) {
				t.Fatalf("%v: the table did not grow", c)
			}
			owed := 1 - float64(c.from)/float64(c.to) // to the new endpoints
			if got := moved(before, after, netip.Addr{}); got >= owed+0.08 {
				t.Errorf("%v: %.1f%% of the clients moved, and only %.1f%% had to", c, 100*got, 100*owed)
			}
		}
	}
}

func BenchmarkTable(b *testing.B) {
	for _, n := range []int{10, 100, 1000, 20000} {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			addrs := scattered(seeded(), n)
			for b.Loop() {
				Table(addrs, Size(n, 0))
			}
		})
	}
}
