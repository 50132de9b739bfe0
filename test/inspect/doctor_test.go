package inspect

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/cmd/inspect/doctor"
	"github.com/nftproxy/nftproxy/test/lab"
)

func runDoctor(r *lab.Rig, args ...string) lab.Result {
	r.Helper()
	return r.Command(slices.Concat([]string{"doctor"}, r.Args(args...))...)
}

func shell(r *lab.Rig, line string) { r.Node.Run("sh", "-c", line) }

// firewalld has the shape of that program's forward chain, with some rules before its zones.
func firewalld(rules string) string {
	return `table inet firewalld {
		chain filter_FORWARD_ZONES { }
		chain filter_FORWARD {
			type filter hook forward priority 10; policy accept
			ct state { established, related } accept
			iifname "lo" accept
			ct state invalid drop
			` + rules + `
			jump filter_FORWARD_ZONES
			reject with icmpx admin-prohibited
		}
	}`
}

func TestDoctorReadsAFirewallsExceptions(t *testing.T) {
	r := lab.NewRig(t)
	s := webService(r, 1, "web")
	r.Apply(s)
	r.Start()
	to := s.ClusterIP.At(lab.IPv4, 80)
	r.Node.NFT(firewalld("ct status dnat accept"))
	r.Client.AwaitPod(lab.TCP, to, "a")
	r.Command("doctor").Want(0, "FIT 0 failures, 0 warnings")

	r.Node.NFT("delete table inet firewalld\n" + firewalld(`iifname "eth9" accept`))
	r.Command("doctor").Want(0, "UNSURE", "UNKNOWN firewall cannot tell", "nftproxy trace").WantNo("OK firewall")
	r.Node.NFT("delete table inet firewalld")

	// The proxy's own accept rules leave the traffic of pods to the network plugin.
	shell(r, "iptables-nft -P FORWARD DROP")
	r.Client.AwaitVerdict(lab.TCP, to, lab.Dropped)
	r.AwaitCommand("FAIL firewall nftproxy accepts only masqueraded traffic", "doctor")
	shell(r, "iptables-nft -A FORWARD -s 10.244.0.0/16 -j ACCEPT")
	r.Client.AwaitPod(lab.TCP, to, "a")
	r.Command("doctor").Want(0, "FIT 0 failures, 0 warnings", "nftproxy keeps accept rules before")

	// Like kube-proxy, it has none in the back end that kubelet does not use.
	shell(r, "iptables-legacy -w -P FORWARD DROP")
	r.Command("doctor").Want(badNews, "nothing accepts forwarded Service traffic", "iptables-legacy")
	shell(r, "iptables-legacy -w -P FORWARD ACCEPT")
	shell(r, "iptables-nft -I FORWARD -m conntrack --ctstate NEW -j REJECT")
	r.Command("doctor").Want(badNews, "come too late, after iptables-nft table filter, chain FORWARD, rule 1")
}

func TestDoctorSeesAServiceCIDROverARealNetwork(t *testing.T) {
	r := lab.NewRig(t, lab.NFTablesMode)
	r.Apply(webService(r, 1, "web"))
	r.Start()
	shell(r, "ip route add 10.96.0.0/12 via 192.168.0.1; ip route add 10.96.1.1 via 192.168.0.1")
	r.Command("doctor").Want(0, "OK routes")
	shell(r, "ip route add 10.99.200.0/24 via 192.168.0.1")
	r.Command("doctor").Want(badNews, "FAIL routes ServiceCIDR 10.96.0.0/12 overlaps the route to 10.99.200.0/24 on eth0")
}

// kube-proxy 1.31 gives this chain another priority.
func TestDoctorTriesRulesBesideKubeProxysChains(t *testing.T) {
	r := lab.NewRig(t, lab.NFTablesMode)
	r.Node.NFT("table ip kube-proxy { chain filter-input { type filter hook input priority -110; }; }")
	runDoctor(r).Want(0, "OK features")
}

