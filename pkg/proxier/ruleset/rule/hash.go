package rule

import (
	"encoding/binary"
	"math/bits"
	"net/netip"
)

// HashOfSource returns what a [SourceHash] field with a modulus gives for a client.
func HashOfSource(client netip.Addr, modulus uint32) uint32 { return jhash(client.AsSlice(), modulus) }

// HashOfDest returns what a [DestHash] field with a modulus gives for a destination.
func HashOfDest(dest netip.AddrPort, modulus uint32) uint32 {
	// The kernel hashes whole 32-bit registers, so two zero bytes follow the port.
	return jhash(append(binary.BigEndian.AppendUint16(dest.Addr().AsSlice(), dest.Port()), 0, 0), modulus)
}

// jhash computes what the jhash expression does on a little-endian machine: Bob Jenkins' lookup3, scaled to the
// modulus by a multiplication. See nft_jhash_eval in
// https://github.com/torvalds/linux/blob/1795654f000568d36ff170a17f5b56df3503ada5/net/netfilter/nft_hash.c.
func jhash(data []byte, modulus uint32) uint32 {
	start := 0xdeadbeef + uint32(len(data)) + HashSeed
	s := [3]uint32{start, start, start}
	for {
		var block [12]byte
		data = data[copy(block[:], data):]
		for i := range s {
			s[i] += binary.LittleEndian.Uint32(block[4*i:])
		}
		if len(data) == 0 {
			break
		}
		for round, shift := range [...]int{4, 6, 8, 16, 19, 4} {
			a, b, c := &s[round%3], &s[(round+1)%3], &s[(round+2)%3]
			*a = (*a - *c) ^ bits.RotateLeft32(*c, shift)
			*c += *b
		}
	}
	for round, shift := range [...]int{14, 11, 25, 16, 4, 14, 24} {
		from, to := s[(round+1)%3], &s[(round+2)%3]
		*to = (*to ^ from) - bits.RotateLeft32(from, shift)
	}
	return uint32(uint64(s[2]) * uint64(modulus) >> 32)
}
