package explain

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/cmd/inspect/doctor"
	"github.com/nftproxy/nftproxy/test/lab"
)

func (r *rig) doctor(args ...string) result {
	r.Helper()
	return r.nftproxy(slices.Concat([]string{"doctor"}, r.flags, args)...)
}

func (r *rig) shell(line string) { r.node.Run("sh", "-c", line) }

func TestDoctorNamesTheCause(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		fault func(*rig)
		want  []string
	}{
		"forwarding": {func(r *rig) { r.node.Sysctl("net.ipv4.ip_forward", "0") },
			[]string{"FAIL forwarding net.ipv4.ip_forward is 0", "fix: sysctl -w net.ipv4.ip_forward=1"}},
		"iptables policy": {func(r *rig) { r.shell("iptables-nft -P FORWARD DROP") },
			[]string{"FAIL firewall iptables-nft chain FORWARD has policy drop", "or set mode: iptables"}},
		"legacy policy": {func(r *rig) { r.shell("iptables-legacy -w -P FORWARD DROP; ip6tables-legacy -w -P INPUT DROP") },
			[]string{"FAIL firewall iptables-legacy chain FORWARD has policy drop", "WARN firewall ip6tables-legacy chain INPUT"}},
		"nftables policy": {func(r *rig) {
			r.shell("nft 'add table inet fw; add chain inet fw through { type filter hook forward priority 0; policy drop; }'")
		}, []string{"FAIL firewall nftables chain inet fw through has policy drop", "nft list chain inet fw through"}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			s := r.service(1, "web")
			r.files.Apply(s.Objects()...)
			r.start()
			r.nftproxy("doctor").want(0, "FIT 0 failures, 0 warnings", "the running daemon's")
			c.fault(r)
			if o := r.client.Send(lab.Probe{To: s.ClusterIP.At(lab.IPv4, 80), Timeout: lab.DefaultTimeout / 6}); o.Verdict == lab.Answered {
				t.Fatalf("the Service is not broken: %v", o)
			}
			r.nftproxy("doctor").want(badNews, append(c.want, "UNFIT 1 failure")...)
		})
	}
}

func TestDoctorOnABridge(t *testing.T) {
	r := newRig(t)
	r.node.AddBridgedPod("bridged")
	r.doctor().want(0, "OK br_netfilter on for cbr0")
	r.node.Sysctl("net.bridge.bridge-nf-call-iptables", "0")
	r.doctor().want(badNews, "FAIL br_netfilter net.bridge.bridge-nf-call-iptables is off", "cbr0", "fix: modprobe br_netfilter")
}

func TestDoctorKnowsWhoseThePortsAre(t *testing.T) {
	r := newRig(t, "--proxy-mode=iptables")
	s := r.service(1, "web")
	s.ExternalLocal, s.HealthCheckNodePort = true, 31000
	r.files.Apply(s.Objects()...)
	p := r.start()
	r.shell("iptables-nft -P FORWARD DROP")
	r.outside.AwaitPod(lab.TCP, s.ClusterIP.At(lab.IPv4, 80), "a")
	r.doctor().want(0, "OK ports 4 ports checked", "nftproxy keeps accept rules there")
	p.Stop()

	for _, addr := range []string{"127.0.0.1:10249", "192.168.0.11:31000", "192.168.0.11:30001"} {
		r.node.Serve("squatter", netip.MustParseAddrPort(addr))
	}
	r.node.Serve("harmless", r.node.IP.At(lab.IPv4, 10249))
	r.doctor().want(badNews, "UNFIT 2 failures",
		"listens on 127.0.0.1:10249, which metricsBindAddress needs", "sport = :10249",
		"listens on 192.168.0.11:31000, the spec.healthCheckNodePort of default/web",
		"WARN ports a process of user 0 listens on 192.168.0.11:30001, a NodePort of default/web")
	r.doctor("--proxy-mode=nftables").want(badNews, "nftables mode removes")
}

