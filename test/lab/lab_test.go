package lab

import (
	"fmt"
	"testing"
	"time"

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
	for f, ip := range []string{"ip", "ip6"} {
		rules := fmt.Sprintf("%[1]s daddr %s dnat to %s; %[1]s daddr %[4]s reject; %[1]s daddr %[5]s drop;", ip, translated[f], pod.IP[f], rejected[f], dropped[f])
		n.Run("nft", fmt.Sprintf(`table %s t {
			chain pre { type nat hook prerouting priority -100; %[2]s }
			chain out { type nat hook output priority -100; %[2]s }
			chain post { type nat hook postrouting priority 100; ct status dnat masquerade; }
		}`, ip, rules))
		l.Impersonate(dropped.At(Family(f), PodPort))
		l.Impersonate(untouched.At(Family(f), PodPort))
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

	n.Run("nft", "table ip6 t { chain c { type filter hook forward priority 0; reject; }; }")
	pinned.AwaitVerdict(Rejected)
	traffic.AwaitMore(t, 10)
	if o := held.Ask(); o.Verdict == Answered {
		t.Errorf("held connection: %v", o)
	}
	if r := traffic.Stop(); r.Lost == 0 || r.ByPod["pod"] < 10 || r.Made != r.Lost+r.ByPod["pod"] {
		t.Errorf("traffic: %v", r)
	}
}
