package lab

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/test/sandbox"
)

// Uplink is the name of the interface that has a host's addresses.
const Uplink = "eth0"

// Host is a network namespace in a lab: a node, a pod, a client or the gateway.
type Host struct {
	Name    string
	IP      IPs
	NS      *sandbox.NetNS
	Netlink *netlink.Handle // links, addresses and routes of NS

	t     TB
	ports atomic.Uint32 // counts the source ports handed out
}

// hostSysctls make a namespace prompt and independent of the machine's settings.
var hostSysctls = [][2]string{
	{"net.ipv4.ip_forward", "0"},
	{"net.ipv4.conf.all.rp_filter", "0"},
	{"net.ipv4.conf.default.rp_filter", "0"},
	{"net.ipv4.conf.all.accept_redirects", "0"},
	{"net.ipv4.conf.default.accept_redirects", "0"},
	{"net.ipv4.icmp_ratemask", "0"},
	{"net.ipv4.ping_group_range", "0 0"},
	{"net.ipv6.conf.default.accept_dad", "0"},
	{"net.ipv6.conf.default.accept_redirects", "0"},
	{"net.ipv6.icmp.ratemask", "0"},
}

func newHost(t TB, name string, ips IPs) *Host {
	t.Helper()
	h := &Host{Name: name, IP: ips, t: t}
	var err error
	h.NS, err = sandbox.NewNetNS()
	h.check(err)
	t.Cleanup(func() { h.NS.Close() })
	h.check(h.NS.Do(func() (err error) {
		h.Netlink, err = netlink.NewHandle(unix.NETLINK_ROUTE)
		return err
	}))
	t.Cleanup(h.Netlink.Close)
	for _, s := range hostSysctls {
		h.Sysctl(s[0], s[1])
	}
	return h
}

// Sysctl sets one of the namespace's own settings, such as "net.ipv4.ip_forward".
func (h *Host) Sysctl(name, value string) {
	h.t.Helper()
	if !strings.HasPrefix(name, "net.") {
		h.t.Fatalf("sysctl %s does not belong to a network namespace", name)
	}
	h.check(h.NS.Do(func() error {
		return os.WriteFile("/proc/sys/"+strings.ReplaceAll(name, ".", "/"), []byte(value), 0)
	}))
}

// KeepUDPFlows has the host's conntrack keep an idle UDP flow for longer than any test runs. A flow that goes has then
// been deleted.
func (h *Host) KeepUDPFlows() {
	h.t.Helper()
	h.Sysctl("net.netfilter.nf_conntrack_udp_timeout", "3600")
	h.Sysctl("net.netfilter.nf_conntrack_udp_timeout_stream", "3600")
}

// ReadSysctl returns one of the namespace's settings.
func (h *Host) ReadSysctl(name string) string {
	h.t.Helper()
	var value []byte
	h.check(h.NS.Do(func() (err error) {
		value, err = os.ReadFile("/proc/sys/" + strings.ReplaceAll(name, ".", "/"))
		return err
	}))
	return strings.TrimSpace(string(value))
}

// Run runs a program on the host and returns its standard output. It must succeed.
func (h *Host) Run(name string, args ...string) string {
	h.t.Helper()
	return h.run(nil, name, args)
}

