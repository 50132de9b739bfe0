package ruleset

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// kube-proxy deletes objects whose names hold a slash or start with
// "affinity-", "service-" or "endpoint-", and fails if it cannot. No name here
// may be such.

// recordsName names an affinity map. Later versions take the records over by
// this name, so it must not change.
func recordsName(service model.Name, port *plan.Port, pool plan.Pool, target uint16) string {
	return fmt.Sprintf("%s%s.%s.%d", rule.RecordsPrefix, portName(service, port), pool, target)
}

func recallChain(service model.Name, port *plan.Port, pool plan.Pool) string {
	return "recall." + portName(service, port) + "." + pool.String()
}

func recordChain(service model.Name, port *plan.Port) string {
	return "record." + portName(service, port)
}

func portName(service model.Name, port *plan.Port) string {
	return fmt.Sprintf("%s.%s.%d.%s", label(service.Namespace), label(service.Name), port.Port, strings.ToLower(port.Protocol.String()))
}

// comment says whose a frontend is, within the length that nft can load.
func comment(service model.Name, port string) string {
	const longest = 128
	text := label(service.Namespace) + "/" + label(service.Name)
	if port != "" {
		text += ":" + label(port)
	}
	return text[:min(len(text), longest)]
}

// label returns a DNS label as it is, and a digest of any other text, which
// could otherwise make a listing that nft misreads.
func label(text string) string {
	odd := func(c rune) bool { return c != '-' && (c < '0' || c > '9') && (c < 'a' || c > 'z') }
	if len(text) <= 63 && !strings.ContainsFunc(text, odd) {
		return text
	}
	digest := sha256.Sum256([]byte(text))
	return fmt.Sprintf("_%x", digest[:12])
}
