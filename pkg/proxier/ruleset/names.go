package ruleset

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// name is what a sticky id is the hash of. It must never change, or an upgrade would lose all affinity records.
func (p stickyPool) name() string {
	protocol := strings.ToLower(p.protocol.String())
	return fmt.Sprintf("%s.%s.%d.%s.%s", label(p.service.Namespace), label(p.service.Name), p.port, protocol, p.which)
}

// comment returns "namespace/name:port" for an element's comment. It is cut to the length that nft accepts, so that a
// saved listing can be loaded again.
func comment(service model.Name, port string) string {
	const longest = 128
	text := label(service.Namespace) + "/" + label(service.Name)
	if port != "" {
		text += ":" + label(port)
	}
	return text[:min(len(text), longest)]
}

// label returns a DNS label as it is, and a digest of any other text. A Service from a file can have any name, and a
// quote or a semicolon in it would make nft misread its own listing.
func label(text string) string {
	odd := func(c rune) bool { return c != '-' && (c < '0' || c > '9') && (c < 'a' || c > 'z') }
	if len(text) <= 63 && !strings.ContainsFunc(text, odd) {
		return text
	}
	digest := sha256.Sum256([]byte(text))
	return fmt.Sprintf("_%x", digest[:12])
}
