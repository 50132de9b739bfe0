package faults

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	v1 "k8s.io/api/core/v1"

	"github.com/nftproxy/nftproxy/test/lab"
)

const noNodePorts = "have no NodePorts"

// ofFamily returns the frontends of one family.
func (r *rig) ofFamily(f lab.Family, s lab.Service) []netip.AddrPort {
	return slices.DeleteFunc(r.frontends(s), func(to netip.AddrPort) bool { return lab.FamilyOf(to.Addr()) != f })
}

// nodeWith returns the Node object with other addresses.
func (r *rig) nodeWith(ips lab.IPs) *v1.Node {
	node := r.node.Object()
	node.Status.Addresses = nil
	for _, ip := range ips.Strings() {
		node.Status.Addresses = append(node.Status.Addresses, v1.NodeAddress{Type: v1.NodeInternalIP, Address: ip})
	}
	return node
}

func TestAHostWithOneFamilyServesThatOne(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		has    lab.Family
		remove func(*rig)
		logged string
	}{
		{lab.IPv4, func(r *rig) { r.node.Sysctl("net.ipv6.conf.all.disable_ipv6", "1") }, "lacks an IP family"},
		{lab.IPv6, (*rig).removeIPv4, noNodePorts},
	} {
		t.Run(c.has.String(), func(t *testing.T) {
			r := newRig(t)
			s := service(1, r.a)
			s.ExternalLocal, s.HealthCheckNodePort = true, 31000
			r.store.Apply(append(s.Objects(), r.nodeWith(r.node.IP.Only(c.has)))...)
			c.remove(r)
			r.proxy = r.node.LaunchProxy(lab.NFTProxy, r.args(nftablesMode)...)

			for _, to := range []uint16{10256, s.HealthCheckNodePort} {
				url := fmt.Sprintf("http://%s/healthz", r.node.IP.At(c.has, to))
				r.proxy.Await(lab.Patience, func() error { return r.outside.WantStatus(url, ok) })
			}
			r.wantPod(r.outside, r.ofFamily(c.has, s), "a")
			s.Endpoints = lab.Endpoints(r.b)
			r.apply(s)
			r.awaitPod(r.outside, r.ofFamily(c.has, s), "b")
			r.wantLoggedOnce(c.logged)
			r.wantQuietLog()
		})
	}
}

// removeIPv4 leaves only 127.0.0.1, as a kernel cannot be without IPv4.
func (r *rig) removeIPv4() {
	links, err := r.node.Netlink.LinkList()
	r.must(err)
	for _, link := range links {
		if link.Attrs().Flags&net.FlagLoopback == 0 {
			r.node.Run(lab.Tool(r, "ip"), "-4", "address", "flush", "dev", link.Attrs().Name)
		}
	}
}

func TestAFamilyWithNoNodeIPHasNoNodePorts(t *testing.T) {
	r := newRig(t)
	s := service(1, r.a)
	r.store.Apply(append(s.Objects(), r.nodeWith(r.node.IP.Only(lab.IPv4)))...)
	r.start(nftablesMode)
	nodePorts := both(r.node.IP, nodePort(1))
	r.wantPod(r.outside, nodePorts[:1], "a")
	r.must(connect(r.outside, lab.TCP, nodePorts[1]).Want(lab.Refused))
	r.wantLoggedOnce(noNodePorts)
}

func TestHostAddressesAreFollowed(t *testing.T) {
	r := newRig(t)
	s := service(1, r.a)
	s.ExternalLocal, s.HealthCheckNodePort = true, 31000
	r.apply(s)
	r.start(nftablesMode, "--nodeport-addresses=192.168.0.0/24,fd00::/64")
	uplink, err := r.node.Netlink.LinkByName(lab.Uplink)
	r.must(err)

	for _, ip := range r.node.IP.Add(50) {
		health := fmt.Sprint("http://", netip.AddrPortFrom(ip, s.HealthCheckNodePort))
		r.node.AddAddr(ip)
		r.outside.AwaitPod(lab.TCP, netip.AddrPortFrom(ip, nodePort(1)), "a")
		lab.Eventually(t, "the health check on a new address", func() error { return r.outside.WantStatus(health, ok) })

		r.must(r.node.Netlink.AddrDel(uplink, &netlink.Addr{IPNet: netlink.NewIPNet(ip.AsSlice())}))
		lab.Eventually(t, "the listener to close", func() error {
			if listeners := r.node.Run(lab.Tool(t, "ss"), "-Hltn"); strings.Contains(listeners, strings.TrimPrefix(health, "http://")) {
				return fmt.Errorf("there are\n%s", listeners)
			}
			return nil
		})
	}
	r.wantQuietLog()
}

func TestAMinimumSyncPeriodIsObeyed(t *testing.T) {
	r := newRig(t)
	const period = time.Second
	s := service(1, r.a)
	r.apply(s)
	began := time.Now()
	r.start(fmt.Sprint("--iptables-min-sync-period=", period))
	for i, pod := range []*lab.Pod{r.b, r.a} {
		s.Endpoints = lab.Endpoints(pod)
		r.apply(s)
		r.awaitPod(r.client, both(s.ClusterIP, port), pod.Name)
		if took := time.Since(began); took < time.Duration(i+1)*period {
			t.Errorf("%d syncs within %v", i+2, took)
		}
	}
}

// Each of these ends kube-proxy, or goes unmentioned.
func TestWhatOnlyNeedsAWarningStopsNothing(t *testing.T) {
	r := newRig(t)
	s := service(1, r.a)
	r.apply(s)
	config := r.file("config.yaml", `apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: nftables
conntrack: {maxPerCore: 0}
featureGates: {FromTheFuture: true}
`)
	const readOnlySysctls = `mount --bind -o ro /proc/sys /proc/sys && exec "$@"`
	r.startUnder([]string{"unshare", "--mount", "sh", "-c", readOnlySysctls, "sh"}, "--config="+config, "--masquerade-all")

	if o := connect(r.client, lab.TCP, s.ClusterIP.At(lab.IPv4, port)); o.Pod != "a" || o.Masqueraded {
		t.Errorf("%v, want pod a and no masquerading", o)
	}
	for _, subject := range []string{"FromTheFuture", "--masquerade-all", "nf_conntrack_tcp_timeout_established"} {
		r.proxy.AwaitLog(subject)
	}
}
