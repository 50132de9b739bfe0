package dropin

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

// test/vm has these cases beside the real IPVS.

func dropDefaultRoutes(r *lab.Rig) {
	r.Node.Feed("route del 0.0.0.0/0\nroute del ::/0\n", lab.Tool(r, "ip"), "-batch", "-")
}

func TestIPVSModeServesAHostWithNoDefaultRoute(t *testing.T) {
	r := lab.NewRig(t, lab.IPVSMode)
	routes := func() string { return r.Node.Run("ip", "-4", "route") + r.Node.Run("ip", "-6", "route") }
	s, empty := lab.NewService(1, r.Lab.AddNode("far").AddPod("remote")), lab.NewService(2)
	dropDefaultRoutes(r)
	before := routes()
	r.Apply(s)
	r.Node.StartProxy(lab.NFTProxy, r.Store.Flag(), lab.IPVSMode) // with no cluster CIDR, nothing masquerades
	r.WantPod(r.Node.Host, r.Frontends(s), "remote")
	r.Command("doctor").Want(0)

	r.Apply(empty)
	r.AwaitVerdict(r.Client, empty.ClusterIP.Both(lab.ServicePort), lab.Refused)
	r.Delete(s, empty)
	r.Store.Apply(r.Node.Object())
	lab.Eventually(t, "the routes to go", func() error {
		if now := routes(); now != before {
			return fmt.Errorf("they are\n%s", now)
		}
		return nil
	})
}

func TestDoctorNamesAMissingRoute(t *testing.T) {
	r := lab.NewRig(t)
	dropDefaultRoutes(r)
	r.Apply(lab.NewService(1, r.A))
	r.Start()
	r.Command("doctor").Want(2, "no route to 10.96.1.1", "no route to fd00:96::101", "add a default route")
}

func TestIPVSModeAnswersARPForAFreeAddress(t *testing.T) {
	r := lab.NewRig(t, lab.IPVSMode)
	r.Node.Run("ip", "link", "add", "kube-ipvs0", "type", "bridge") // the kernel may have no dummy devices
	free, gateways := lab.NewService(1, r.A), lab.NewService(2, r.A)
	free.ExternalIP = lab.IPs{netip.MustParseAddr("192.168.0.77")}
	gateways.ExternalIP = r.Lab.Gateway.IP.Only(lab.IPv4)
	r.Apply(free, gateways)
	r.Node.Serve("private", netip.AddrPortFrom(netip.IPv4Unspecified(), 2222))
	r.Lab.Gateway.Serve("gateway", r.Lab.Gateway.IP.At(lab.IPv4, 2222))
	bound := func() bool { return strings.Contains(r.Node.Run("ip", "address"), "192.168.0.77") }

	r.Start()
	for range 2 {
		r.WantPod(r.Outside, free.ExternalIP.Both(lab.ServicePort), "a")
		r.WantPod(r.Node.Host, free.ExternalIP.Both(lab.ServicePort), "a")
		r.AwaitVerdict(r.Outside, free.ExternalIP.Both(2222), lab.Rejected)
		r.WantPod(r.Node.Host, gateways.ExternalIP.Both(2222), "gateway")
		r.WantQuietLog()
		r.Proxy.Restart()
	}

	r.Proxy.Stop()
	r.Start("--ipvs-strict-arp")
	lab.Eventually(t, "the address to go", func() error {
		if bound() {
			return fmt.Errorf("it is bound")
		}
		return nil
	})
}

func TestAnAddressStaysBoundForTheNodesOwnConnections(t *testing.T) {
	r := lab.NewRig(t, lab.IPVSMode)
	s := lab.NewService(1, r.A)
	r.Apply(s)
	r.Start()
	r.Proxy.Kill()
	r.Node.Run("ip", "link", "add", "kube-ipvs0", "type", "bridge")
	r.Node.Run("ip", "link", "set", "kube-ipvs0", "up")
	var own []*lab.Conn
	for _, to := range s.ClusterIP.Both(lab.ServicePort) {
		r.Node.Run("ip", "address", "add", to.Addr().String(), "dev", "kube-ipvs0", "nodad")
		own = append(own, r.Node.Hold(to))
	}

	r.Start()
	r.Proxy.AwaitLog("until their connections end")
	for _, c := range own {
		lab.Must(t, c.Ask().WantPod("a"))
		c.Close()
	}
	r.Proxy.AwaitLog("device kube-ipvs0")
	r.WantPod(r.Node.Host, s.ClusterIP.Both(lab.ServicePort), "a")
}

func TestIPVSModeLeavesAQuietNeighbourItsAddress(t *testing.T) {
	r := lab.NewRig(t, lab.IPVSMode)
	r.Node.Run("ip", "link", "add", "kube-ipvs0", "type", "bridge")
	neighbours, free := lab.NewService(1, r.A), lab.NewService(2, r.A)
	neighbours.ExternalIP, free.ExternalIP = r.Outside.IP.Only(lab.IPv4), lab.IPs{netip.MustParseAddr("192.168.0.76")}
	r.Outside.Serve("outside", r.Outside.IP.At(lab.IPv4, 2222))
	r.WantPod(r.Node.Host, neighbours.ExternalIP.Both(2222), "outside")
	r.Apply(neighbours, free)
	r.Start()

	r.Node.Run("ip", "neighbour", "flush", r.Outside.IP[lab.IPv4].String())
	free.ExternalIP = lab.IPs{netip.MustParseAddr("192.168.0.77")}
	r.Apply(free)
	lab.Eventually(t, "the free address to be bound", func() error {
		if addresses := r.Node.Run("ip", "address"); !strings.Contains(addresses, "192.168.0.77") {
			return fmt.Errorf("the node has\n%s", addresses)
		}
		return nil
	})
	r.WantPod(r.Node.Host, neighbours.ExternalIP.Both(2222), "outside")
}
