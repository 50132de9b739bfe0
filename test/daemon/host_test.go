package daemon

import (
	"fmt"
	"net"
	"net/http"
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
func ofFamily(r *lab.Rig, f lab.Family, s lab.Service) []netip.AddrPort {
	return slices.DeleteFunc(r.Frontends(s), func(to netip.AddrPort) bool { return lab.FamilyOf(to.Addr()) != f })
}

// nodeWith returns the Node object with other addresses.
func nodeWith(r *lab.Rig, ips lab.IPs) *v1.Node {
	node := r.Node.Object()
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
		remove func(*lab.Rig)
		logged string
	}{
		{lab.IPv4, func(r *lab.Rig) { r.Node.Sysctl("net.ipv6.conf.all.disable_ipv6", "1") }, "lacks an IP family"},
		{lab.IPv6, removeIPv4, noNodePorts},
	} {
		t.Run(c.has.String(), func(t *testing.T) {
			r := lab.NewRig(t)
			s := lab.NewService(1, r.A)
			s.ExternalLocal, s.HealthCheckNodePort = true, 31000
			r.Store.Apply(append(s.Objects(), nodeWith(r, r.Node.IP.Only(c.has)))...)
			c.remove(r)
			r.Launch(lab.NFTProxy, lab.NFTablesMode)

			for _, to := range []uint16{10256, s.HealthCheckNodePort} {
				url := fmt.Sprintf("http://%s/healthz", r.Node.IP.At(c.has, to))
				r.Proxy.Await(lab.Patience, func() error { return r.Outside.WantStatus(url, http.StatusOK) })
			}
			r.WantPod(r.Outside, ofFamily(r, c.has, s), "a")
			s.Endpoints = lab.Endpoints(r.B)
			r.Apply(s)
			r.AwaitPod(r.Outside, ofFamily(r, c.has, s), "b")
			r.WantLoggedOnce(c.logged)
			r.WantQuietLog()
		})
	}
}

// removeIPv4 leaves only 127.0.0.1, as a kernel cannot be without IPv4.
func removeIPv4(r *lab.Rig) {
	links, err := r.Node.Netlink.LinkList()
	r.Must(err)
	for _, link := range links {
		if link.Attrs().Flags&net.FlagLoopback == 0 {
			r.Node.Run(lab.Tool(r, "ip"), "-4", "address", "flush", "dev", link.Attrs().Name)
		}
	}
}

func TestAFamilyWithNoNodeIPHasNoNodePorts(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A)
	r.Store.Apply(append(s.Objects(), nodeWith(r, r.Node.IP.Only(lab.IPv4)))...)
	r.Start(lab.NFTablesMode)
	nodePorts := r.Node.IP.Both(lab.NodePort(1))
	r.WantPod(r.Outside, nodePorts[:1], "a")
	r.Must(r.Outside.Connect(lab.TCP, nodePorts[1]).Want(lab.Refused))
	r.WantLoggedOnce(noNodePorts)
	r.WantLoggedOnce(`families="[IPv6]"`)
}

func TestHostAddressesAreFollowed(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A)
	s.ExternalLocal, s.HealthCheckNodePort = true, 31000
	r.Apply(s)
	r.Start(lab.NFTablesMode, "--nodeport-addresses=192.168.0.0/24,fd00::/64")
	uplink, err := r.Node.Netlink.LinkByName(lab.Uplink)
	r.Must(err)

	for _, ip := range r.Node.IP.Add(50) {
		health := fmt.Sprint("http://", netip.AddrPortFrom(ip, s.HealthCheckNodePort))
		r.Node.AddAddr(ip)
		r.Outside.AwaitPod(lab.TCP, netip.AddrPortFrom(ip, lab.NodePort(1)), "a")
		lab.Eventually(t, "the health check on a new address", func() error { return r.Outside.WantStatus(health, http.StatusOK) })

		r.Must(r.Node.Netlink.AddrDel(uplink, &netlink.Addr{IPNet: netlink.NewIPNet(ip.AsSlice())}))
		lab.Eventually(t, "the listener to close", func() error {
			if listeners := r.Node.Run(lab.Tool(t, "ss"), "-Hltn"); strings.Contains(listeners, strings.TrimPrefix(health, "http://")) {
				return fmt.Errorf("there are\n%s", listeners)
			}
			return nil
		})
	}
	r.WantQuietLog()
}

func TestAMinimumSyncPeriodIsObeyed(t *testing.T) {
	r := lab.NewRig(t)
	const period = time.Second
	s := lab.NewService(1, r.A)
	r.Apply(s)
	began := time.Now()
	r.Start(fmt.Sprint("--iptables-min-sync-period=", period))
	for i, pod := range []*lab.Pod{r.B, r.A} {
		s.Endpoints = lab.Endpoints(pod)
		r.Apply(s)
		r.AwaitPod(r.Client, s.ClusterIP.Both(lab.ServicePort), pod.Name)
		if took := time.Since(began); took < time.Duration(i+1)*period {
			t.Errorf("%d syncs within %v", i+2, took)
		}
	}
}

// Each of these ends kube-proxy, or goes unmentioned.
func TestWhatOnlyNeedsAWarningStopsNothing(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A)
	r.Apply(s)
	config := r.File("config.yaml", `apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: nftables
conntrack: {maxPerCore: 0}
featureGates: {FromTheFuture: true}
`)
	const readOnlySysctls = `mount --bind -o ro /proc/sys /proc/sys && exec "$@"`
	r.StartUnder([]string{"unshare", "--mount", "sh", "-c", readOnlySysctls, "sh"}, "--config="+config, "--masquerade-all")

	if o := r.Client.Connect(lab.TCP, s.ClusterIP.At(lab.IPv4, lab.ServicePort)); o.Pod != "a" || o.Masqueraded {
		t.Errorf("%v, want pod a and no masquerading", o)
	}
	for _, subject := range []string{"FromTheFuture", "--masquerade-all", "nf_conntrack_tcp_timeout_established"} {
		r.Proxy.AwaitLog(subject)
	}
}