func TestDoctorFindsLeftoversAndChangesNothing(t *testing.T) {
	r := newRig(t)
	r.shell("iptables-nft -t nat -N KUBE-SERVICES; iptables-nft -t nat -N KUBE-POSTROUTING; iptables-legacy -w -t nat -N KUBE-POSTROUTING")
	state := func() string {
		return r.node.Run("sh", "-c", "nft list ruleset; iptables-legacy -w -t nat -S; cat /proc/net/ip*_tables_names /proc/sys/net/netfilter/nf_conntrack_tcp_*")
	}
	before := state()
	r.doctor().want(0, "kube-proxy left 2 iptables-nft chains (IPv4)", "kube-proxy left legacy iptables chains (IPv4)", "OK features")
	withoutTools := r.node.NS.Command("env", "PATH=", lab.NFTProxy.Path(t), "doctor")
	execute(t, withoutTools).want(badNews, "FAIL leftovers kube-proxy's legacy iptables chains (IPv4)", "fix: reboot the node")
	if after := state(); after != before {
		t.Errorf("the node was\n%s\nand is\n%s", before, after)
	}
}

func TestDoctorDoesNotDisturbTheDaemon(t *testing.T) {
	r := newRig(t)
	r.files.Apply(r.service(1, "web").Objects()...)
	p := r.node.LaunchProxy(lab.NFTProxy, r.flags...)
	for range 5 {
		r.doctor().wantNo("features the kernel refuses")
	}
	p.AwaitReady()
	r.doctor().want(0)
	r.nftproxy("status").want(0, "repairs none")
	if strings.Contains(p.Log(), "Waiting") {
		t.Errorf("the daemon had to wait:\n%s", p.Log())
	}
}

func TestDoctorWithoutPrivileges(t *testing.T) {
	newRig(t).offline("doctor").want(badNews, "FAIL capabilities nftproxy needs CAP_NET_ADMIN", "add NET_ADMIN", "WARN firewall not checked", "OK forwarding")
}

func TestDoctorForeseesTheSwap(t *testing.T) {
	r := newRig(t)
	plain, ranged, loopback, rival := r.service(1, "plain"), r.service(2, "ranged"), r.service(3, "loopback"), r.service(4, "rival")
	r.files.Apply(plain.Objects()...)
	r.doctor().want(0, "OK swap closes and changes nothing for 1 Service")

	ranged.ClusterIP, ranged.LoadBalancerIP, ranged.SourceRanges = lab.ClusterIP(2), lab.LoadBalancerIP(2), []string{"198.51.100.0/24"}
	loopback.ExternalIP, loopback.AffinitySeconds, loopback.Ports[0].Protocol = lab.Loopback.Only(lab.IPv4), 60, lab.UDP
	rival.ExternalIP = plain.LoadBalancerIP
	r.files.Apply(slices.Concat(ranged.Objects(), loopback.Objects(), rival.Objects())...)
	r.doctor("--nodeport-addresses=192.168.0.0/24").want(0,
		"default/ranged: spec.loadBalancerSourceRanges has no IPv6 range", "default/ranged: IPv6 NodePorts close",
		"default/loopback: spec.externalIPs: 127.0.0.1 is a loopback address", "default/loopback: affinity records",
		"default/rival: ExternalIP 172.24.0.1:80/TCP goes to Service default/plain")
	r.doctor("--proxy-mode=iptables").want(0, "default/loopback: UDP and SCTP NodePorts close on 127.0.0.1").wantNo("IPv6 NodePorts close")
	r.doctor("--proxy-mode=ipvs", "--ipvs-scheduler=lc").want(0, "fix: drain the node", "--ipvs-scheduler")

	for _, f := range decode[doctor.Report](r.doctor("--proxy-mode=ipvs", "-o", "json")).Findings {
		if (f.Level == doctor.OK) != (f.Fix == "") {
			t.Errorf("%+v: every finding but a pass must have a fix", f)
		}
	}
}