func TestDoctorNamesTheCause(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		fault func(*lab.Rig)
		want  []string
	}{
		"forwarding": {func(r *lab.Rig) { r.Node.Sysctl("net.ipv4.ip_forward", "0") },
			[]string{"FAIL forwarding net.ipv4.ip_forward is 0", "fix: sysctl -w net.ipv4.ip_forward=1"}},
		"iptables policy": {func(r *lab.Rig) { shell(r, "iptables-nft -P FORWARD DROP") },
			[]string{"FAIL firewall nothing accepts", "iptables-nft table filter, chain FORWARD (policy drop)",
				"or set mode: iptables"}},
		"legacy policy": {func(r *lab.Rig) {
			shell(r, "iptables-legacy -w -P FORWARD DROP; ip6tables-legacy -w -P INPUT DROP")
		},
			[]string{"iptables-legacy table filter, chain FORWARD (policy drop)",
				"WARN firewall nothing accepts health checks on port 10256"}},
		"nftables policy": {func(r *lab.Rig) { r.Node.NFT(foreignChain("filter", "forward", 0, "policy drop")) },
			[]string{"FAIL firewall", "nftables table inet other, chain c (policy drop)", "nft -a list chain inet other c"}},
		"a final reject": {func(r *lab.Rig) { r.Node.NFT(firewalld("")) },
			[]string{"FAIL firewall", "nftables table inet firewalld, chain filter_FORWARD, handle", "(reject)"}},
	} {
		t.Run(name, func(t *testing.T) {
			r := lab.NewRig(t, lab.NFTablesMode)
			s := webService(r, 1, "web")
			r.Apply(s)
			r.Start()
			r.Command("doctor").Want(0, "FIT 0 failures, 0 warnings", "the running daemon's")
			c.fault(r)
			if o := r.Client.Send(lab.Probe{To: s.ClusterIP.At(lab.IPv4, 80), Timeout: lab.DefaultTimeout / 6}); o.Verdict == lab.Answered {
				t.Fatalf("the Service is not broken: %v", o)
			}
			r.Command("doctor").Want(badNews, append(c.want, "UNFIT 1 failure")...)
		})
	}
}

func TestDoctorOnABridge(t *testing.T) {
	r := lab.NewRig(t, lab.NFTablesMode)
	r.Node.AddBridgedPod("bridged")
	runDoctor(r).Want(0, "OK br_netfilter on for cbr0")
	shell(r, "ip link set port5 type bridge_slave hairpin off")
	runDoctor(r).Want(badNews, "FAIL hairpin hairpin is off on 1 port of bridge cbr0, such as port5", "hairpinMode")
	shell(r, "ip link set cbr0 promisc on")
	runDoctor(r).Want(0, "OK hairpin")
	r.Node.Sysctl("net.bridge.bridge-nf-call-iptables", "0")
	runDoctor(r).Want(badNews, "FAIL br_netfilter net.bridge.bridge-nf-call-iptables is off", "cbr0",
		"fix: modprobe br_netfilter")
}

func TestDoctorKnowsWhoseThePortsAre(t *testing.T) {
	r := lab.NewRig(t)
	s := webService(r, 1, "web")
	s.ExternalLocal, s.HealthCheckNodePort = true, 31000
	r.Apply(s)
	p := r.Start()
	shell(r, "iptables-nft -P FORWARD DROP; iptables-nft -A FORWARD -s 10.244.0.0/16 -j ACCEPT")
	r.Outside.AwaitPod(lab.TCP, s.ClusterIP.At(lab.IPv4, 80), "a")
	runDoctor(r).Want(0, "OK ports 4 ports checked", "nftproxy keeps accept rules before")
	p.Stop()

	for _, addr := range []string{"127.0.0.1:10249", "192.168.0.11:31000", "192.168.0.11:30001"} {
		r.Node.Serve("squatter", netip.MustParseAddrPort(addr))
	}
	r.Node.Serve("harmless", r.Node.IP.At(lab.IPv4, 10249))
	runDoctor(r).Want(badNews, "UNFIT 2 failures",
		"listens on 127.0.0.1:10249, which metricsBindAddress needs", "sport = :10249",
		"listens on 192.168.0.11:31000, the spec.healthCheckNodePort of default/web",
		"WARN ports a process of user 0 listens on 192.168.0.11:30001, a NodePort of default/web")
	runDoctor(r, "--proxy-mode=nftables").Want(badNews, "nftables mode removes")
}

