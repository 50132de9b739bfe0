package dropin

import (
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/test/lab"
)

const kubeletHint = "*mangle\n:KUBE-IPTABLES-HINT -\nCOMMIT\n"

// iptablesNode is a node whose host uses one back end, with two Services.
type iptablesNode struct {
	*lab.Rig
	backend    lab.Backend
	web, local lab.Service
}

func newIPTablesNode(r *lab.Rig, backend lab.Backend, web, local int) *iptablesNode {
	n := &iptablesNode{r, backend, lab.NewService(web, r.A), lab.NewService(local, r.A).WithHealthCheck()}
	r.Apply(n.web, n.local)
	return n
}

// eachIPTablesNode runs a test on a fresh node of each back end, where kubelet has run and no proxy yet.
func eachIPTablesNode(t *testing.T, test func(*iptablesNode)) {
	t.Parallel()
	for _, backend := range lab.Backends {
		t.Run(string(backend), func(t *testing.T) {
			n := newIPTablesNode(lab.NewRig(t), backend, 1, 2)
			n.Node.Restore(backend, kubeletHint)
			test(n)
		})
	}
}

// startBare starts nftproxy as its image does, with no programs on PATH.
func (n *iptablesNode) startBare(flags ...string) {
	n.Helper()
	n.StartUnder([]string{"env", "PATH=/nowhere"}, flags...)
}

func (n *iptablesNode) filter(rules string, families ...lab.Family) {
	n.Helper()
	n.Node.Restore(n.backend, "*filter\n"+rules+"\nCOMMIT\n", families...)
}

func (n *iptablesNode) otherBackend() lab.Backend {
	return lab.Backends[1-slices.Index(lab.Backends, n.backend)]
}

func (n *iptablesNode) rulesWith(backend lab.Backend, text string) []string {
	return slices.DeleteFunc(n.Node.IPTables(backend), func(line string) bool { return !strings.Contains(line, text) })
}

func (n *iptablesNode) awaitRules(backend lab.Backend, text string, want []string) {
	n.Helper()
	lab.Eventually(n, "the rules with "+text, func() error {
		if got := n.rulesWith(backend, text); !slices.Equal(got, want) {
			return fmt.Errorf("iptables-%s (-want +got):\n%s", backend, cmp.Diff(want, got))
		}
		return nil
	})
}

// firewallShapes are ways in which hosts refuse what they have not accepted. Each follows firewallBasics.
var firewallShapes = map[string]string{
	"a drop policy":       ":INPUT DROP\n:FORWARD DROP",
	"a chain that drops":  ":LAST -\n-A LAST -j DROP\n-A INPUT -j LAST\n-A FORWARD -j LAST",
	"a reject of the new": "-A INPUT -m conntrack --ctstate NEW -j REJECT\n-A FORWARD -m conntrack --ctstate NEW -j REJECT",
}

const firewallBasics = `-A INPUT -i lo -j ACCEPT
-A INPUT -i control -j ACCEPT
-A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT
`

// wantOnlyServicesOpen checks a closed firewall from outside.
func (n *iptablesNode) wantOnlyServicesOpen() {
	n.Helper()
	n.AwaitPod(n.Outside, n.Node.IP.Both(n.web.NodePort()), "a")
	for _, to := range n.Node.IP.Both(n.local.HealthCheckNodePort) {
		lab.Eventually(n, "the health check", func() error { return n.Outside.WantStatus("http://"+to.String(), http.StatusOK) })
	}
	n.wantRestClosed()
}

func (n *iptablesNode) wantRestClosed() {
	n.Helper()
	n.WantNoPod(n.Outside, slices.Concat(n.A.IP.Both(lab.PodPort), n.Node.IP.Both(lab.PodPort)))
}

// closeFirewall also starts a server on the node, which the firewall is there to hide.
func (n *iptablesNode) closeFirewall(backend lab.Backend, shape string) {
	n.Helper()
	n.Node.AddHostPod("private")
	n.WantPod(n.Outside, n.Node.IP.Both(lab.PodPort), "private")
	n.WantPod(n.Outside, n.A.IP.Both(lab.PodPort), "a")
	n.Node.Restore(backend, "*filter\n"+firewallBasics+firewallShapes[shape]+"\nCOMMIT\n")
}

