package migrate

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
)

const (
	nodePortChain, ipvsNodePortChain = "KUBE-NODEPORTS", "KUBE-NODE-PORT"
	// ipvsInputChain keeps clients from the host's own ports on Service addresses.
	ipvsInputChain  = "KUBE-IPVS-FILTER"
	ipvsOutputChain = "KUBE-IPVS-OUT-FILTER"
)

// fixedChains lists, for each table, the chains that kube-proxy's iptables and
// ipvs modes make whatever the Services are, but for those that package firewall keeps.
var fixedChains = map[string][]string{
	iptables.NAT: {nodePortChain, ipvsNodePortChain, canaryChain, "KUBE-LOAD-BALANCER"},
	iptables.Filter: {
		"KUBE-SERVICES", "KUBE-EXTERNAL-SERVICES", canaryChain, ipvsNodePortChain,
		"KUBE-SOURCE-RANGES-FIREWALL", ipvsInputChain, ipvsOutputChain,
	},
	iptables.Mangle: {canaryChain},
}

var bothFamilies = model.PerFamily[bool]{true, true}

// drainChains stay for as long as IPVS has connections.
var drainChains = []string{ipvsInputChain, ipvsOutputChain}

// servicePrefixes start the names of the nat chains of a Service or an endpoint.
var servicePrefixes = []string{"KUBE-SVC-", "KUBE-SVL-", "KUBE-EXT-", "KUBE-XLB-", "KUBE-FW-", "KUBE-SEP-"}

// leftChains is what one table has of kube-proxy's chains, by name.
type leftChains struct{ fixed, services []string }

func classify(table string, uses map[string]int, keep []string) (left leftChains) {
	for _, name := range fixedChains[table] {
		if _, exists := uses[name]; exists && !slices.Contains(keep, name) {
			left.fixed = append(left.fixed, name)
		}
	}
	for name := range uses {
		startsName := func(prefix string) bool { return strings.HasPrefix(name, prefix) }
		if table == iptables.NAT && slices.ContainsFunc(servicePrefixes, startsName) {
			left.services = append(left.services, name)
		}
	}
	return left
}

func (l leftChains) all() []string { return slices.Concat(l.fixed, l.services) }

// flush empties the chains, the way in first. They refer to each other, so none
// could be deleted before.
func (l leftChains) flush(uses map[string]int) (changes []iptables.Change) {
	for _, name := range l.all() {
		if uses[name] > 0 {
			changes = append(changes, iptables.FlushChain(name))
		}
	}
	return changes
}

// deleteServices spares a chain that another program's rule refers to.
func (l leftChains) deleteServices(uses map[string]int) (changes []iptables.Change) {
	for _, name := range l.services {
		if n, exists := uses[name]; exists && n == 0 {
			changes = append(changes, iptables.DeleteChain(name))
		}
	}
	return changes
}

// deleteFixed deletes the jumps from the built-in chains too.
func (l leftChains) deleteFixed(t iptables.Table) (changes []iptables.Change) {
	for _, name := range l.fixed {
		changes = append(changes, iptables.OwnedChain{Name: name, Hooks: iptables.Builtins[:]}.Remove(t)...)
	}
	return changes
}

// removable reports whether a removal has work to do, given the built-in chains and KUBE-SERVICES.
// What an earlier one had to spare is neither hooked in nor unused.
func (l leftChains) removable(uses map[string]int, builtins iptables.Table) bool {
	hooked := func(r iptables.Rule) bool { return slices.Contains(l.fixed, r.Chain) }
	for _, chain := range builtins.Chains {
		if slices.ContainsFunc(chain.Rules, hooked) {
			return true
		}
	}
	return firewall.HasKubeProxyRules(builtins) || slices.ContainsFunc(l.all(), func(name string) bool { return uses[name] == 0 })
}

// eachRuleset adds up what visit counts in the tables of each back end and
// family. It goes to nat first, so that nothing is translated once its filters
// have gone.
func eachRuleset(families model.PerFamily[bool], visit func(iptables.ID) (int, error)) (counts []string, err error) {
	for _, backend := range iptables.Backends {
		for _, family := range model.FamiliesIn(families) {
			total := 0
			for _, table := range []string{iptables.NAT, iptables.Filter, iptables.Mangle} {
				n, failure := visit(iptables.ID{Backend: backend, Family: family, Name: table})
				total += n
				if failure != nil {
					err = errors.Join(err, failure)
					break
				}
			}
			if total > 0 {
				counts = append(counts, fmt.Sprintf("%s (%s)", model.Count(total, "iptables-"+backend.String()+" chain"), family))
			}
		}
	}
	return counts, err
}

func findChains(conn *iptables.Conn) ([]string, error) {
	return eachRuleset(bothFamilies, func(id iptables.ID) (int, error) {
		uses, err := conn.Uses(id)
		left := classify(id.Name, uses, nil)
		if err != nil || len(left.all()) == 0 {
			return 0, err
		}
		builtins, err := conn.Read(id, append(iptables.Builtins[:], firewall.GateChain)...)
		if err != nil || !left.removable(uses, builtins) {
			return 0, err
		}
		return len(left.all()), nil
	})
}

// removeChains deletes kube-proxy's chains but for keep. One that another program
// jumps to is emptied instead.
func removeChains(ctx context.Context, conn *iptables.Conn, families model.PerFamily[bool], keep []string) error {
	removed, err := eachRuleset(families, func(id iptables.ID) (int, error) { return clearTable(ctx, conn, id, keep) })
	for _, what := range removed {
		logRemoved(what)
	}
	return err
}

// clearTable returns how many chains went. A listing can miss chains while others
// write, so it goes round until that no longer lessens them.
func clearTable(ctx context.Context, conn *iptables.Conn, id iptables.ID, keep []string) (removed int, err error) {
	for before := 0; ; {
		uses, err := conn.Uses(id)
		if err != nil {
			return removed, err
		}
		left := classify(id.Name, uses, keep)
		remaining := len(left.all())
		removed += max(before-remaining, 0)
		if remaining == 0 || remaining == before {
			return removed, nil
		}
		before = remaining
		if err := left.remove(ctx, conn, id, uses); err != nil {
			return removed, err
		}
	}
}

// remove never reads a Service's rules, which would take minutes in a large cluster.
func (l leftChains) remove(ctx context.Context, conn *iptables.Conn, id iptables.ID, uses map[string]int) error {
	apply := func(changes []iptables.Change) error {
		_, err := conn.Edit(ctx, id, nil, func(iptables.Table) []iptables.Change { return changes })
		return err
	}
	if err := apply(l.flush(uses)); err != nil {
		return err
	}
	uses, err := conn.Uses(id)
	if err != nil {
		return err
	}
	if err := apply(l.deleteServices(uses)); err != nil {
		return err
	}
	_, err = conn.Edit(ctx, id, slices.Concat(iptables.Builtins[:], l.fixed), l.deleteFixed)
	return err
}
