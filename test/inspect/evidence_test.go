package inspect

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"testing"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/nftproxy/nftproxy/cmd/inspect/explain"
	"github.com/nftproxy/nftproxy/test/lab"
)

// unusedPort is one on which the lab's pods do not listen by themselves.
const unusedPort = 9000

// listenAt has the pods a and b serve the Service from sockets that are bound to one address each.
func (i *incident) listenAt(address func(*lab.Pod) netip.Addr) {
	for _, pod := range []*lab.Pod{i.A, i.B} {
		pod.Serve(pod.Name, netip.AddrPortFrom(address(pod), unusedPort))
	}
	i.web.Ports[0].TargetPort = unusedPort
	i.Apply(i.web)
}

// serveDNS makes the Service a DNS server, whose pods give the code for a name.
func (i *incident) serveDNS(code func(name string) dnsmessage.RCode, pods ...*lab.Pod) {
	for _, pod := range pods {
		var conn net.PacketConn
		i.Must(pod.NS.Do(func() (err error) {
			conn, err = net.ListenPacket("udp", fmt.Sprint(":", unusedPort))
			return err
		}))
		i.Cleanup(func() { conn.Close() })
		go answerQueries(conn, code)
	}
	i.web.Ports = []lab.Port{{Name: "dns", Protocol: lab.UDP, Port: 53, TargetPort: unusedPort}}
	i.web.Endpoints = lab.Endpoints(pods...)
	i.Apply(i.web)
}

func answerQueries(conn net.PacketConn, code func(name string) dnsmessage.RCode) {
	for buffer := make([]byte, 512); ; {
		length, client, err := conn.ReadFrom(buffer)
		if err != nil {
			return
		}
		var m dnsmessage.Message
		if m.Unpack(buffer[:length]) == nil && len(m.Questions) == 1 {
			m.Response, m.RCode = true, code(m.Questions[0].Name.String())
			answer, _ := m.Pack()
			_, _ = conn.WriteTo(answer, client) // the probe notices a lost answer
		}
	}
}

func resolves(string) dnsmessage.RCode { return dnsmessage.RCodeSuccess }

// rejectAsK3s rejects as kube-router's network policies do.
func rejectAsK3s(node *lab.Node, matches string) {
	node.Run("sh", "-ec", "iptables-nft -I FORWARD "+matches+" -j REJECT")
}

// shrinkMTU lowers the MTU of the link to a node's first pod, and drops the ICMP errors that would say so.
func shrinkMTU(node *lab.Node) {
	node.Run("ip", "link", "set", lab.PodInterfacePrefix+"1", "mtu", "1480")
	node.NFT(foreignChain("filter", "output", 0, "icmp type destination-unreachable drop"))
}