func TestServicesPassAFirewallWhicheverStartsFirst(t *testing.T) {
	t.Parallel()
	for shape := range firewallShapes {
		t.Run("before "+shape, func(t *testing.T) {
			eachIPTablesNode(t, func(n *iptablesNode) {
				n.startBare()
				n.closeFirewall(n.backend, shape)
				n.wantOnlyServicesOpen()
				n.WantQuietLog()
			})
		})
		t.Run("after "+shape, func(t *testing.T) {
			eachIPTablesNode(t, func(n *iptablesNode) {
				n.closeFirewall(n.backend, shape)
				n.startBare()
				n.wantOnlyServicesOpen()
			})
		})
	}
}

func TestChainsAreInPlaceWhenTheNodeIsReady(t *testing.T) {
	eachIPTablesNode(t, func(n *iptablesNode) {
		n.startBare()
		n.Proxy.Kill()
		var want []string
		for _, f := range lab.Families {
			for _, line := range []string{
				`filter -A FORWARD -m comment --comment "kubernetes forwarding rules" -j KUBE-FORWARD`,
				`filter -A INPUT -m comment --comment "kubernetes health check service ports" -j KUBE-NODEPORTS`,
				`filter -A KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP`,
				`filter -A KUBE-NODEPORTS -p tcp -m comment --comment "health check node port" -m tcp --dport 31002 -j ACCEPT`,
				`nat -A KUBE-MARK-MASQ -j MARK --set-xmark 0x4000/0x4000`,
			} {
				want = append(want, fmt.Sprint(f, " ", line))
			}
		}
		got := n.Node.IPTables(n.backend)
		for _, line := range want {
			if !slices.Contains(got, line) {
				n.Errorf("%s is missing from\n%s", line, strings.Join(got, "\n"))
			}
		}
		if stray := n.Node.IPTables(n.otherBackend()); len(stray) > 0 {
			n.Errorf("the back end that the host does not use has %q", stray)
		}
	})
}

func TestPluginsFindTheMarkChainBeforeKubeletHasRun(t *testing.T) {
	t.Parallel()
	for _, backend := range lab.Backends {
		t.Run(string(backend), func(t *testing.T) {
			n := newIPTablesNode(lab.NewRig(t), backend, 1, 2)
			n.startBare()
			n.filter("-A FORWARD -j ACCEPT")
			n.awaitMarkChain()
			n.wantHostPortHairpin()
		})
	}
}

// Format 2 kept accept rules in any back end that had a firewall.
func TestAnUpgradeTakesOurRulesOutOfTheOtherBackEnd(t *testing.T) {
	eachIPTablesNode(t, func(n *iptablesNode) {
		n.closeFirewall(n.otherBackend(), "a drop policy")
		n.StartProgram(lab.Format2)
		n.wantOnlyServicesOpen()
		n.Proxy.Stop()
		n.startBare()
		n.WantNoPod(n.Outside, n.Node.IP.Both(n.web.NodePort()))
		n.Command("doctor").Want(2, "accept forwarded Service traffic")
	})
}

// A firewall's reload deletes kubelet's hint too, and kubelet takes a minute to write it again.
func TestChainsStayInTheirBackEndThroughAFlush(t *testing.T) {
	eachIPTablesNode(t, func(n *iptablesNode) {
		n.startBare()
		want := n.rulesWith(n.backend, "-A ")
		n.Frozen(func() {
			n.Node.Restore(n.backend, "*mangle\n-F\n-X\nCOMMIT\n*filter\n-F\n-X\nCOMMIT\n*nat\n-F\n-X\nCOMMIT\n")
		})
		n.awaitRules(n.backend, "-A ", want)
		n.WantPod(n.Outside, n.Frontends(n.web), "a")
	})
}

// Only a flow's first packet meets the gate.
func TestAFlowThatBeganWithoutTheGateIsTranslated(t *testing.T) {
	eachIPTablesNode(t, func(n *iptablesNode) {
		n.startBare()
		var flow *lab.Conn
		n.Frozen(func() {
			n.Node.Restore(n.backend, "*nat\n-F\n-X\nCOMMIT\n")
			flow = n.Client.DialUDP(n.web.ClusterIP.At(lab.IPv4, lab.ServicePort))
			if flow.Ask().WantPod("a") == nil {
				n.Fatal("the flow was translated without the gate")
			}
		})
		lab.Eventually(n, "the flow to reach its pod", func() error { return flow.Ask().WantPod("a") })
	})
}

