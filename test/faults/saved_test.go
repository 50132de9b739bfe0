package faults

import (
	"fmt"
	"maps"
	"net/netip"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

// everyFeature adds source hashing, whose tables are slow to list.
func (r *rig) everyFeature() []lab.Service {
	s := service(20, r.a, r.b)
	s.ExternalIP, s.LoadBalancerIP, s.Ports, s.ExternalLocal = lab.IPs{}, lab.IPs{}, s.Ports[:1], true
	s.Annotations = map[string]string{model.BalanceAnnotation: string(model.BalanceSourceHash)}
	return append(r.smallFeatures(), s)
}

// smallFeatures returns Services that together put something in each set. The
// first three have affinity.
func (r *rig) smallFeatures() []lab.Service {
	var services []lab.Service
	add := func(edit func(*lab.Service)) {
		s := service(len(services)+1, r.a, r.b)
		edit(&s)
		services = append(services, s)
	}
	counted := map[string]string{model.MetricsAnnotation: "true"}
	add(func(s *lab.Service) { s.AffinitySeconds = 600 })
	add(func(s *lab.Service) { s.AffinitySeconds, s.ExternalLocal = 86400, true })
	add(func(s *lab.Service) { s.AffinitySeconds, s.Annotations = 86400, counted })
	add(func(s *lab.Service) { s.Endpoints, s.Annotations = nil, counted })
	add(func(s *lab.Service) {
		s.Endpoints, s.ExternalLocal, s.InternalLocal, s.HealthCheckNodePort, s.Annotations = absentEndpoints(1), true, true, 31000, counted
	})
	add(func(s *lab.Service) {
		s.SourceRanges = append(r.outside.IP.Prefixes().Strings(), "11.0.0.0/9", "11.128.0.0/9", "0.0.0.0/8", "240.0.0.0/4", "::/8", "ff00::/8")
		s.Annotations = counted
	})
	add(func(s *lab.Service) {
		s.Endpoints, s.ExternalLocal, s.Ports = absentEndpoints(20), true, s.Ports[:1]
		for i := range 10 {
			s.Endpoints[i].Node = r.node.Name
		}
	})
	add(func(s *lab.Service) { // the longest names, which start with a digit
		s.Namespace, s.Name, s.AffinitySeconds = strings.Repeat("0", 63), strings.Repeat("1", 63), 1
		s.Ports[0].Name = strings.Repeat("p", 63)
	})
	return services
}

// choice is what affinity is kept by.
type choice struct {
	from     *lab.Host
	protocol lab.Protocol
	to       netip.AddrPort
}

// choices connects to each Service often enough that chance cannot pass for affinity.
func (r *rig) choices(services ...lab.Service) map[choice]string {
	r.Helper()
	pods := map[choice]string{}
	for _, s := range services {
		for _, from := range []*lab.Host{r.client, r.outside, r.node.Host} {
			for _, p := range s.Ports {
				for _, to := range both(s.LoadBalancerIP, port) {
					o := connect(from, p.Protocol, to)
					r.must(o.Want(lab.Answered))
					pods[choice{from, p.Protocol, to}] = o.Pod
				}
			}
		}
	}
	return pods
}

// awaitRecords waits until the client pod's records for a Service have a timeout.
func (r *rig) awaitRecords(s lab.Service) {
	r.Helper()
	lab.Eventually(r, "the new timeout", func() error {
		records := r.node.Ruleset().Matching(s.Name + ".").Matching(`"expires"`)
		if right := records.Matching(fmt.Sprintf(`"timeout": %d,`, s.AffinitySeconds)); len(records) == 0 || len(right) != len(records) {
			return fmt.Errorf("%d of %d records have it", len(right), len(records))
		}
		return nil
	})
}

func TestASavedRulesetLoadsAndIsTakenOver(t *testing.T) {
	t.Parallel()
	t.Run("every feature", func(t *testing.T) { saveAndLoad(newRig(t), (*rig).everyFeature) })
	for name, flags := range map[string][]string{
		"NodeCIDR":            {nftablesMode, "--detect-local-mode=NodeCIDR", "--nodeport-addresses=192.168.0.0/24,fd00::/64,localhost"},
		"BridgeInterface":     {nftablesMode, "--detect-local-mode=BridgeInterface", "--pod-bridge-interface=" + lab.PodBridge, "--masquerade-all"},
		"InterfaceNamePrefix": {nftablesMode, "--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=" + lab.PodInterfacePrefix},
	} {
		t.Run(name, func(t *testing.T) { saveAndLoad(newRig(t), (*rig).smallFeatures, flags...) })
	}
}

func saveAndLoad(r *rig, features func(*rig) []lab.Service, flags ...string) {
	services := features(r)
	sticky := services[:3]
	r.apply(services...)
	r.start(flags...)
	chosen := r.choices(sticky...)

	// Packets renew a record by the rule's timeout, and nft refuses one
	// that would then outlast its own.
	sticky[0].AffinitySeconds, sticky[2].AffinitySeconds = 7200, 300
	r.apply(sticky...)
	r.awaitRecords(sticky[0])
	r.awaitRecords(sticky[2])
	r.wantChoices("with new timeouts", chosen, sticky)

	saved, want := r.nft("list ruleset"), r.node.Ruleset()
	r.proxy.Kill()
	r.nft("flush ruleset")
	r.nft(saved)
	r.wantChoices("with the saved rules alone", chosen, sticky)
	r.wantNoPod(r.client, both(services[5].LoadBalancerIP, port))
	r.wantPod(r.outside, r.frontends(services[5]), "a", "b")

	r.proxy.Relaunch()
	r.proxy.AwaitReady()
	r.wantChoices("after the takeover", chosen, sticky)
	r.awaitRuleset(want)
	r.awaitMetric(0, problems)
	r.wantQuietLog()

	// The maps that nft made serve on, and must be fit to save again.
	r.lab.AddClient("rebooted", r.node).Run(lab.Tool(r, "nft"), "-f", r.file("saved.nft", r.nft("list ruleset")))
}

func (r *rig) wantChoices(when string, want map[choice]string, services []lab.Service) {
	r.Helper()
	if got := r.choices(services...); !maps.Equal(got, want) {
		r.Errorf("%s, clients have moved: %v, want %v", when, got, want)
	}
}

func TestASavedFirewallKeepsOurAcceptRules(t *testing.T) {
	r := newRig(t)
	s := service(1, r.a)
	s.ExternalLocal, s.HealthCheckNodePort = true, 31000
	plain := service(2, r.a)
	r.apply(s, plain)
	for _, tool := range []string{"iptables-nft", "ip6tables-nft"} {
		r.node.Run(lab.Tool(t, tool), "-A", "INPUT", "-i", "lo", "-j", "ACCEPT")
		r.node.Run(lab.Tool(t, tool), "-P", "INPUT", "DROP")
		r.node.Run(lab.Tool(t, tool), "-P", "FORWARD", "DROP")
	}
	r.start()
	r.awaitPod(r.outside, r.frontends(plain), "a")
	saved, want := r.nft("list ruleset"), r.node.Ruleset()

	r.proxy.Kill()
	r.nft("flush ruleset")
	r.nft(saved)
	r.wantPod(r.outside, r.frontends(plain), "a")

	r.proxy.Relaunch()
	r.proxy.AwaitReady()
	r.awaitRuleset(want)
	for _, to := range both(r.node.IP, s.HealthCheckNodePort) {
		r.must(r.outside.WantStatus("http://"+to.String(), ok))
	}
	r.node.Run(lab.Tool(t, "iptables-nft"), "-S")
	r.wantQuietLog()
}

// A firewall service that restarts loads its saved rules over the running proxy's.
func TestOldSavedRulesAreReplacedUnderARunningProxy(t *testing.T) {
	r := newRig(t)
	kept, deleted := service(1, r.a), service(2, r.a)
	kept.AffinitySeconds = 600
	r.apply(kept, deleted)
	r.start()
	r.wantPod(r.client, r.frontends(kept), "a")
	saved := r.nft("list ruleset")
	r.proxy.Kill()
	r.nft("flush ruleset")

	kept.Endpoints = lab.Endpoints(r.b)
	r.apply(kept)
	r.store.Delete(deleted.Objects()...)
	r.start()

	var stays, goes *lab.Conn
	r.frozen(func() {
		r.nft("flush ruleset\n" + saved)
		stays, goes = r.client.DialUDP(kept.ClusterIP.At(lab.IPv4, port)), r.client.DialUDP(deleted.ClusterIP.At(lab.IPv4, port))
		for _, c := range []*lab.Conn{stays, goes} {
			lab.Eventually(t, "the old rules", func() error { return c.Ask().WantPod("a") })
		}
	})
	r.awaitPod(r.client, r.frontends(kept), "b")
	lab.Eventually(t, "the flow to a Service that changed", func() error { return stays.Ask().WantPod("b") })
	r.awaitFlows(lab.UDP, deleted.ClusterIP.At(lab.IPv4, port), 0)
}
