package lab

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// Backend is one of the two implementations of iptables.
type Backend string

// The back ends.
const (
	IPTablesNFT    Backend = "nft"
	IPTablesLegacy Backend = "legacy"
)

// Backends lists both back ends.
var Backends = []Backend{IPTablesNFT, IPTablesLegacy}

// Tool returns the name of the back end's iptables program for a family.
func (b Backend) Tool(f Family) string {
	return [...]string{IPv4: "iptables-", IPv6: "ip6tables-"}[f] + string(b)
}

// ClosedFirewall drops by default, as on a node with Docker and a hardened INPUT chain. Only a proxy's accept
// rules let in Service traffic from outside, the answers of pods, and health checks.
const ClosedFirewall = `*filter
:INPUT DROP
:FORWARD DROP
-A INPUT -i lo -j ACCEPT
-A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A FORWARD -i veth+ -m conntrack --ctstate NEW -j ACCEPT
COMMIT
`

// Feed is Run with text on the program's standard input.
func (h *Host) Feed(input, name string, args ...string) string {
	h.t.Helper()
	return h.run(strings.NewReader(input), name, args)
}

// NFT runs an nft script, and returns its output.
func (h *Host) NFT(script string) string {
	h.t.Helper()
	return h.Feed(script, Tool(h.t, "nft"), "-f", "-")
}

// NFTListing lists every table with its handles, which change when anything is written again, and without
// elements or what traffic changes.
func (h *Host) NFTListing() string {
	h.t.Helper()
	return h.Run(Tool(h.t, "nft"), "--stateless", "--terse", "--handle", "list", "ruleset")
}

// Restore adds rules, in the form of iptables-save, to these families, or to both if none is named.
func (h *Host) Restore(b Backend, rules string, families ...Family) {
	h.t.Helper()
	if len(families) == 0 {
		families = Families
	}
	for _, f := range families {
		h.Feed(rules, Tool(h.t, b.Tool(f)+"-restore"), "--noflush", "--wait")
	}
}

// UseIPTables makes b the node's back end. It leaves the hint that kubelet leaves, and gives kube-proxy that
// back end's programs, as its image would choose them.
// It returns the folder of links to those programs.
func (n *Node) UseIPTables(b Backend) string {
	n.t.Helper()
	n.Restore(b, "*mangle\n:KUBE-IPTABLES-HINT -\n:KUBE-KUBELET-CANARY -\nCOMMIT\n")
	n.iptablesDir = n.t.TempDir()
	for _, f := range Families {
		for _, suffix := range []string{"", "-save", "-restore"} {
			name := strings.TrimSuffix(b.Tool(f), "-"+string(b)) + suffix
			n.check(os.Symlink(Tool(n.t, b.Tool(f)+suffix), filepath.Join(n.iptablesDir, name)))
		}
	}
	return n.iptablesDir
}

// saveNoise is the lines of iptables-save that say nothing: comments, and built-in chains that accept.
var saveNoise = regexp.MustCompile(`^(#|COMMIT|:[A-Z]+ ACCEPT)`)

// IPTables lists the chains and rules of both families, sorted, each after its family and table:
// "IPv4 filter -A FORWARD -j KUBE-FORWARD".
func (h *Host) IPTables(b Backend) (lines []string) {
	h.t.Helper()
	for _, f := range Families {
		table := ""
		for line := range strings.Lines(h.save(b, f)) {
			line, _, _ = strings.Cut(strings.TrimSpace(line), " [") // counters
			switch {
			case strings.HasPrefix(line, "*"):
				table = line[1:]
			case !saveNoise.MatchString(line):
				lines = append(lines, fmt.Sprint(f, " ", table, " ", line))
			}
		}
	}
	slices.Sort(lines)
	return lines
}

// save waits for a listing in which the program understands everything. One that
// reads while chains come and go can see a base chain twice, and call it incompatible.
func (h *Host) save(b Backend, f Family) (listing string) {
	h.t.Helper()
	program := b.Tool(f) + "-save"
	Eventually(h.t, program, func() error {
		listing = h.Run(Tool(h.t, program))
		if strings.Contains(listing, "incompatible") {
			return errors.New(listing)
		}
		return nil
	})
	return listing
}