// Another program holds the lock of legacy iptables, which is in need of repair.
func TestNoChangeWaitsForTheIPTablesLock(t *testing.T) {
	n := newIPTablesNode(lab.NewRig(t), lab.IPTablesLegacy, 1, 2)
	n.Node.Restore(n.backend, kubeletHint)
	path := n.File("xtables.lock", "")
	n.StartUnder([]string{"env", "XTABLES_LOCKFILE=" + path})
	lock, err := os.Open(path)
	n.Must(err)
	defer lock.Close()
	n.Must(unix.Flock(int(lock.Fd()), unix.LOCK_EX))
	n.filter("-F KUBE-FORWARD")

	cidr := lab.ServiceCIDRObject()
	cidr.Name, cidr.Spec.CIDRs = "more", []string{"10.200.0.0/16"}
	n.web.Endpoints = lab.Endpoints(n.B)
	n.Store.Apply(append(n.web.Objects(), cidr)...)
	n.AwaitPod(n.Client, n.Frontends(n.web), "b")
	n.web.Endpoints = lab.Endpoints(n.C)
	n.Apply(n.web)
	n.AwaitPod(n.Client, n.Frontends(n.web), "c")
	if strings.Contains(n.Proxy.Log(), "release "+path) {
		t.Error("the changes came only after a pass had given up on the lock")
	}
}

func TestChainsFollowKubeletsHint(t *testing.T) {
	n := newIPTablesNode(lab.NewRig(t), lab.IPTablesLegacy, 1, 2)
	n.startBare()
	want := n.rulesWith(lab.IPTablesNFT, "KUBE-")
	n.Node.Restore(lab.IPTablesLegacy, "*mangle\n:KUBE-IPTABLES-HINT -\nCOMMIT\n")
	want = append(want, "IPv4 mangle :KUBE-IPTABLES-HINT -", "IPv6 mangle :KUBE-IPTABLES-HINT -")
	slices.Sort(want)
	n.awaitRules(lab.IPTablesLegacy, "KUBE-", want)
	n.awaitRules(lab.IPTablesNFT, "KUBE-FORWARD", nil)
	n.WantPod(n.Outside, n.Frontends(n.web), "a")
}

func (n *iptablesNode) awaitMarkChain() {
	n.Helper()
	const rule = " nat -A KUBE-MARK-MASQ -j MARK --set-xmark 0x4000/0x4000"
	n.awaitRules(n.backend, "-A KUBE-MARK-MASQ", []string{"IPv4" + rule, "IPv6" + rule})
}

// wantHostPortHairpin writes the rules of the portmap plugin with "externalSetMarkChain": "KUBE-MARK-MASQ".
func (n *iptablesNode) wantHostPortHairpin() {
	n.Helper()
	const hostPort = 8888
	for _, f := range lab.Families {
		n.Node.Restore(n.backend, fmt.Sprintf(`*nat
:CNI-DN-B -
-A PREROUTING -m addrtype --dst-type LOCAL -p tcp --dport %d -j CNI-DN-B
-A CNI-DN-B -s %s -j KUBE-MARK-MASQ
-A CNI-DN-B -p tcp -j DNAT --to-destination %s
COMMIT
`, hostPort, n.B.IP[f], n.B.IP.At(f, lab.PodPort)), f)
	}
	n.AwaitPod(n.B.Host, n.Node.IP.Both(hostPort), "b")
}

func TestAPodReachesItsOwnHostPort(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{lab.IPTablesMode, lab.IPVSMode} {
		t.Run(mode, func(t *testing.T) {
			eachIPTablesNode(t, func(n *iptablesNode) {
				n.startBare(mode)
				n.wantHostPortHairpin()
			})
		})
	}
}

// routeAsymmetrically returns a client whose packets go straight to pod B, while the answers pass the node.
// Conntrack there sees half of each connection, and finds that invalid.
func (n *iptablesNode) routeAsymmetrically() *lab.Host {
	n.Helper()
	client := n.Lab.AddClient("asymmetric", n.Node)
	client.Run("ip", "link", "add", "side", "address", "02:00:00:00:00:01", "type", "veth",
		"peer", "name", "side", "address", "02:00:00:00:00:02", "netns", n.B.NS.Path())
	n.B.Run("ip", "link", "set", "side", "up")
	n.B.Sysctl("net.ipv4.conf.all.rp_filter", "0")
	n.B.Sysctl("net.ipv4.conf.side.rp_filter", "0")
	client.Sysctl("net.ipv4.conf.all.rp_filter", "0")
	client.Sysctl("net.ipv4.conf."+lab.Uplink+".rp_filter", "0")
	client.Run("ip", "link", "set", "side", "up")
	for _, f := range lab.Families {
		pod := n.B.IP[f].String()
		client.Run("ip", "neighbour", "add", pod, "lladdr", "02:00:00:00:00:02", "dev", "side")
		client.Run("ip", "route", "add", pod, "dev", "side", "src", client.IP[f].String())
	}
	return client
}

