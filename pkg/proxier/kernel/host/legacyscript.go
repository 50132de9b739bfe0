package host

import (
	"regexp"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/xtables"
)

// savedTable is one table in the output of iptables-save.
type savedTable struct {
	name   string
	chains []string
	rules  []savedRule
	closed map[string]bool // the chains that refuse what no rule accepts
}

type savedRule struct {
	chain, target string
	spec          string // the line, without its "-A "
}

// savedWord matches one word of a rule. A quoted comment is one word, whatever it says.
var savedWord = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|\S+`)

// legacyScript turns the output of iptables-save into the input for
// "iptables-restore --noflush" that removes kube-proxy's part of it. It keeps
// what [xtables.RemoveLeftovers] keeps.
func legacyScript(saved string) string {
	var script strings.Builder
	for _, t := range parseSaved(saved) {
		if lines := t.removal(); len(lines) > 0 {
			script.WriteString("*" + t.name + "\n" + strings.Join(lines, "\n") + "\nCOMMIT\n")
		}
	}
	return script.String()
}

func parseSaved(saved string) (tables []*savedTable) {
	t := &savedTable{closed: make(map[string]bool)}
	for line := range strings.Lines(saved) {
		line = strings.TrimSpace(line)
		switch words := savedWord.FindAllString(line, -1); {
		case strings.HasPrefix(line, "*"):
			t = &savedTable{name: line[1:], closed: make(map[string]bool)}
			tables = append(tables, t)
		case len(words) < 2:
		case line[0] == ':':
			t.chains = append(t.chains, words[0][1:])
			t.closed[words[0][1:]] = words[1] == "DROP"
		case words[0] == "-A":
			t.addRule(words[1], words[2:], strings.TrimPrefix(line, "-A "))
		}
	}
	return tables
}

func (t *savedTable) addRule(chain string, words []string, spec string) {
	if i := slices.Index(words, "--comment"); i >= 2 && i+2 <= len(words) {
		words = slices.Delete(words, i-2, i+2) // -m comment --comment TEXT
	}
	r := savedRule{chain: chain, spec: spec}
	if i := slices.IndexFunc(words, func(w string) bool { return w == "-j" || w == "-g" }); i >= 0 && i+1 < len(words) {
		r.target = words[i+1]
		if i == 0 && (r.target == "DROP" || r.target == "REJECT") {
			t.closed[chain] = true
		}
	}
	t.rules = append(t.rules, r)
}

// doomed reports whether a chain is kube-proxy's and has no further use. Our
// accept rules cannot open a legacy firewall, so there kube-proxy's must stay.
func (t *savedTable) doomed(chain string) bool {
	opensFirewall := t.name == "filter" &&
		(chain == xtables.ForwardChain && t.closed["FORWARD"] || chain == xtables.HealthChain && t.closed["INPUT"])
	return xtables.IsKubeProxyChain(t.name, chain) && !opensFirewall
}

func (t *savedTable) removal() []string {
	var flush, unhook, remove []string
	shared := make(map[string]bool)
	for _, r := range t.rules {
		switch {
		case !t.doomed(r.target) || t.doomed(r.chain):
		case slices.Contains(xtables.BuiltinChains[:], r.chain) && r.target != xtables.MarkChain:
			unhook = append(unhook, "-D "+r.spec)
		default:
			shared[r.target] = true
		}
	}
	for _, chain := range t.chains {
		if !t.doomed(chain) || chain == xtables.MarkChain && shared[chain] {
			continue
		}
		flush = append(flush, ":"+chain+" - [0:0]")
		if !shared[chain] {
			remove = append(remove, "-X "+chain)
		}
	}
	return slices.Concat(flush, unhook, remove)
}