// Each of these looks like another fault, or like none, until the evidence is read closely.
func TestExplainNamesNoWrongCause(t *testing.T) {
	runDrills(t, map[string]drill{
		"a policy rejects with ICMP": {
			stage: func(i *incident) { rejectAsK3s(i.addRemotePods(), "-p tcp") },
			answers: []answer{says(probeWeb, 0, "LIMITED",
				"a firewall or network policy on node node2 rejects connections to 2 of 3 endpoints with ICMP",
				"probe: rejected by 192.168.0.12").butNot("targetPort", "refused")}},
		"the pods listen on IPv4 only": {
			stage: func(i *incident) {
				i.web.ClusterIP = lab.ClusterIP(1)
				i.listenAt(func(p *lab.Pod) netip.Addr { return p.IP[lab.IPv4] })
			},
			answers: []answer{says(probeWeb, 0, "LIMITED",
				"port 9000 is open in IPv4 only: over IPv6, connections are refused by every endpoint").butNot("targetPort", "firewall")}},
		"the pods listen on 127.0.0.1": {
			stage: func(i *incident) { i.listenAt(func(*lab.Pod) netip.Addr { return lab.Loopback[lab.IPv4] }) },
			answers: []answer{says(probeWeb, badNews, "FAILING", "could be: the process listens only on 127.0.0.1",
				"next: kubectl -n default debug -it a ")}},
		"DNS is dropped on the way": {
			stage: func(i *incident) {
				remote := i.Lab.AddNode("node2")
				i.serveDNS(resolves, i.A, remote.AddPod("far"))
				awaitAnswer(i.Rig, probeWeb, 0, "OK default/web", "far node2 - yes; probe: answered")
				remote.NFT(foreignChain("filter", "forward", 0, "meta l4proto udp drop"))
			},
			answers: []answer{says(probeWeb, 0, "LIMITED",
				"DNS queries to 1 of 2 endpoints go unanswered: 10.244.2.2:9000 (far on node2)").butNot("SERVFAIL")}},
		"DNS fails upstream": {
			stage: func(i *incident) {
				i.serveDNS(func(name string) dnsmessage.RCode {
					if name == "." {
						return dnsmessage.RCodeServerFailure
					}
					return dnsmessage.RCodeNameError
				}, i.A)
			},
			answers: []answer{says(probeWeb, 0, "LIMITED", "DNS queries arrive, but get SERVFAIL for an outside name",
				"next: kubectl -n default logs a").butNot("a cluster name", "unanswered")}},
		"an MTU black hole": {
			stage: func(i *incident) { shrinkMTU(i.addRemotePods()) },
			answers: []answer{says(probeWeb, 0, "LIMITED",
				"large segments (packets of 1500 bytes) go unanswered, while small ones are answered: 10.244.2.2:8080 (far1 on node2) could be").
				butNot("repeated")}},
		"30% packet loss": {
			flags: keepTrying,
			stage: func(i *incident) { i.addRemotePods().LosePackets(30) },
			answers: []answer{says(probeWeb, 0, "LIMITED", "% of probes (", "had to be repeated: 10.244.2.",
				"could be: packets are lost").butNot("targetPort", "refused")}},
		"a named targetPort is missing on a pod": {
			stage: func(i *incident) {
				// This is what the EndpointSlice controller writes for such a pod.
				i.web.Endpoints = lab.Endpoints(i.B)
				portless := i.web.Slice(lab.IPv4)
				portless.Name, portless.Ports = "web-portless", nil
				i.Store.Apply(portless)
				i.serve(i.A)
			},
			answers: []answer{says(explainWeb, 0, "LIMITED",
				"port 80/TCP leaves out 1 ready endpoint, whose EndpointSlice lacks it: b could be: targetPort is a name")}},
		"several faults at once": {
			stage: func(i *incident) {
				remote := i.addRemotePods()
				i.web.Endpoints = append(i.web.Endpoints, i.B.Endpoint(), i.C.Endpoint())
				i.web.SourceRanges = []string{"198.51.100.0/24"}
				i.Apply(i.web)
				rejectAsK3s(remote, "-d 10.244.2.2")
				i.B.NFT(foreignChain("filter", "input", 0, "tcp dport 8080 reject with tcp reset"))
				shell(i.Rig, "ip route replace unreachable 10.244.1.5/32")
			},
			answers: []answer{says(probeWeb, 0, "LIMITED", "loadBalancerSourceRanges does not cover",
				"also connections are refused by 1 of 5 endpoints, though ready: 10.244.1.3:8080",
				"also this node has no route to 1 of 5 endpoints: 10.244.1.5:8080",
				"also a firewall or network policy on node node2 rejects connections to 1 of 5 endpoints").butNot("targetPort")}},

		"a policy stops the clients, and not the node": {
			stage: func(i *incident) { i.B.NFT(foreignChain("filter", "input", 0, "ip saddr 10.244.1.4 drop")) },
			answers: []answer{says(probeWeb, 0, "LIMITED",
				"clients' connections to 1 of 2 endpoints go unanswered, though this node's own get through").butNot("hangs", "is down")}},
		"a policy stops the node, and not the clients": {
			stage: func(i *incident) {
				i.serve(i.B)
				i.Client.Hold(i.to)
				i.B.NFT(foreignChain("filter", "input", 0, "ip saddr != 10.244.1.4 drop"))
			},
			answers: []answer{says(probeWeb, 0, "LIMITED",
				"this node's probes of every endpoint are unanswered, though clients' connections have lately been answered").
				butNot("hangs", "is down")}},
		"a pod's own firewall rejects over IPv6": {
			stage: func(i *incident) {
				i.web.ClusterIP = lab.ClusterIP(1)
				i.Apply(i.web)
				i.B.NFT(foreignChain("filter", "input", 0, "tcp dport 8080 reject with icmpv6 port-unreachable"))
			},
			answers: []answer{says(probeWeb, 0, "LIMITED",
				"a firewall or network policy on the endpoint itself rejects").butNot("IPv4 only", "targetPort")}},
		"a policy rejects DNS": {
			stage: func(i *incident) {
				remote := i.Lab.AddNode("node2")
				i.Store.Apply(remote.Object())
				i.serveDNS(resolves, remote.AddPod("far"))
				rejectAsK3s(remote, "-p udp")
			},
			answers: []answer{says(probeWeb, badNews, "FAILING", "network policy on node node2 rejects").butNot("targetPort", "refused")}},
		"the other node has lost its route to a pod": {
			stage: func(i *incident) { i.addRemotePods().Run("ip", "route", "replace", "unreachable", "10.244.2.2/32") },
			answers: []answer{says(probeWeb, 0, "LIMITED", "node node2 cannot reach 1 of 3 endpoints: 10.244.2.2:8080").
				butNot("this node has no route", "rejects", "targetPort")}},
		"a smaller MTU that ICMP reports is no fault": {
			stage: func(i *incident) {
				i.addRemotePods().Run("ip", "link", "set", lab.PodInterfacePrefix+"1", "mtu", "1300")
			},
			answers: []answer{says(probeWeb, 0, "OK default/web", "lookups) not checked what policies").
				butNot("large segments")}},
	})
}

// The probe's segments must never reach an application, which might take them for a request.
func TestAProbeSendsTheApplicationNothing(t *testing.T) {
	r := lab.NewRig(t)
	s := webService(r, 1, "web")
	s.ClusterIP, s.Ports[0].TargetPort = lab.ClusterIP(1), unusedPort
	r.Apply(s)
	r.Start()
	listener := r.A.Listen(fmt.Sprint(":", unusedPort))
	var ended, received atomic.Int64
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				n, _ := io.Copy(io.Discard, conn)
				received.Add(n)
				ended.Add(1)
			}()
		}
	}()

	attempts := 0
	for _, e := range lab.Decode[explain.Report](r.Command("explain", "web", "--probe", "-o", "json")).Services[0].Traffic {
		attempts += e.Attempts
		if e.PacketSize != 1500 || e.Stalls {
			t.Errorf("want a full-sized packet to have arrived: %+v", e.Result)
		}
	}
	lab.Eventually(t, "every connection to end", func() error {
		if attempts == 0 || ended.Load() != int64(attempts) {
			return fmt.Errorf("%d of %d have", ended.Load(), attempts)
		}
		return nil
	})
	if received.Load() != 0 {
		t.Errorf("the application got %d bytes", received.Load())
	}
}
