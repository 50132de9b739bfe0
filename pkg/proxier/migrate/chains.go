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

// drainChains stay until IPVS has no connection left, because Service addresses stay on kube-ipvs0 for that long.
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

// flush empties the chains. They jump to each other, and the kernel refuses to delete a chain that a rule refers
// to. The fixed chains go first, so that no packet enters a Service's chains while only some of them are empty.
func (l leftChains) flush(uses map[string]int) (changes []iptables.Change) {
	for _, name := range l.all() {
		if uses[name] > 0 {
			changes = append(changes, iptables.FlushChain(name))
		}
	}
	return changes
}

// deleteServices deletes the flushed chains of Services and endpoints, except any that another program's rule
// jumps to.
func (l leftChains) deleteServices(uses map[string]int) (changes []iptables.Change) {
	for _, name := range l.services {
		if n, exists := uses[name]; exists && n == 0 {
			changes = append(changes, iptables.DeleteChain(name))
		}
	}
	return changes
}

// deleteFixed deletes the fixed chains, and the jumps to them from the built-in chains.
func (l leftChains) deleteFixed(t iptables.Table) (changes []iptables.Change) {
	for _, name := range l.fixed {
		changes = append(changes, iptables.OwnedChain{Name: name, Hooks: iptables.Builtins[:]}.Remove(t)...)
	}
	return changes
}

// removable reports whether a removal would change anything. builtins holds the built-in chains and KUBE-SERVICES.
// An earlier removal may have had to spare chains that another program jumps to. Those do not count as leftovers,
// so a chain counts only if kube-proxy's own jumps lead to it, or nothing uses it.
func (l leftChains) removable(uses map[string]int, builtins iptables.Table) bool {
	hooked := func(r iptables.Rule) bool { return slices.Contains(l.fixed, r.Chain) }
	for _, chain := range builtins.Chains {
		if slices.ContainsFunc(chain.Rules, hooked) {
			return true
		}
	}
	return firewall.HasKubeProxyRules(builtins) || slices.ContainsFunc(l.all(), func(name string) bool { return uses[name] == 0 })
}

// eachRuleset calls visit for each table of each back end and family, and describes the chains that it counts.
// Table nat comes first. If filter were cleared first, kube-proxy's rules would for a moment translate connections
// that its filter rules should have dropped.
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

// clearTable removes kube-proxy's chains from a table, and returns how many went. A listing can miss chains while
// other programs write, so it lists and removes again until none is left or their number stops falling.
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

// remove flushes and deletes the chains by name. It never reads a Service's rules, which would take minutes in a
// large cluster.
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