func (n *iptablesNode) wantExceptionToInvalidDrop(backend lab.Backend) {
	n.Helper()
	client := n.routeAsymmetrically()
	n.WantNoPod(client, n.B.IP.Both(lab.PodPort))
	for _, f := range lab.Families {
		n.Node.Run(backend.Tool(f), "--wait", "-I", "FORWARD", "-s", n.B.IP[f].String(), "-j", "ACCEPT")
	}
	n.AwaitPod(client, n.B.IP.Both(lab.PodPort), "b")
	n.Proxy.Restart()
	n.WantPod(client, n.B.IP.Both(lab.PodPort), "b")
}

func TestAnAcceptInFrontLetsInvalidPacketsPass(t *testing.T) {
	eachIPTablesNode(t, func(n *iptablesNode) {
		n.startBare()
		n.wantExceptionToInvalidDrop(n.backend)
	})
}

func TestInvalidPacketsPassWhereKubeProxyLetsThem(t *testing.T) {
	t.Parallel()
	for _, flag := range []string{lab.IPVSMode, "--conntrack-tcp-be-liberal"} {
		t.Run(flag, func(t *testing.T) {
			n := newIPTablesNode(lab.NewRig(t), lab.IPTablesNFT, 1, 2)
			n.startBare(flag)
			n.WantPod(n.routeAsymmetrically(), n.B.IP.Both(lab.PodPort), "b")
		})
	}
}

func TestChainsAreRepaired(t *testing.T) {
	eachIPTablesNode(t, func(n *iptablesNode) {
		n.startBare()
		want := n.rulesWith(n.backend, "KUBE-")
		for _, damage := range []string{
			"*filter\n-F\n-X\nCOMMIT\n",
			"*nat\n-F\n-X\nCOMMIT\n",
			"*filter\n-R KUBE-FORWARD 2 -m comment --comment \"kubernetes forwarding rules\" -j ACCEPT\nCOMMIT\n",
		} {
			n.Frozen(func() { n.Node.Restore(n.backend, damage) })
			n.awaitRules(n.backend, "KUBE-", want)
		}
	})
}

func TestOldIPTablesSavesAndRestoresWithoutOpeningAnything(t *testing.T) {
	eachIPTablesNode(t, func(n *iptablesNode) {
		n.closeFirewall(n.backend, "a drop policy")
		n.startBare()
		n.Proxy.Kill() // so that no repair hides a fault
		want := n.Node.IPTables(n.backend)
		for _, f := range lab.Families {
			saved := n.Node.Run(lab.Tool(n, n.backend.Tool(f)+"-save-debian11"))
			n.Node.Feed(saved, lab.Tool(n, n.backend.Tool(f)+"-restore-debian11"), "--wait")
		}
		n.awaitRules(n.backend, "", want)
		n.WantPod(n.Outside, n.Node.IP.Both(n.web.NodePort()), "a")
		n.wantRestClosed()
	})
}

func TestTheReleasedVersionsAcceptRulesAreTakenOver(t *testing.T) {
	n := newIPTablesNode(lab.NewRig(t), lab.IPTablesNFT, 1, 2)
	n.closeFirewall(n.backend, "a drop policy")
	n.StartProgram(lab.Format1)
	n.AwaitPod(n.Outside, n.Node.IP.Both(n.web.NodePort()), "a")
	load := n.NewLoad()
	for _, to := range n.Node.IP.Both(n.web.NodePort()) {
		load.Add(n.Outside, to, lab.TCP, lab.UDP)
	}
	load.Flow()

	n.Proxy.Stop()
	n.startBare()
	load.WantNoLoss("upgrade")
	n.awaitRules(n.backend, "NFTPROXY", nil)
	if jumps := n.rulesWith(n.backend, "-j KUBE-FORWARD"); len(jumps) != len(lab.Families) {
		n.Errorf("want one jump in each family, and there are %q", jumps)
	}
	n.wantOnlyServicesOpen()
}

