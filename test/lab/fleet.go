package lab

import (
	"fmt"
	"net/netip"
	"strings"
	"sync/atomic"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Fleet is many IPv4 nodes with one pod each, which run no proxy. One namespace
// has all their addresses, behind a router that injects faults. So a dead one fails
// no ARP, like a stopped machine in a cloud.
type Fleet struct {
	Members []Member

	router *Node
	host   *Host
	pods   atomic.Int32 // that were ever started
}

// Member is a node of a [Fleet]. Its pod answers under the node's name.
type Member struct {
	Name, Zone string
	IP, PodIP  netip.Addr
}

// Fault is something that a [Fleet]'s router does to the packets of an address.
type Fault string

// The faults.
const (
	Silent      Fault = "silent"      // everything is dropped, both ways
	Unreachable Fault = "unreachable" // the router says host-unreachable
	Lossy       Fault = "lossy"       // a quarter is dropped, each way
	Delayed     Fault = "delayed"     // by FleetDelay
	Distant     Fault = "distant"     // by FleetDistance
	Refusing    Fault = "refusing"    // new TCP connections are reset
	Closed      Fault = "closed"      // a firewall drops all that is sent to it
	NoPing      Fault = "no-ping"
	No10250     Fault = "no-10250"
	No10256     Fault = "no-10256"
)

// The round trips of an address that is [Delayed], and of one that is [Distant].
const FleetDelay, FleetDistance = 400 * time.Millisecond, 2 * time.Second

var fleetRange = netip.MustParsePrefix("10.200.0.0/15")

const fleetRules = `table ip faults {
	%s
	set denied { type ipv4_addr . ipv4_addr; }
	chain delay { type filter hook prerouting priority -400; ip daddr @delayed meta mark set 1; ip daddr @distant meta mark set 2; }
	chain forward {
		type filter hook forward priority 0;
		ip daddr @silent drop; ip saddr @silent drop
		ip daddr @unreachable reject with icmp type host-unreachable; ip saddr @unreachable drop
		ip daddr @lossy numgen random mod 4 == 0 drop; ip saddr @lossy numgen random mod 4 == 0 drop
		ip daddr @closed drop
		ip daddr @no-ping ip protocol icmp drop
		ip daddr @no-10250 tcp dport 10250 drop
		ip daddr @no-10256 tcp dport 10256 drop
		ip saddr . ip daddr @denied drop
		ip daddr @refusing tcp flags == syn reject with tcp reset
	}
}`

// AddFleet adds nodes that take turns in some zones. Only the lab's present nodes can reach them.
func (l *Lab) AddFleet(size, zones int) *Fleet {
	l.t.Helper()
	f := &Fleet{router: l.AddNode("router")}
	f.host = f.router.AddPod("fleet").Host
	route := func(h *Host, r netlink.Route) {
		r.Dst = ipNet(fleetRange)
		h.check(h.Netlink.RouteAdd(&r))
	}
	loopback := f.host.link("lo").Attrs().Index
	route(f.host, netlink.Route{Type: unix.RTN_LOCAL, Table: unix.RT_TABLE_LOCAL, Scope: netlink.SCOPE_HOST, LinkIndex: loopback})
	for _, n := range l.Nodes {
		via := f.router.IP
		if n == f.router {
			via = f.host.IP
		}
		route(n.Host, netlink.Route{Gw: via[IPv4].AsSlice()})
	}

	var sets strings.Builder
	for _, fault := range []Fault{Silent, Unreachable, Lossy, Delayed, Distant, Refusing, Closed, NoPing, No10250, No10256} {
		fmt.Fprintf(&sets, "set %s { type ipv4_addr; flags timeout; }\n", fault)
	}
	f.router.NFT(fmt.Sprintf(fleetRules, &sets))
	f.router.Delay(FleetDelay, "-m mark --mark 1")
	f.router.Delay(FleetDistance, "-m mark --mark 2")
	for i := range size {
		f.Add(fmt.Sprint("member-", UniqueID()), fmt.Sprint("zone-", i%zones))
	}
	return f
}

// Add starts one more machine, with addresses of its own.
func (f *Fleet) Add(name, zone string) Member {
	f.host.t.Helper()
	ip := IPs{fleetRange.Addr()}.Add(1 + len(f.Members))
	m := Member{Name: name, Zone: zone, IP: ip[IPv4], PodIP: f.StartPod(name)}
	f.Members = append(f.Members, m)
	return m
}

// StartPod starts a pod at a new address. It answers under a name.
func (f *Fleet) StartPod(name string) netip.Addr {
	f.host.t.Helper()
	addr := IPs{fleetRange.Addr()}.Add(1<<16 + int(f.pods.Add(1)))[IPv4]
	f.Serve(name, netip.AddrPortFrom(addr, PodPort))
	return addr
}

// Serve answers at one more address of the fleet, under a name.
func (f *Fleet) Serve(name string, addr netip.AddrPort) { f.host.Serve(name, addr) }

// Inject applies a fault to addresses, until the function that it returns is called.
func (f *Fleet) Inject(fault Fault, addrs ...netip.Addr) (mend func()) {
	var elements []string
	for _, addr := range addrs {
		elements = append(elements, addr.String())
	}
	return f.add(string(fault), elements)
}

// InjectFor has the kernel end the fault, which it does on time however busy the machine is.
func (f *Fleet) InjectFor(d time.Duration, fault Fault, addrs ...netip.Addr) {
	var elements []string
	for _, addr := range addrs {
		elements = append(elements, fmt.Sprintf("%s timeout %dms", addr, d.Milliseconds()))
	}
	f.add(string(fault), elements)
}

// Deny is a NetworkPolicy that keeps clients from a member's pod.
func (f *Fleet) Deny(m Member, clients ...*Host) (allow func()) {
	var elements []string
	for _, client := range clients {
		elements = append(elements, fmt.Sprint(client.IP[IPv4], " . ", m.PodIP))
	}
	return f.add("denied", elements)
}

func (f *Fleet) add(set string, elements []string) (remove func()) {
	edit := func(verb string) {
		f.router.NFT(fmt.Sprintf("%s element ip faults %s { %s }", verb, set, strings.Join(elements, ", ")))
	}
	edit("add")
	return func() { edit("delete") }
}

// Addrs returns the addresses of members and of their pods.
func Addrs(members ...Member) (addrs []netip.Addr) {
	for _, m := range members {
		addrs = append(addrs, m.IP, m.PodIP)
	}
	return addrs
}

// Object returns the Node object.
func (m Member) Object() Object {
	node := (&Node{Host: &Host{Name: m.Name, IP: IPs{m.IP}}, Zone: m.Zone}).Object()
	node.Spec.PodCIDR, node.Spec.PodCIDRs = "", nil
	return node
}

// Objects returns the Node objects of all members.
func (f *Fleet) Objects() (objects []Object) {
	for _, m := range f.Members {
		objects = append(objects, m.Object())
	}
	return objects
}

// FleetService returns an IPv4 Service of members' pods, with TCP and UDP at [ServicePort], and UDP at port 53.
func FleetService(members ...Member) Service {
	id := UniqueID()
	s := Service{
		Name: fmt.Sprint("service-", id), ClusterIP: ClusterIP(id).Only(IPv4),
		Ports: []Port{{Name: "tcp"}, {Name: "udp", Protocol: UDP}, {Name: "dns", Protocol: UDP, Port: 53}},
	}
	for _, m := range members {
		s.Endpoints = append(s.Endpoints, Endpoint{IP: IPs{m.PodIP}, Node: m.Name, Zone: m.Zone})
	}
	return s
}