func TestDoctorFindsLeftoversAndChangesNothing(t *testing.T) {
	r := lab.NewRig(t, lab.NFTablesMode)
	shell(r, "iptables-nft -t nat -N KUBE-NODEPORTS; iptables-nft -t nat -N KUBE-SVC-1; iptables-legacy -w -t nat -N KUBE-SVC-1")
	state := func() string {
		return r.Node.Run("sh", "-c",
			"nft list ruleset; iptables-legacy -w -t nat -S; cat /proc/net/ip*_tables_names /proc/sys/net/netfilter/nf_conntrack_tcp_*")
	}
	before := state()
	runDoctor(r).Want(0, "kube-proxy left 2 iptables-nft chains (IPv4)", "kube-proxy left 1 iptables-legacy chain (IPv4)",
		"OK features")
	withoutTools := r.Node.NS.Command("env", "PATH=", lab.NFTProxy.Path(t), "doctor")
	lab.Exec(t, withoutTools).Want(0, "kube-proxy left 1 iptables-legacy chain (IPv4)")
	if after := state(); after != before {
		t.Errorf("the node was\n%s\nand is\n%s", before, after)
	}
}

func TestDoctorDoesNotDisturbTheDaemon(t *testing.T) {
	r := lab.NewRig(t, lab.NFTablesMode)
	r.Apply(webService(r, 1, "web"))
	p := r.Launch(lab.NFTProxy)
	for range 5 {
		runDoctor(r).WantNo("features the kernel refuses")
	}
	p.AwaitReady()
	runDoctor(r).Want(0)
	r.Command("status").Want(0, "repairs none")
	if strings.Contains(p.Log(), "Waiting") {
		t.Errorf("the daemon had to wait:\n%s", p.Log())
	}
}

func TestDoctorWithoutPrivileges(t *testing.T) {
	offline(lab.NewRig(t, lab.NFTablesMode), "doctor").Want(badNews, "FAIL capabilities nftproxy needs CAP_NET_ADMIN",
		"add NET_ADMIN", "UNKNOWN firewall cannot tell", "OK forwarding")
}

func TestDoctorForeseesTheSwap(t *testing.T) {
	r := lab.NewRig(t, lab.NFTablesMode)
	plain, ranged := webService(r, 1, "plain"), webService(r, 2, "ranged")
	loopback, rival := webService(r, 3, "loopback"), webService(r, 4, "rival")
	r.Apply(plain)
	runDoctor(r).Want(0, "OK swap closes and changes nothing for 1 Service")

	ranged.ClusterIP, ranged.LoadBalancerIP, ranged.SourceRanges = lab.ClusterIP(2), lab.LoadBalancerIP(2), []string{"198.51.100.0/24"}
	loopback.ExternalIP, loopback.AffinitySeconds, loopback.Ports[0].Protocol = lab.Loopback.Only(lab.IPv4), 60, lab.UDP
	rival.ExternalIP = plain.LoadBalancerIP
	r.Store.Apply(slices.Concat(ranged.Objects(), loopback.Objects(), rival.Objects())...)
	runDoctor(r, "--nodeport-addresses=192.168.0.0/24").Want(0,
		"default/ranged: spec.loadBalancerSourceRanges has no IPv6 range", "default/ranged: IPv6 NodePorts close",
		"default/loopback: spec.externalIPs: 127.0.0.1 is a loopback address",
		"default/rival: ExternalIP 172.24.0.1:80/TCP goes to Service default/plain")
	runDoctor(r, "--proxy-mode=iptables").Want(0).WantNo("IPv6 NodePorts close", "affinity records")
	runDoctor(r, "--proxy-mode=ipvs", "--ipvs-scheduler=lc").Want(0, "default/loopback: IPVS's affinity records",
		"--ipvs-scheduler")

	for _, f := range lab.Decode[doctor.Report](runDoctor(r, "--proxy-mode=ipvs", "-o", "json")).Findings {
		if (f.Level == doctor.OK) != (f.Fix == "") {
			t.Errorf("%+v: every finding but a pass must have a fix", f)
		}
	}
}

func TestDoctorTellsOfARejectedConfigurationWhileItIsBad(t *testing.T) {
	r := lab.NewRig(t)
	c := r.NewConfig("mode: nftables", lab.AsConfigMap)
	r.Start(c.Flag())
	c.Reload("mode: nftabels", "failure")
	r.Command("doctor").Want(badNews, "FAIL config the daemon rejected its configuration file", "nftabels",
		"a restart would fail")
	c.Set("mode: nftables")
	r.AwaitCommand("OK config", "doctor")
}
