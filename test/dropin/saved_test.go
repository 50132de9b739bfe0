package dropin

import (
	"net/http"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

// everyFeature adds source hashing, whose tables are slow to list.
func everyFeature(r *lab.Rig) []lab.Service {
	s := lab.NewService(20, r.A, r.B)
	s.ExternalIP, s.LoadBalancerIP, s.Ports, s.ExternalLocal = lab.IPs{}, lab.IPs{}, s.Ports[:1], true
	s.Annotations = map[string]string{model.BalanceAnnotation: string(model.BalanceSourceHash)}
	ports := lab.NewService(21, r.A, r.B)
	ports.Ports, ports.Annotations = []lab.Port{ports.Ports[0], otherPort}, s.Annotations
	return append(smallFeatures(r), s, ports)
}

var otherPort = lab.Port{Name: "other", Port: 81, TargetPort: lab.OtherPodPort}

// smallFeatures returns Services that together put something in each set. The
// first three have affinity.
func smallFeatures(r *lab.Rig) []lab.Service {
	var services []lab.Service
	add := func(edit func(*lab.Service)) {
		s := lab.NewService(len(services)+1, r.A, r.B)
		edit(&s)
		services = append(services, s)
	}
	counted := map[string]string{model.MetricsAnnotation: "true"}
	add(func(s *lab.Service) { s.AffinitySeconds = 600 })
	add(func(s *lab.Service) { s.AffinitySeconds, s.ExternalLocal = 86400, true })
	add(func(s *lab.Service) { s.AffinitySeconds, s.Annotations = 86400, counted })
	add(func(s *lab.Service) { s.Endpoints, s.Annotations = nil, counted })
	add(func(s *lab.Service) {
		s.Endpoints, s.ExternalLocal, s.InternalLocal, s.HealthCheckNodePort, s.Annotations = lab.AbsentEndpoints(1), true, true, 31000, counted
	})
	add(func(s *lab.Service) {
		s.SourceRanges = append(r.Outside.IP.Prefixes().Strings(), "11.0.0.0/9", "11.128.0.0/9", "0.0.0.0/8", "240.0.0.0/4", "::/8", "ff00::/8")
		s.Annotations = counted
	})
	add(func(s *lab.Service) {
		s.Endpoints, s.ExternalLocal, s.Ports = lab.AbsentEndpoints(20), true, s.Ports[:1]
		for i := range 10 {
			s.Endpoints[i].Node = r.Node.Name
		}
	})
	add(func(s *lab.Service) {
		s.Ports, s.Annotations = append(s.Ports, otherPort), map[string]string{model.SplitAnnotation: "b=5"}
	})
	add(func(s *lab.Service) { // the longest names, which start with a digit
		s.Namespace, s.Name, s.AffinitySeconds = strings.Repeat("0", 63), strings.Repeat("1", 63), 1
		s.Ports[0].Name = strings.Repeat("p", 63)
	})
	return services
}

func TestASavedRulesetLoadsAndIsTakenOver(t *testing.T) {
	t.Parallel()
	t.Run("every feature", func(t *testing.T) { saveAndLoad(lab.NewRig(t), everyFeature) })
	for name, flags := range map[string][]string{
		"NodeCIDR":            {lab.NFTablesMode, "--detect-local-mode=NodeCIDR", "--nodeport-addresses=192.168.0.0/24,fd00::/64,localhost"},
		"BridgeInterface":     {lab.NFTablesMode, "--detect-local-mode=BridgeInterface", "--pod-bridge-interface=" + lab.PodBridge, "--masquerade-all"},
		"InterfaceNamePrefix": {lab.NFTablesMode, "--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=" + lab.PodInterfacePrefix},
	} {
		t.Run(name, func(t *testing.T) { saveAndLoad(lab.NewRig(t), smallFeatures, flags...) })
	}
}

func saveAndLoad(r *lab.Rig, features func(*lab.Rig) []lab.Service, flags ...string) {
	services := features(r)
	sticky := services[:3]
	r.Apply(services...)
	r.Start(flags...)
	chosen := r.Choices(sticky...)

	// Packets renew a record by the rule's timeout, and nft refuses one
	// that would then outlast its own.
	sticky[0].AffinitySeconds, sticky[2].AffinitySeconds = 7200, 3600
	r.Apply(sticky...)
	r.AwaitAffinityTimeout(sticky[0])
	r.AwaitAffinityTimeout(sticky[2])
	r.WantChoices("with new timeouts", chosen, sticky...)

	saved, want := r.Node.NFT("list ruleset"), r.Node.Ruleset()
	r.Proxy.Kill()
	r.Node.NFT("flush ruleset")
	r.Node.NFT(saved)
	r.WantChoices("with the saved rules alone", chosen, sticky...)
	r.WantNoPod(r.Client, services[5].LoadBalancerIP.Both(lab.ServicePort))
	r.WantPod(r.Outside, r.Frontends(services[5]), "a", "b")
	r.WantPod(r.Outside, services[7].ClusterIP.Both(otherPort.Port), "a", "b")

	r.Proxy.Relaunch()
	r.Proxy.AwaitReady()
	r.WantChoices("after the takeover", chosen, sticky...)
	r.AwaitRuleset(want)
	r.AwaitMetric(0, lab.ProblemsMetric)
	r.WantQuietLog()

	// The maps that nft made serve on, and must be fit to save again.
	r.Lab.AddClient("rebooted", r.Node).Run(lab.Tool(r, "nft"), "-f", r.File("saved.nft", r.Node.NFT("list ruleset")))
}

func TestASavedFirewallKeepsOurAcceptRules(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A)
	s.ExternalLocal, s.HealthCheckNodePort = true, 31000
	plain := lab.NewService(2, r.A)
	r.Apply(s, plain)
	for _, tool := range []string{"iptables-nft", "ip6tables-nft"} {
		r.Node.Run(lab.Tool(t, tool), "-A", "INPUT", "-i", "lo", "-j", "ACCEPT")
		r.Node.Run(lab.Tool(t, tool), "-P", "INPUT", "DROP")
		r.Node.Run(lab.Tool(t, tool), "-P", "FORWARD", "DROP")
	}
	r.Start()
	r.AwaitPod(r.Outside, r.Frontends(plain), "a")
	saved, want := r.Node.NFT("list ruleset"), r.Node.Ruleset()

	r.Proxy.Kill()
	r.Node.NFT("flush ruleset")
	r.Node.NFT(saved)
	r.WantPod(r.Outside, r.Frontends(plain), "a")

	r.Proxy.Relaunch()
	r.Proxy.AwaitReady()
	r.AwaitRuleset(want)
	for _, to := range r.Node.IP.Both(s.HealthCheckNodePort) {
		r.Must(r.Outside.WantStatus("http://"+to.String(), http.StatusOK))
	}
	r.Node.Run(lab.Tool(t, "iptables-nft"), "-S")
	r.WantQuietLog()
}