// IPVS takes its packets from the input hook, so a closed FORWARD chain never stopped it.
func TestIPVSModeForwardsLocalServices(t *testing.T) {
	eachIPTablesNode(t, func(n *iptablesNode) {
		n.Node.Sysctl("net.ipv4.ip_forward", "0")
		n.filter(":FORWARD DROP")
		n.startBare(lab.IPVSMode)
		external := slices.Concat(n.Node.IP.Both(n.local.NodePort()), n.local.LoadBalancerIP.Both(lab.ServicePort))
		n.WantPod(n.Outside, external, "a")
		n.WantNoPod(n.Outside, n.A.IP.Both(lab.PodPort))

		n.Delete(n.local)
		n.awaitRules(n.backend, "--ctorigdstport", nil)
	})
}

func TestNFTablesModeRemovesTheChains(t *testing.T) {
	eachIPTablesNode(t, func(n *iptablesNode) {
		before := n.Node.IPTables(n.backend)
		n.startBare(lab.IPVSMode)
		n.Proxy.Stop()
		n.startBare(lab.NFTablesMode)
		n.awaitRules(n.backend, "", before)
	})
}

const routeLocalnet = "net.ipv4.conf.all.route_localnet"

// loopbackProbe has a neighbour send to a server on the node's loopback, and reports whether that answers.
func (n *iptablesNode) loopbackProbe() (answers func() bool) {
	n.Helper()
	to := netip.MustParseAddrPort("127.0.0.53:5353")
	n.Node.Serve("private", to)
	n.Outside.Sysctl(routeLocalnet, "1")
	n.Outside.Run("ip", "route", "replace", "table", "local", to.Addr().String(), "via", n.Node.IP[lab.IPv4].String())
	return func() bool {
		probe := lab.Probe{To: to, From: n.Outside.IP[lab.IPv4], Timeout: lab.DefaultTimeout / 2}
		return n.Outside.Send(probe).Verdict == lab.Answered
	}
}

func TestLoopbackIsGuarded(t *testing.T) {
	eachIPTablesNode(t, func(n *iptablesNode) {
		answers := n.loopbackProbe()
		wantGuarded := func(when string) {
			n.Helper()
			if n.Node.ReadSysctl(routeLocalnet) != "1" || answers() {
				n.Fatalf("%s, route_localnet is off or a neighbour reaches loopback", when)
			}
		}
		unguard := func() {
			n.filter("-F KUBE-FIREWALL", lab.IPv4)
			lab.Eventually(n, "the hole that the guard closes", func() error {
				if !answers() {
					return fmt.Errorf("no answer")
				}
				return nil
			})
		}

		n.startBare()
		wantGuarded("when the node is ready")
		n.WantPod(n.Node.Host, []netip.AddrPort{lab.Loopback.At(lab.IPv4, n.web.NodePort())}, "a")
		// kubelet looks for its rule with these very arguments.
		n.Node.Run(n.backend.Tool(lab.IPv4), "--wait", "-C", "KUBE-FIREWALL",
			"-m", "comment", "--comment", "block incoming localnet connections", "--dst", "127.0.0.0/8",
			"!", "--src", "127.0.0.0/8", "-m", "conntrack", "!", "--ctstate", "RELATED,ESTABLISHED,DNAT", "-j", "DROP")

		guard := n.rulesWith(n.backend, "KUBE-FIREWALL")
		n.Frozen(unguard)
		n.awaitRules(n.backend, "KUBE-FIREWALL", guard)
		wantGuarded("after the repair")

		n.Proxy.Stop()
		unguard()
		n.RunDaemon(nil, "--cleanup").Want(0)
		wantGuarded("after --cleanup")
		n.awaitRules(n.backend, "filter", guard)
		n.awaitRules(n.backend, "nat", nil)
	})
}

