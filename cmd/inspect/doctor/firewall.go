package doctor

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/foreign"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
)

// Barrier is an input or forward chain that stops new connections by default.
type Barrier struct {
	Family  model.Family
	Forward bool
	// Rule describes the rule or policy that stops them, and List is the command that shows it.
	Rule, List string
	// Exceptions is set if an earlier rule, other than the proxy's, lets some of the connections pass.
	Exceptions bool
	// PodsPass is set if the chain is sure to let a connection from a pod's address pass.
	PodsPass bool
	// Managed is set if the proxy can add its accept rules to this chain. That holds for iptables' filter table, in the
	// back end (nft or legacy) in which the proxy keeps its chains. Accepting is set if the chain jumps to those rules
	// before Rule. Shadowed is set if the jump is there, but a connection does not reach it.
	Managed, Accepting, Shadowed bool
}

// iptablesDNAT is the priority at which iptables translates destinations.
const iptablesDNAT = -100

// surveyFirewalls follows a Service's connection through every other program's forward chain,
// and a health check through every input chain.
func (n *Node) surveyFirewalls(needs Needs) (err error) {
	reader := foreign.NewReader()
	defer reader.Close()
	home := firewall.Home()
	for _, family := range model.Families {
		chains, listErr := reader.BaseChains(family)
		err = errors.Join(err, listErr)
		for _, c := range chains {
			isOurs := rule.TableName(c.Table.Name).Ours()
			if !isOurs && (c.Point == unix.NF_INET_FORWARD || c.Point == unix.NF_INET_LOCAL_IN) {
				err = errors.Join(err, n.surveyChain(reader, c, family, home, needs))
			}
			if !isOurs && c.Type == iptables.NAT && c.Priority == iptablesDNAT && c.Table.IPTables() == "" {
				n.Ties = append(n.Ties, c.String())
			}
		}
	}
	return err
}

func (n *Node) surveyChain(reader *foreign.Reader, c foreign.BaseChain, family model.Family, home iptables.Backend, needs Needs) error {
	b := Barrier{Family: family, Forward: c.Point == unix.NF_INET_FORWARD}
	packet, ours := foreign.Packet{Family: family, Translated: true}, firewall.ForwardChain
	if !b.Forward {
		if needs.healthPort() == 0 {
			return nil
		}
		packet = foreign.Packet{
			Family: family, Protocol: model.TCP, Destination: netip.AddrPortFrom(netip.Addr{}, needs.healthPort()),
		}
		ours = firewall.HealthChain
	}
	fate, err := reader.Fate(c, packet, ours)
	n.Calico = n.Calico || slices.ContainsFunc(fate.Visited, func(chain string) bool {
		return strings.HasPrefix(chain, "cali-")
	})
	if err != nil || fate.Rule == nil {
		return err
	}
	b.Rule, b.List, b.Exceptions = fate.Rule.String(), fate.Rule.Chain.ListCommand(), fate.Exceptions
	b.Managed = c.Table.IPTables() != "" && c.Table.Name == iptables.Filter && c.Table.Legacy == (home == iptables.Legacy)
	b.Accepting = slices.Contains(fate.Visited, ours)
	rules, err := reader.Rules(c.Chain)
	b.Shadowed = !b.Accepting && slices.ContainsFunc(rules, func(r foreign.Rule) bool { return r.Target == ours })

	packet.Source = needs.somePod(family)
	fromPod, podErr := reader.Fate(c, packet, ours)
	b.PodsPass = fromPod.Rule == nil
	n.Barriers = append(n.Barriers, b)
	return errors.Join(err, podErr)
}

// natOrder notes other programs' nftables NAT chains at priority -100. In iptables and ipvs modes our DNAT is at -99,
// so such a chain always runs first. Under kube-proxy it ties with iptables' chain, and may have run second.
func (e examination) natOrder(f *findings) {
	for _, chain := range e.Ties {
		if e.needs.Settings.Gated {
			f.add(Note, "if it must not take connections to Services, give it a priority above -99",
				"%s runs before Services are translated; under kube-proxy it does so only if it is newer than iptables' chain", chain)
		}
	}
}

func (e examination) firewall(f *findings) {
	for _, b := range e.Barriers {
		if e.severity(b.Family) != OK {
			e.barrier(f, b)
		}
	}
	f.unknown(e.BarriersErr)
	f.otherwise("no input or forward chain drops by default")
}

func (e examination) barrier(f *findings, b Barrier) {
	level, traffic := Fail, "forwarded Service traffic"
	if !b.Forward {
		level, traffic = Warn, fmt.Sprintf("health checks on port %d", e.needs.healthPort())
	}
	const confirm = "; nftproxy trace shows whether real connections pass"
	fix := fmt.Sprintf("accept %s before that (%s)", traffic, b.List)
	// opened says that nftproxy should keep accept rules in this chain, which it does only in iptables and ipvs modes.
	opened := b.Managed && e.needs.Settings.Gated
	if b.Managed && !opened {
		fix += ", or set mode: iptables, in which nftproxy adds the rules"
	}
	switch {
	case !opened && b.Accepting:
		f.add(level, fix, "nftables mode removes kube-proxy's rules that accept %s before %s", traffic, b.Rule)
	case !opened && b.Exceptions:
		f.add(Unknown, fix+confirm,
			"cannot tell whether the firewall's own rules accept %s; what they do not is stopped by %s", traffic, b.Rule)
	case !opened:
		f.add(level, fix, "nothing accepts %s, so it is stopped by %s", traffic, b.Rule)
	case b.Shadowed:
		f.add(level, "move that rule to the end of its chain ("+b.List+")",
			"the rules that accept %s come too late, after %s", traffic, b.Rule)
	case !b.Accepting && e.serving():
		f.add(level, "see nftproxy status and the daemon's log",
			"nftproxy's rules that accept %s are missing before %s", traffic, b.Rule)
	case !b.Forward || b.PodsPass || e.needs.Settings.MasqueradeAll:
		f.add(OK, "", "nftproxy keeps accept rules before %s", b.Rule)
	case b.Exceptions:
		f.add(Unknown, "the network plugin should accept its pods' traffic"+confirm,
			"nftproxy accepts masqueraded traffic before %s; cannot tell whether other rules accept that of pods", b.Rule)
	default:
		if len(e.needs.LocalPods) == 0 {
			level = Warn
		}
		f.add(level, "have the network plugin accept its pods' traffic ("+b.List+")",
			"nftproxy accepts only masqueraded traffic, and nothing accepts that of pods, so it is stopped by %s", b.Rule)
	}
}