func (h *Host) run(stdin io.Reader, name string, args []string) string {
	h.t.Helper()
	var stdout, stderr bytes.Buffer
	cmd := exec.Command(name, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, &stdout, &stderr
	if err := h.NS.Do(cmd.Run); err != nil {
		h.t.Fatalf("%s: %s %q: %v\n%s", h.Name, name, args, err, &stderr)
	}
	return stdout.String()
}

// AddAddr gives the host one more address, which it uses as a source only when asked to.
func (h *Host) AddAddr(ip netip.Addr) {
	h.t.Helper()
	addr := &netlink.Addr{IPNet: ipNet(netip.PrefixFrom(ip, ip.BitLen())), Flags: unix.IFA_F_NODAD}
	if ip.Is6() {
		addr.ValidLft = math.MaxInt32 // with no preferred lifetime: deprecated
	}
	h.check(h.Netlink.AddrReplace(h.link(Uplink), addr))
	h.awaitLocal(ip)
}

func (h *Host) check(err error) {
	if err != nil {
		h.t.Helper()
		h.t.Fatalf("%s: %v", h.Name, err)
	}
}

func (h *Host) link(name string) netlink.Link {
	h.t.Helper()
	link, err := h.Netlink.LinkByName(name)
	h.check(err)
	return link
}

func (h *Host) addBridge(name string, ips IPs) netlink.Link {
	h.t.Helper()
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.HardwareAddr = name, macOf(ips)
	h.check(h.Netlink.LinkAdd(&netlink.Bridge{LinkAttrs: attrs}))
	link := h.link(name)
	h.check(h.Netlink.LinkSetUp(link))
	return link
}

// addVeth links h to peer, and returns h's end, which is meant for ips.
func (h *Host) addVeth(name string, ips IPs, peer *Host, peerName string) netlink.Link {
	h.t.Helper()
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.HardwareAddr = name, macOf(ips)
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = peerName, macOf(peer.IP), netlink.NsFd(peer.NS.Fd())
	h.check(h.Netlink.LinkAdd(veth))
	h.check(h.Netlink.LinkSetUp(veth))
	peer.check(peer.Netlink.LinkSetUp(peer.link(peerName)))
	return h.link(name)
}

func (h *Host) addAddrs(link netlink.Link, ips IPs, bits [2]int) {
	h.t.Helper()
	for _, p := range ips.prefixes(bits) {
		if p.IsValid() {
			h.check(h.Netlink.AddrReplace(link, &netlink.Addr{IPNet: ipNet(p), Flags: unix.IFA_F_NODAD}))
			h.awaitLocal(p.Addr())
		}
	}
}

// awaitLocal waits for the local route of a new address, which IPv6 adds in the background.
func (h *Host) awaitLocal(ip netip.Addr) {
	h.t.Helper()
	Eventually(h.t, fmt.Sprint(ip, " on ", h.Name), func() error {
		routes, err := h.Netlink.RouteGet(ip.AsSlice())
		if err == nil && routes[0].Type != unix.RTN_LOCAL {
			return errors.New("no local route")
		}
		return err
	})
}

// addRoutes routes to through link, and through via unless that is empty.
func (h *Host) addRoutes(link netlink.Link, to Prefixes, via IPs) {
	h.t.Helper()
	for f, dst := range to {
		route := &netlink.Route{LinkIndex: link.Attrs().Index, Dst: ipNet(dst), Gw: via[f].AsSlice()}
		if !via[f].IsValid() {
			route.Scope = netlink.SCOPE_LINK
		}
		h.check(h.Netlink.RouteAdd(route))
	}
}

// addNeighbour makes permanent entries. Learnt ones count against a limit
// that all namespaces share, and delay a first packet.
func (h *Host) addNeighbour(link netlink.Link, ips IPs) {
	h.t.Helper()
	for _, ip := range ips {
		h.check(h.Netlink.NeighSet(&netlink.Neigh{
			LinkIndex: link.Attrs().Index, State: netlink.NUD_PERMANENT, IP: ip.AsSlice(), HardwareAddr: macOf(ips),
		}))
	}
}

// awaitLink waits until peer answers pings, as a new link takes a moment to carry packets.
func (h *Host) awaitLink(peer IPs) {
	h.t.Helper()
	for _, f := range Families {
		Eventually(h.t, fmt.Sprint(h.Name, " to reach ", peer[f]), func() error {
			return h.Send(Probe{Protocol: Ping, To: peer.At(f, 0), Timeout: 20 * time.Millisecond}).Want(Answered)
		})
	}
}