// A firewall service that restarts loads its saved rules over the running proxy's.
func TestOldSavedRulesAreReplacedUnderARunningProxy(t *testing.T) {
	r := lab.NewRig(t)
	kept, deleted := lab.NewService(1, r.A), lab.NewService(2, r.A)
	kept.AffinitySeconds = 600
	r.Apply(kept, deleted)
	r.Start()
	r.WantPod(r.Client, r.Frontends(kept), "a")
	saved := r.Node.NFT("list ruleset")
	r.Proxy.Kill()
	r.Node.NFT("flush ruleset")

	kept.Endpoints = lab.Endpoints(r.B)
	r.Apply(kept)
	r.Delete(deleted)
	r.Start()

	var stays, goes *lab.Conn
	r.Frozen(func() {
		r.Node.NFT("flush ruleset\n" + saved)
		stays, goes = r.Client.DialUDP(kept.ClusterIP.At(lab.IPv4, lab.ServicePort)), r.Client.DialUDP(deleted.ClusterIP.At(lab.IPv4, lab.ServicePort))
		for _, c := range []*lab.Conn{stays, goes} {
			lab.Eventually(t, "the old rules", func() error { return c.Ask().WantPod("a") })
		}
	})
	r.AwaitPod(r.Client, r.Frontends(kept), "b")
	lab.Eventually(t, "the flow to a Service that changed", func() error { return stays.Ask().WantPod("b") })
	r.AwaitFlows(lab.UDP, deleted.ClusterIP.At(lab.IPv4, lab.ServicePort), 0)
}
