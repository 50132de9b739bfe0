package lab

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

func TestEveryHostReachesEveryPod(t *testing.T) {
	t.Parallel()
	l := New(t)
	n1, n2 := l.AddNode("n1"), l.AddNode("n2")
	pods := []*Pod{n1.AddPod("a"), n1.AddBridgedPod("b"), n1.AddBridgedPod("c"), n2.AddPod("d"), n2.AddHostPod("e")}
	hosts := []*Host{l.AddClient("client", n1), n1.Host}
	for _, p := range pods {
		hosts = append(hosts, p.Host)
	}
	for _, from := range hosts {
		for _, to := range pods {
			for _, f := range Families {
				for _, protocol := range []Protocol{TCP, UDP, SCTP} {
					o := from.Probe(protocol, to.IP.At(f, OtherPodPort))
					if o.Pod != to.Name || o.Masqueraded || o.Port != OtherPodPort {
						t.Errorf("%s %s from %s to %s: %v", f, protocol, from.Name, to.Name, o)
					}
				}
			}
		}
	}
}

// TestVerdicts checks the probes against rules whose effect is known.
func TestVerdicts(t *testing.T) {
	t.Parallel()
	l := New(t)
	n := l.AddNode("n")
	pod, client := n.AddPod("pod"), l.AddClient("client", n)
	translated, rejected, dropped, untouched := ClusterIP(1), ClusterIP(2), ClusterIP(3), ClusterIP(4)
	for _, f := range Families {
		rules := [][]expr.Any{ifTo(translated[f], dnat(pod.IP[f])...), ifTo(rejected[f], reject(f)), ifTo(dropped[f], &expr.Verdict{Kind: expr.VerdictDrop})}
		addChain(t, n, f, nftables.ChainTypeNAT, nftables.ChainHookPrerouting, rules...)
		addChain(t, n, f, nftables.ChainTypeNAT, nftables.ChainHookOutput, rules...)
		addChain(t, n, f, nftables.ChainTypeNAT, nftables.ChainHookPostrouting, ifTo(pod.IP[f], &expr.Masq{}))
		l.Impersonate(dropped.At(f, PodPort))
		l.Impersonate(untouched.At(f, PodPort))
	}
	for _, from := range []*Host{client, n.Host, pod.Host} {
		for _, f := range Families {
			for _, protocol := range []Protocol{TCP, UDP, SCTP} {
				check := func(err error) {
					t.Helper()
					if err != nil {
						t.Errorf("%s %s from %s: %v", f, protocol, from.Name, err)
					}
				}
				if o := from.Probe(protocol, translated.At(f, PodPort)); o.Pod != "pod" || !o.Masqueraded {
					check(fmt.Errorf("%v, want pod, masqueraded", o))
				}
				check(from.Probe(protocol, rejected.At(f, PodPort)).Want(Rejected))
				check(from.Send(Probe{Protocol: protocol, To: dropped.At(f, PodPort), Timeout: 20 * time.Millisecond}).Want(Dropped))
				check(from.Probe(protocol, untouched.At(f, PodPort)).WantPod("gateway"))
			}
			from.AwaitVerdict(TCP, pod.IP.At(f, 1), Refused)
			from.AwaitVerdict(Ping, rejected.At(f, 0), Rejected)
		}
	}
}

func TestFlowsNoticeLoss(t *testing.T) {
	t.Parallel()
	l := New(t)
	n := l.AddNode("n")
	to, client := n.AddPod("pod").IP.At(IPv6, PodPort), l.AddClient("client", n)
	held, pinned, traffic := client.Hold(to), client.Pin(to), client.StartTraffic(Probe{To: to}, 500, 100_000)
	pinned.AwaitPod("pod")
	traffic.AwaitMore(t, 10)
	if err := held.Ask().WantPod("pod"); err != nil {
		t.Error(err)
	}

	addChain(t, n, IPv6, nftables.ChainTypeFilter, nftables.ChainHookForward, ifTo(to.Addr(), reject(IPv6)))
	pinned.AwaitVerdict(Rejected)
	traffic.AwaitMore(t, 10)
	if o := held.Ask(); o.Verdict == Answered {
		t.Errorf("held connection: %v", o)
	}
	if r := traffic.Stop(); r.Lost == 0 || r.ByPod["pod"] < 10 || r.Made != r.Lost+r.ByPod["pod"] {
		t.Errorf("traffic: %v", r)
	}
}

var tableFamilies = [...]nftables.TableFamily{nftables.TableFamilyIPv4, nftables.TableFamilyIPv6}

func addChain(t *testing.T, n *Node, f Family, kind nftables.ChainType, hook *nftables.ChainHook, rules ...[]expr.Any) {
	t.Helper()
	conn := &nftables.Conn{NetNS: n.NS.Fd()}
	table := conn.AddTable(&nftables.Table{Name: "test", Family: tableFamilies[f]})
	chain := conn.AddChain(&nftables.Chain{Table: table, Name: fmt.Sprint("hook", *hook), Type: kind, Hooknum: hook, Priority: nftables.ChainPriorityFilter})
	for _, rule := range rules {
		conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: rule})
	}
	if err := conn.Flush(); err != nil {
		t.Fatal(err)
	}
}

// ifTo is: ip daddr IP ...
func ifTo(ip netip.Addr, then ...expr.Any) []expr.Any {
	return append([]expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: [...]uint32{16, 24}[FamilyOf(ip)], Len: uint32(ip.BitLen() / 8)},
		&expr.Cmp{Register: 1, Data: ip.AsSlice()},
	}, then...)
}

func dnat(ip netip.Addr) []expr.Any {
	return []expr.Any{
		&expr.Immediate{Register: 1, Data: ip.AsSlice()},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(tableFamilies[FamilyOf(ip)]), RegAddrMin: 1},
	}
}

// reject answers with ICMP port-unreachable.
func reject(f Family) expr.Any { return &expr.Reject{Code: [...]uint8{3, 4}[f]} }
