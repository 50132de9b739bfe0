package traffic

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

// The rules borrow the priority of a first packet. A table of the test's own stands for a program that classifies
// packets before NAT, and for the queueing discipline that reads the class at the end. It matches the protocol,
// because the node's own multicast reports have a mark: the kernel keeps their spare room in that field.
const classifier = `table inet classifier {
	set seen { typeof meta priority . meta mark; flags dynamic; }
	chain prerouting { type filter hook prerouting priority mangle; ct state new meta priority set %[1]s meta mark set 0x10002; }
	chain input { type filter hook input priority 200; meta l4proto udp meta mark & 2 != 0 add @seen { meta priority . meta mark & 0xffffbfff }; }
	chain postrouting { type filter hook postrouting priority 200; meta l4proto udp meta mark & 2 != 0 add @seen { meta priority . meta mark & 0xffffbfff }; }
}`

var seenElement = regexp.MustCompile(`\S+ \. 0x[0-9a-f]{8}`)

func TestEveryPacketKeepsItsPriorityAndOthersMarks(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{lab.IPTablesMode, lab.NFTablesMode} {
		t.Run(mode, func(t *testing.T) { keepsPriority(lab.NewRig(t, mode)) })
	}
}

func keepsPriority(r *lab.Rig) {
	r.Node.Sysctl("net.ipv4.ip_forward_update_priority", "0")
	plain, sticky, hashed, weighted := lab.NewService(1, r.A), lab.NewService(2, r.A, r.B), lab.NewService(3, r.A, r.B), lab.NewService(4, r.A)
	onHost := lab.NewService(5, r.Node.AddHostPod("host"))
	sticky.AffinitySeconds, sticky.ExternalLocal, onHost.AffinitySeconds, hashed.Annotations = 600, true, 600, sourceHash
	services := []lab.Service{plain, sticky, hashed, weighted, onHost}
	r.Store.Apply(slices.Concat(lab.ObjectsOf(services...), canarySlices(weighted, r.B, "50"))...)
	r.Start()
	addrs := r.C.IP.Both(lab.PodPort) // which is no Service
	for _, s := range services {
		addrs = slices.Concat(addrs, s.ClusterIP.Both(lab.ServicePort), r.Node.IP.Both(s.NodePort()))
	}

	// The last two look like priorities of our own.
	for _, priority := range []uint32{0, 6, 0x10010, 0xa0000801, model.DaemonPriority + 1} {
		class := fmt.Sprintf("%x:%x", priority>>16, priority&0xffff)
		r.Node.NFT(fmt.Sprintf(classifier, class))
		send := func(from *lab.Host, protocol lab.Protocol, to netip.AddrPort) {
			r.Must(from.Send(lab.Probe{Protocol: protocol, To: to, Priority: priority, Mark: 0x10002, Timeout: lab.Patience}).Want(lab.Answered))
		}
		for _, to := range addrs {
			for _, from := range []*lab.Host{r.Node.Host, r.Outside} {
				send(from, lab.UDP, to)
				send(from, lab.UDP, to) // now with an affinity record
			}
		}
		if priority == 0 {
			class = "none"
		}
		seen := seenElement.FindAllString(r.Node.NFT("list set inet classifier seen"), -1)
		if want := []string{class + " . 0x00010002"}; !slices.Equal(seen, want) {
			r.Errorf("packets had the priorities and marks %q, want %q", seen, want)
		}
		r.Node.NFT("delete table inet classifier")
	}
}

// Each packet's mark says which priority it should leave with. Marks from 8 up are classified anew after NAT.
const markedPriorities = `table inet classifier {
	set seen { typeof meta priority . meta mark; flags dynamic; }
	chain output { type filter hook output priority -50; meta mark & 8 != 0 meta priority set 0:8 ; }
	chain postrouting {
		type filter hook postrouting priority 200;
		meta l4proto { tcp, udp } meta mark & 0xf != 0 add @seen { meta priority . meta mark & 0xf };
	}
}`

