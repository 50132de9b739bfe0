package inspect

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/cmd/inspect/journey"
	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
	"github.com/nftproxy/nftproxy/test/lab"
)

// keepExchanging has the client send requests of one size, to which a pod gives replies of another.
func (i *incident) keepExchanging(pod *lab.Pod, request, reply int) {
	const connections, lifetime = 300, 3 * time.Second
	talk := func(conn net.Conn, first, second func() (int, error)) {
		defer conn.Close()
		_ = conn.SetDeadline(time.Now().Add(lifetime))
		if _, err := first(); err == nil {
			_, _ = second() // the trace is the judge
		}
	}
	read := func(conn net.Conn, size int) func() (int, error) {
		return func() (int, error) { return io.ReadFull(conn, make([]byte, size)) }
	}
	write := func(conn net.Conn, size int) func() (int, error) {
		return func() (int, error) { return conn.Write(make([]byte, size)) }
	}
	listener := pod.Listen(fmt.Sprint(":", unusedPort))
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go talk(conn, read(conn, request), write(conn, reply))
		}
	}()
	i.web.Ports[0].TargetPort, i.web.Endpoints = unusedPort, lab.Endpoints(pod)
	i.Apply(i.web)
	i.AwaitCommand(pod.IP.At(lab.IPv4, unusedPort).String(), explainWeb...)

	var clients sync.WaitGroup
	i.Cleanup(clients.Wait)
	clients.Go(func() {
		for n := 0; n < connections && runner.Sleep(i.Context(), 200*time.Millisecond) == nil; n++ {
			clients.Go(func() {
				_ = i.Client.NS.Do(func() error {
					conn, err := (&net.Dialer{Timeout: lifetime}).DialContext(i.Context(), "tcp", i.to.String())
					if err == nil {
						defer context.AfterFunc(i.Context(), func() { conn.Close() })()
						talk(conn, write(conn, request), read(conn, reply))
					}
					return nil
				})
			})
		}
	})
}

// fleet is three nodes that run the proxy. The client is on the first, and the one endpoint on the second.
type fleet struct {
	*incident
	far, third *lab.Rig
}

func newFleet(t *testing.T) *fleet {
	lab.NeedOwnedTables(t)
	i := &incident{Rig: lab.NewRig(t, keepTrying...)}
	f := &fleet{i, i.Peer(i.Store), i.Peer(i.Store)}
	i.web = webService(i.Rig, 1, "web")
	i.to = i.web.ClusterIP.At(lab.IPv4, lab.ServicePort)
	i.Start()
	i.serve(f.far.A)
	return f
}

func (f *fleet) rigs() []*lab.Rig { return []*lab.Rig{f.Rig, f.far, f.third} }

func (f *fleet) nodeOf(addr netip.Addr) string {
	for _, r := range f.rigs() {
		if r.Node.IP[lab.IPv4] == addr {
			return r.Node.Name
		}
	}
	return ""
}

// story traces on the nodes to which the story leads, as the plugin does.
func (f *fleet) story() string {
	run := func(r *lab.Rig, args ...string) *journey.Report {
		return new(lab.Decode[journey.Report](r.Command(append(args, "--for=1s", "-o", "json")...)))
	}
	first := run(f.Rig, "trace", "web")
	story := journey.Story{NodeOf: f.nodeOf, Sightings: map[journey.Watch]journey.Sighting{}}
	for {
		joined, wanted := story.Tell(*first)
		if len(wanted) == 0 {
			var text strings.Builder
			out := screen.New(&text)
			joined.Print(out, false)
			f.Must(out.Flush())
			return text.String()
		}
		for _, w := range wanted {
			r := f.rigs()[slices.IndexFunc(f.rigs(), func(r *lab.Rig) bool { return r.Node.Name == w.Node })]
			story.Sightings[w] = journey.Sighting{Report: run(r, "trace", w.To.String(), "--from", w.Source.String())}
		}
	}
}

// awaitStory takes FAR and THIRD for the names of those nodes.
func (f *fleet) awaitStory(want, wrong []string) {
	f.Helper()
	var got string
	names := strings.NewReplacer(f.far.Node.Name, "FAR", f.third.Node.Name, "THIRD")
	has := func(text string) bool { return strings.Contains(strings.Join(strings.Fields(got), " "), text) }
	lab.Eventually(f, fmt.Sprintf("%q", want), func() error {
		got = names.Replace(f.story())
		if slices.ContainsFunc(wrong, has) {
			f.Fatalf("want none of %q in\n%s", wrong, got)
		}
		if slices.ContainsFunc(want, func(text string) bool { return !has(text) }) {
			return errors.New(got)
		}
		return nil
	})
	f.Log(got)
}

