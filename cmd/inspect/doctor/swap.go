package doctor

import (
	"slices"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// maxNames bounds the Services that one finding names.
const maxNames = 5

// narrowings are the problems for which nftproxy serves less of a Service than kube-proxy does, each with its fix.
var narrowings = []struct{ reason, fix string }{
	{plan.ReasonFamilyClosed, "kube-proxy leaves that family open to all; add a range of it to spec.loadBalancerSourceRanges"},
	{plan.ReasonUnusableAddress, "kube-proxy serves that address; give the Service another"},
	{ruleset.ReasonContested, "kube-proxy picks either Service; give one of them another address or port"},
	{plan.ReasonOverLimit, "split the Service, or keep kube-proxy"},
	{model.ReasonInvalidValue, "correct that field"},
}

type swap struct {
	findings
	view *proxier.View
}

// Swap lists what replacing kube-proxy would close or change, given its
// configuration and a preview of its objects.
func Swap(o *options.Options, view *proxier.View) []Finding {
	s := swap{findings{check: "swap"}, view}
	names, problems := view.Names(nil), view.Summary().Problems
	for _, c := range narrowings {
		for _, name := range names {
			for _, problem := range problems[name] {
				if problem.Reason == c.reason {
					s.add(Warn, c.fix, "%s: %s", name, problem.Message)
				}
			}
		}
	}
	s.nodePorts()
	if o.Proxy.Mode == options.ModeIPVS {
		s.add(Note, "none, unless something pings them", "ClusterIPs no longer answer ping")
		s.about(Note, "none: each client chooses again once", "IPVS's affinity records are not carried over",
			func(p *ruleset.ServiceRules) bool { return p.Plan.Service.Affinity > 0 })
	}
	for _, w := range o.Warnings {
		s.add(Note, "none, unless you rely on that", "%s", w)
	}
	s.otherwise("closes and changes nothing for %s", model.Count(len(names), "Service"))
	return s.list
}

// about adds a finding if it affects any Service.
func (s *swap) about(level Level, fix, message string, affects func(*ruleset.ServiceRules) bool) {
	if names := s.view.Names(affects); len(names) > 0 {
		s.add(level, fix, "%s: %s", screen.List(names, maxNames), message)
	}
}

func (s *swap) nodePorts() {
	for _, family := range s.view.Host().WithoutNodePorts() {
		isNodePort := func(r ruleset.FrontendRules) bool { return r.IsNodePort() && r.Family() == family }
		s.about(Warn, "kube-proxy answers on every address then; add a range of that family to nodePortAddresses",
			family.String()+" NodePorts close, because nodePortAddresses gives that family no address",
			func(p *ruleset.ServiceRules) bool { return slices.ContainsFunc(p.Frontends, isNodePort) })
	}
}