func TestFlowsFromOnePortKeepTheirOwnPriorities(t *testing.T) {
	r := lab.NewRig(t)
	plain, sticky := lab.NewService(1, r.A), lab.NewService(2, r.A)
	sticky.AffinitySeconds = 600
	probes := []lab.Probe{{Priority: 6, Mark: 6}, {Priority: 0, Mark: 1}, {Priority: 5, Mark: 5}, {Priority: 4, Mark: 8}}
	for i := range probes {
		port := lab.Port{Name: fmt.Sprint("p", i), Protocol: lab.UDP, Port: uint16(1 + i)}
		plain.Ports, sticky.Ports = append(plain.Ports, port), append(sticky.Ports, port)
	}
	r.Apply(plain, sticky)
	r.Start()
	r.Node.NFT(markedPriorities)

	// A process that another test has just forked holds our closed socket, and so its port, until it calls exec.
	send := func(p lab.Probe) {
		p.Timeout = lab.Patience
		var o lab.Outcome
		lab.Eventually(t, "the port to be free", func() error {
			o = r.Node.Send(p)
			if errors.Is(o.Err, unix.EADDRINUSE) {
				return o.Err
			}
			return nil
		})
		r.Must(o.Want(lab.Answered))
	}
	for n, to := range slices.Concat(plain.ClusterIP.Both(lab.ServicePort), sticky.ClusterIP.Both(lab.ServicePort)) {
		for i, p := range probes {
			p.FromPort = uint16(20_000 + n)
			// A TCP connection can follow another with the very same addresses and ports. A UDP flow needs another port.
			p.Protocol, p.To = lab.TCP, to
			send(p)
			p.Protocol, p.To = lab.UDP, netip.AddrPortFrom(to.Addr(), uint16(1+i))
			send(p)
		}
	}
	// SIP and NTP clients send from the port on which their server listens.
	for _, to := range sticky.ClusterIP.Both(1) {
		send(lab.Probe{Protocol: lab.UDP, To: to, FromPort: lab.PodPort, Priority: 4, Mark: 8})
	}
	seen := seenElement.FindAllString(r.Node.NFT("list set inet classifier seen"), -1)
	slices.Sort(seen)
	if want := []string{"0:5 . 0x00000005", "0:6 . 0x00000006", "0:8 . 0x00000008", "none . 0x00000001"}; !slices.Equal(seen, want) {
		r.Errorf("packets had the priorities and marks %q, want %q", seen, want)
	}
}

// A packet that is dropped leaves no conntrack entry, so the socket's next one meets the rules again.
func TestAPacketDoesNotGetThePriorityOfOneThatWasDropped(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A)
	r.Apply(s)
	r.Start()
	r.Node.NFT(markedPriorities)
	r.Node.NFT("table inet firewall { chain output { type filter hook output priority 50; meta mark & 0xf == 6 drop; }; }")
	to := &unix.SockaddrInet4{Addr: s.ClusterIP[lab.IPv4].As4(), Port: lab.ServicePort}
	send := func(fd, priority, mark int) error {
		return errors.Join(
			unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PRIORITY, priority),
			unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, mark),
			unix.Sendto(fd, []byte("?"), 0, to))
	}
	for _, priority := range []int{0, 5} {
		fd := udpSocket(r)
		if err := send(fd, 6, 6); !errors.Is(err, unix.EPERM) {
			t.Fatalf("the firewall did not drop the first packet: %v", err)
		}
		r.Must(send(fd, priority, max(priority, 1)))
	}
	seen := seenElement.FindAllString(r.Node.NFT("list set inet classifier seen"), -1)
	slices.Sort(seen)
	if want := []string{"0:5 . 0x00000005", "none . 0x00000001"}; !slices.Equal(seen, want) {
		r.Errorf("packets had the priorities and marks %q, want %q", seen, want)
	}
}

func TestOneSocketKeepsItsPriorityOverManyFlows(t *testing.T) {
	const flows = 500
	r := lab.NewRig(t)
	s := lab.Service{Name: "many", ClusterIP: lab.ClusterIP(1), Endpoints: lab.Endpoints(r.A)}
	for port := range uint16(flows) {
		s.Ports = append(s.Ports, lab.Port{Name: fmt.Sprint("p", port), Protocol: lab.UDP, Port: 1 + port})
	}
	r.Apply(s)
	r.Start()
	r.Node.NFT("table inet seen { chain leaving { type filter hook postrouting priority 200; ct status dnat meta priority 0:6 counter; }; }")
	fd := udpSocket(r)
	r.Must(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PRIORITY, 6))
	for _, port := range s.Ports {
		r.Must(unix.Sendto(fd, []byte("?"), 0, &unix.SockaddrInet4{Addr: s.ClusterIP[lab.IPv4].As4(), Port: int(port.Port)}))
	}
	if seen := r.Node.NFT("list table inet seen"); !strings.Contains(seen, fmt.Sprintf("packets %d ", flows)) {
		t.Errorf("of %d flows, these kept their priority:\n%s", flows, seen)
	}
}

// udpSocket returns an IPv4 socket of the node.
func udpSocket(r *lab.Rig) (fd int) {
	r.Must(r.Node.NS.Do(func() (err error) {
		fd, err = unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		return err
	}))
	r.Cleanup(func() { unix.Close(fd) })
	return fd
}
