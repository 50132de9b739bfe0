package ruleset

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// These sets are about the node, and not about frontends.
var (
	hostAddresses = &rule.Set{Name: "host-addresses", Comment: "the node's addresses, if the kernel lacks fib", Key: addrKey}

	// No rule reads these two. A restarted daemon answers health checks from them until it has reached the API
	// server, so their names and keys must not change.
	HealthChecks = &rule.Set{
		Name: "health-checks", Comment: "healthCheckNodePort, ready local endpoints, and a hash of the Service's name",
		Key: []rule.Column{rule.PortColumn, rule.NumberColumn, rule.IDColumn},
	}
	NodePortRanges = &rule.Set{
		Name: "nodeport-ranges", Comment: "address and length of each range in which health checks are answered",
		Key: []rule.Column{rule.AddrColumn, rule.NumberColumn},
	}

	nodeSets = []*rule.Set{hostAddresses, HealthChecks, NodePortRanges}
)

func (l *layout) fromHost() rule.Statement { return l.isLocal(saddr) }
func (l *layout) toHost() rule.Statement   { return l.isLocal(daddr) }

// isLocal matches the host's own addresses. It asks the kernel's routing table if it can, since a new address then
// counts at once. Without the fib module it uses a set that the daemon fills.
func (l *layout) isLocal(address rule.Field) rule.Statement {
	if l.NoFIB[l.family] {
		return rule.In{Key: rule.Key{address}, Set: hostAddresses}
	}
	return rule.IsLocal{Field: address.Source}
}

// elements lists the elements that follow from the settings.
func (s *Settings) elements() (list []elementChange) {
	add := func(e rule.Element) {
		c := elementChange{Object: e, Family: e.Frontend.Family()}
		if s.Families[c.Family] && !slices.Contains(list, c) {
			list = append(list, c)
		}
	}
	for _, addr := range s.LocalAddresses {
		add(rule.Element{Set: hostAddresses, Frontend: model.Frontend{Addr: addr}})
	}
	for _, p := range s.NodePorts {
		add(rule.Element{Set: NodePortRanges, Frontend: model.Frontend{Addr: p.Addr()}, Number: uint32(p.Bits())})
	}
	return list
}

// healthElements has one element for each family of a Service with a health check.
func (p *ServiceRules) healthElements() (list []elementChange) {
	check := p.HealthCheck()
	for _, family := range model.FamiliesIn(check.Families) {
		name := p.Plan.Service.Name
		list = append(list, elementChange{Family: family, Object: rule.Element{
			Set: HealthChecks, Frontend: model.Frontend{Port: check.Port}, Number: uint32(check.LocalReady[family]),
			ID: idOf(name.String()), Comment: comment(name, ""),
		}})
	}
	return list
}

// nodeElements writes what the step changes in the node's sets.
func (step *Step) nodeElements(w *writer) {
	if before := step.state.installedSettings; before != step.settings {
		w.replaceList(before.elements(), step.settings.elements())
	}
	for _, c := range step.Changes {
		w.replaceList(c.Old.healthElements(), c.New.healthElements())
	}
}

// replaceList writes the difference between two short lists, within one part.
func (w *writer) replaceList(before, after []elementChange) {
	w.endPartAt(partSize)
	for _, c := range before {
		if !slices.Contains(after, c) {
			w.Delete = append(w.Delete, c)
		}
	}
	for _, c := range after {
		if !slices.Contains(before, c) {
			w.Add = append(w.Add, c)
		}
	}
}

// StoredHealth is what an earlier run has left in [HealthChecks] and [NodePortRanges].
type StoredHealth struct {
	Checks map[model.Name]model.HealthCheck
	// Settings has only the families and the ranges of NodePorts.
	Settings Settings
}

// Add takes an element of either set.
func (h *StoredHealth) Add(family model.Family, e rule.Element) {
	h.Settings.Families[family] = true
	if e.Set == NodePortRanges {
		h.Settings.NodePorts = append(h.Settings.NodePorts, netip.PrefixFrom(e.Frontend.Addr, int(e.Number)))
		return
	}
	var name model.Name
	name.Namespace, name.Name, _ = strings.Cut(e.Comment, "/")
	check := h.Checks[name]
	check.Port = e.Frontend.Port
	check.Families[family] = true
	check.LocalReady[family] = int32(e.Number)
	if h.Checks == nil {
		h.Checks = map[model.Name]model.HealthCheck{}
	}
	h.Checks[name] = check
}