func TestATraceIsFollowedAcrossNodes(t *testing.T) {
	t.Parallel()
	connect := func(f *fleet) { keepConnecting(f.Rig, f.Client, lab.TCP, f.to) }
	for name, c := range map[string]struct {
		stage       func(*fleet)
		want, wrong []string
	}{
		"a policy rejects with ICMP": {
			stage: func(f *fleet) {
				rejectAsK3s(f.far.Node, "-p tcp")
				connect(f)
			},
			want: []string{"on node1: rejected with ICMP by a firewall or network policy on node FAR",
				"on FAR: rejected by iptables-nft table filter, chain FORWARD, rule 1"},
			wrong: []string{"targetPort", "closed port"}},
		"the network between drops": {
			stage: func(f *fleet) {
				f.far.Node.NFT(`table netdev wire { chain c { type filter hook ingress device eth0 priority 0; tcp dport 8080 drop; }; }`)
				connect(f)
			},
			want:  []string{"UNANSWERED", "on FAR: none of them came through netfilter could be: the network between the nodes drops them"},
			wrong: []string{"the pod hangs", "is down"}},
		"large requests meet a black hole": {
			stage: func(f *fleet) {
				shrinkMTU(f.far.Node)
				f.keepExchanging(f.far.A, 4000, 10)
			},
			want:  []string{"STALLED", "on node1: the handshake worked, but the client's large segments go unanswered", "a smaller MTU"},
			wrong: []string{"asymmetric"}},
		"large replies meet a black hole": {
			stage: func(f *fleet) {
				f.far.Node.NFT(foreignChain("filter", "output", 0, "icmp type destination-unreachable drop"))
				f.far.Node.Run("ip", "link", "set", lab.Uplink, "mtu", "1400")
				f.keepExchanging(f.far.A, 10, 4000)
			},
			want:  []string{"STALLED", "on FAR: the handshake worked, but the endpoint's large segments go unanswered"},
			wrong: []string{"asymmetric"}},
		"large segments get through": {
			stage: func(f *fleet) { f.keepExchanging(f.far.A, 40000, 40000) },
			want:  []string{"ANSWERED", "not checked"},
			wrong: []string{"STALLED", "ONE-WAY"}},
		"30% packet loss": {
			stage: func(f *fleet) {
				f.far.Node.NFT(`table netdev wire { chain c {
					type filter hook ingress device eth0 priority 0; numgen random mod 100 < 30 drop; }; }`)
				f.keepExchanging(f.far.A, 10, 10)
			},
			want:  []string{"LOSSY", "% of the connections (", "had to repeat a packet", "could be: packets are lost"},
			wrong: []string{"MTU", "targetPort", "ONE-WAY"}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			c.stage(f)
			f.awaitStory(c.want, c.wrong)
		})
	}
}

// detour sends the replies to a busy client by way of the third node.
func (f *fleet) detour() {
	f.far.Node.Run("ip", "route", "replace", f.Node.PodCIDR[lab.IPv4].String(), "via", f.third.Node.IP[lab.IPv4].String())
	keepConnecting(f.Rig, f.Client, lab.TCP, f.to)
}

func TestAnAsymmetricRouteIsNamed(t *testing.T) {
	f := newFleet(t)
	f.third.Start()
	f.detour()

	const rule = "iptables-nft table filter, chain KUBE-FORWARD, rule 2 (ct state invalid drop)"
	f.awaitStory([]string{
		"REPLY-DROPPED",
		"on FAR: answered, and the reply left for next hop 192.168.0.13, which is node THIRD and not node1",
		"on THIRD: replies from 10.244.2.2 come in on eth0, are invalid to conntrack, and are dropped by the proxy's own rule, " + rule,
		"fix: the route is asymmetric: have FAR send to 10.244.1.4 by way of node1",
	}, []string{"the pod hangs", "targetPort"})
	f.third.AwaitCommand("WARN invalid the proxy's own rule has dropped", "doctor")
	awaitAnswer(f.third, []string{"trace", "--invalid", "--for=500ms"}, badNews, "ONE-WAY", rule,
		"most likely an asymmetric route: 10.244.2.2 reaches 10.244.1.4 by way of this node")
	f.Command("trace", "--invalid", "--for=100ms").Want(0, "No invalid packet")
}

func TestAnAsymmetricRouteIsNamedInLegacyIPTables(t *testing.T) {
	f := newFleet(t)
	shell(f.third, "iptables-legacy -w -t mangle -N KUBE-IPTABLES-HINT") // as kubelet shows which back end it uses
	f.third.Start()
	f.detour()
	awaitAnswer(f.third, tracing("web"), badNews, "ONE-WAY",
		"dropped by the proxy's own rule, iptables-legacy table filter, chain KUBE-FORWARD, rule 2")
}
