//go:build mips || mips64 || ppc64 || s390x

package rule

// The kernel hashes words in the machine's byte order, and hash.go computes the results of a little-endian machine.
// On a big-endian one, the affinity tokens that the daemon writes would not be those that packets look up. So this
// line fails to compile there, and the error shows its text.
var _ int = "nftproxy runs only on little-endian machines"