// nft lists kubelet's form of the guard without its negation.
func TestTheGuardSurvivesASavedRuleset(t *testing.T) {
	t.Parallel()
	for _, nft := range oldNFT {
		t.Run(nft, func(t *testing.T) {
			n := newIPTablesNode(lab.NewRig(t), lab.IPTablesNFT, 1, 2)
			answers := n.loopbackProbe()
			n.startBare()
			n.Proxy.Kill()
			saved := ""
			for _, table := range []string{"filter", "nat"} {
				saved += "delete table ip " + table + "\n" + n.Node.Run(lab.Tool(n, nft), "list", "table", "ip", table)
			}
			n.Node.Feed(saved, lab.Tool(n, nft), "-f", "-")
			if answers() {
				t.Error("a neighbour reaches loopback")
			}
			n.WantPod(n.Node.Host, []netip.AddrPort{lab.Loopback.At(lab.IPv4, n.web.NodePort())}, "a")
			n.WantPod(n.Outside, n.Frontends(n.web), "a")
		})
	}
}

func TestANodeWhoseIPTablesCannotBeWrittenIsNotReady(t *testing.T) {
	n := newIPTablesNode(lab.NewRig(t), lab.IPTablesLegacy, 1, 2)
	n.Node.Restore(n.backend, kubeletHint)
	noLock := []string{"env", "XTABLES_LOCKFILE=/nowhere/xtables.lock"}
	proxy := n.Node.Start("nftproxy", exec.Command(noLock[0], slices.Concat(noLock[1:], []string{lab.NFTProxy.Path(t)}, n.Args())...))
	n.AwaitCommand("IPv4 is not served", "status")
	n.Must(n.Health(http.StatusOK, http.StatusServiceUnavailable, http.StatusServiceUnavailable))
	n.Command("doctor").Want(2, "/nowhere/xtables.lock")
	if n.Node.ReadSysctl(routeLocalnet) != "0" {
		t.Error("route_localnet is on, though the guard could not be written")
	}

	proxy.Stop()
	n.Node.Sysctl(routeLocalnet, "1")
	n.RunDaemon(noLock, "--cleanup").Want(1, "/nowhere/xtables.lock")
	if n.Node.ReadSysctl(routeLocalnet) != "0" {
		t.Error("--cleanup left route_localnet on, with no guard")
	}
}

// The old rules, of either proxy, must serve for as long as the gate cannot be written.
func TestTheOldRulesStayUntilTheGateIsIn(t *testing.T) {
	n := newIPTablesNode(lab.NewRig(t), lab.IPTablesLegacy, 1, 2)
	n.Node.Restore(n.backend, kubeletHint)
	n.StartProgram(lab.Format2).Stop()
	load := n.StartLoad(n.web)
	path := filepath.Join(t.TempDir(), "missing", "folders", "xtables.lock")
	n.Must(os.WriteFile(filepath.Dir(filepath.Dir(path)), nil, 0o600))
	n.Node.Start("nftproxy", exec.Command("env", slices.Concat([]string{"XTABLES_LOCKFILE=" + path, lab.NFTProxy.Path(t)}, n.Args())...))
	n.AwaitCommand("IPv6 is not served", "status")
	n.Must(n.Health(http.StatusOK, http.StatusServiceUnavailable, http.StatusOK))
	load.Flow()

	n.Must(errors.Join(os.Remove(filepath.Dir(filepath.Dir(path))), os.MkdirAll(filepath.Dir(path), 0o700)))
	lab.Eventually(t, "the takeover", func() error {
		if got := proxyTables(n.Rig); got != "ip nftproxy, ip6 nftproxy" {
			return fmt.Errorf("the tables are %s", got)
		}
		return n.Health(http.StatusOK, http.StatusOK, http.StatusOK)
	})
	load.WantNoLoss("the late takeover")
}

func TestInitOnlySetsTheModesSysctls(t *testing.T) {
	t.Parallel()
	for mode, want := range map[string]string{lab.IPTablesMode: "1 0 7", lab.IPVSMode: "0 1 0", lab.NFTablesMode: "0 0 0"} {
		t.Run(mode, func(t *testing.T) {
			n := newIPTablesNode(lab.NewRig(t), lab.IPTablesNFT, 1, 2)
			n.Node.Sysctl("net.ipv4.ip_forward", "0")
			n.RunDaemon(nil, "--init-only", mode).Want(0)
			got := fmt.Sprintln(n.Node.ReadSysctl(routeLocalnet), n.Node.ReadSysctl("net.ipv4.ip_forward"), len(n.Node.IPTables(n.backend)))
			if strings.TrimSpace(got) != want {
				t.Errorf("route_localnet, ip_forward and the lines of iptables are %s, want %s", got, want)
			}
		})
	}
}
