package inspect

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

// incident is a node that serves default/web, from the pods a and b, to a client that keeps connecting.
type incident struct {
	*lab.Rig
	web lab.Service
	to  netip.AddrPort
}

// serve gives the Service other endpoints, and waits for the proxy to have them.
func (i *incident) serve(pods ...*lab.Pod) {
	i.web.Endpoints = lab.Endpoints(pods...)
	i.Apply(i.web)
	i.Client.AwaitPod(lab.TCP, i.to, pods[len(pods)-1].Name)
}

// addRemotePods puts two more endpoints on another node.
func (i *incident) addRemotePods() *lab.Node {
	remote := i.Lab.AddNode("node2")
	i.Store.Apply(remote.Object())
	i.serve(i.A, remote.AddPod("far1"), remote.AddPod("far2"))
	return remote
}

// Without keepTrying the proxy soon avoids a dead node, and leaves nothing to trace.
var keepTrying = []string{"--avoid-dead-nodes=false"}

func (i *incident) killRemoteNode() {
	remote := i.addRemotePods()
	if !slices.Contains(i.Flags, keepTrying[0]) {
		i.AwaitKnownNodes(1)
	}
	remote.Run("ip", "link", "set", lab.Uplink, "down")
	shell(i.Rig, "ip neighbour del 192.168.0.12 dev eth0") // the lab's entries never expire
}

// keepWaiting adds clients whose unanswered connections expose a dead node.
func (i *incident) keepWaiting() {
	traffic := i.Client.StartTraffic(lab.Probe{Protocol: lab.TCP, To: i.to, Timeout: 2500 * time.Millisecond}, 10, 600)
	i.Cleanup(func() { traffic.Stop() })
}

func (i *incident) removeRoute() {
	i.addRemotePods()
	shell(i.Rig, "ip route del 10.244.2.0/24; ip route del default; ip route add 10.96.0.0/12 via 192.168.0.1")
}

// exhaustPorts sends datagrams to a NodePort from more sources than masquerading has ports.
func (i *incident) exhaustPorts() {
	i.web.Ports = append(i.web.Ports, lab.Port{Name: "udp", Protocol: lab.UDP, NodePort: i.web.NodePort()})
	i.web.Endpoints = lab.Endpoints(i.A)
	i.Apply(i.web)
	i.to = i.Node.IP.At(lab.IPv4, i.web.NodePort())
	i.Outside.AwaitPod(lab.UDP, i.to, "a")
	i.A.Mute()
	i.Outside.Flood(i.Outside.IP.At(lab.IPv4, 1024), i.to, 1<<16-1024)
	keepConnecting(i.Rig, i.Client, lab.UDP, i.to)
}

// answer is what one command must say.
type answer struct {
	args   []string
	status int
	texts  []string
	// wrong holds causes that are not the one, and must not be named.
	wrong []string
}

func says(args []string, status int, texts ...string) answer { return answer{args, status, texts, nil} }

func (a answer) butNot(wrong ...string) answer {
	a.wrong = wrong
	return a
}

// The commands that an incident is put to.
var explainWeb, probeWeb, traceWeb = []string{"explain", "web"}, []string{"explain", "web", "--probe"}, tracing("web")

// drill is an incident, and what the commands must say of it.
type drill struct {
	flags   []string
	stage   func(*incident)
	answers []answer
}

func runDrills(t *testing.T, drills map[string]drill) {
	t.Parallel()
	for name, d := range drills {
		t.Run(name, func(t *testing.T) {
			i := &incident{Rig: lab.NewRig(t, d.flags...)}
			i.web = webService(i.Rig, 1, "web")
			i.to = i.web.ClusterIP.At(lab.IPv4, lab.ServicePort)
			i.Start()
			i.serve(i.A, i.B)
			if d.stage != nil {
				i.Command(probeWeb...).Want(0, "OK default/web", "every connection is forwarded")
				d.stage(i)
			}
			keepConnecting(i.Rig, i.Client, lab.TCP, i.to)
			for _, a := range d.answers {
				awaitAnswer(i.Rig, a.args, a.status, a.texts...).WantNo(a.wrong...)
			}
		})
	}
}

// Each incident lies outside the proxy's own plan, and each of its commands must name the cause alone.
func TestOneCommandNamesTheCauseOfAnIncident(t *testing.T) {
	flows, doctor := []string{"flows"}, []string{"doctor"}
	runDrills(t, map[string]drill{
		"a Ready pod refuses": {
			stage: func(i *incident) { i.B.NFT(foreignChain("filter", "input", 0, "tcp dport 8080 reject with tcp reset")) },
			answers: []answer{
				says(probeWeb, 0, "LIMITED", "refused by 1 of 2 endpoints, though ready: 10.244.1.3:8080 (b on node1)", "zone1").butNot("targetPort"),
				says(traceWeb, badNews, "REFUSED", "nftproxy chose 10.244.1.3:8080 (b on node1)", "as by a closed port 8080"),
			}},
		"a Ready pod is silent": {
			stage: func(i *incident) { i.B.NFT(foreignChain("filter", "input", 0, "drop")) },
			answers: []answer{
				says(explainWeb, 0, "LIMITED", "connections to 1 of 2 endpoints go unanswered: 10.244.1.3:8080 (b on node1)"),
				says(probeWeb, 0, "LIMITED", "probe: silent", "probe: answered"),
				says(flows, 0, "does not answer"),
				says(traceWeb, badNews, "UNANSWERED", "nothing came back", "could be: the pod hangs"),
			}},
		"a wrong targetPort": {
			stage: func(i *incident) {
				i.web.Ports[0].TargetPort = 9999
				i.Apply(i.web)
			},
			answers: []answer{says(probeWeb, badNews, "FAILING",
				"refused by every endpoint", "another port than 9999, which targetPort gives")}},
		"a dead node that is set aside": {
			stage: func(i *incident) {
				i.killRemoteNode()
				i.keepWaiting()
			},
			answers: []answer{
				says(explainWeb, 0, "LIMITED", "no endpoint on node node2 answers", "no: its node does not answer, and is set aside"),
				says(probeWeb, 0, "is set aside; probe: unreachable"),
			}},
		"a dead node": {
			flags: keepTrying,
			stage: (*incident).killRemoteNode,
			answers: []answer{
				says(explainWeb, 0, "LIMITED", "no endpoint on node node2 answers", "could be: that node is down"),
				says(probeWeb, 0, "node node1 cannot reach 2 of 3 endpoints", "probe: unreachable"),
				says(traceWeb, badNews, "the next hop, 192.168.0.12 on eth0, is down", "check that node node2 is up"),
			}},
		"a drop on the next node": {
			flags: keepTrying,
			stage: func(i *incident) { i.addRemotePods().NFT(foreignChain("filter", "forward", 0, "drop")) },
			answers: []answer{says(traceWeb, badNews, "left by eth0 for next hop 192.168.0.12, and nothing came back",
				":8080' --node node2 --from 10.244.1.4")}},
		"a missing route": {
			stage:   (*incident).removeRoute,
			answers: []answer{says(probeWeb, 0, "LIMITED", "this node has no route to 2 of 3 endpoints")}},
		"a missing route, traced": {
			flags:   keepTrying,
			stage:   (*incident).removeRoute,
			answers: []answer{says(traceWeb, badNews, "NO-ROUTE", "this node has no route to 10.244.2.")}},
		"a missing route, beside a default one": {
			flags: keepTrying,
			stage: func(i *incident) {
				i.addRemotePods()
				shell(i.Rig, "ip route del 10.244.2.0/24")
			},
			answers: []answer{says(traceWeb, badNews, "UNANSWERED", "only the default route covers 10.244.2.")}},
		"a foreign drop of the request": {
			stage: func(i *incident) { i.Node.NFT(foreignChain("filter", "forward", 0, "ip daddr 10.244.1.3 drop")) },
			answers: []answer{says(traceWeb, badNews, "dropped by nftables table inet other, chain c, handle 2",
				"ip daddr 10.244.1.3 drop", "ANSWERED")}},
		"a foreign drop of the reply": {
			stage: func(i *incident) { shell(i.Rig, "iptables-nft -I FORWARD -s 10.244.1.3 -j DROP") },
			answers: []answer{says(traceWeb, badNews, "REPLY-DROPPED",
				"iptables-nft table filter, chain FORWARD, rule 1 (ip saddr 10.244.1.3 drop)")}},
		"a foreign DNAT wins": {
			stage: func(i *incident) {
				i.Node.NFT(foreignChain("nat", "prerouting", -150,
					"ip daddr 10.96.1.1 tcp dport 80 dnat ip to 10.244.1.5:8080"))
			},
			answers: []answer{
				says(explainWeb, 0, "LIMITED", "10.96.1.1:80/TCP are translated first by nftables table inet other, chain c"),
				says(traceWeb, badNews, "DIVERTED",
					"translated to 10.244.1.5:8080 by nftables table inet other, chain c, handle 2"),
			}},
		"NodeLocal DNSCache": {
			stage: func(i *incident) {
				shell(i.Rig,
					"ip addr add 10.96.1.1/32 dev lo; iptables-nft -t raw -A PREROUTING -d 10.96.1.1 -p tcp --dport 80 -j NOTRACK")
			},
			answers: []answer{says(explainWeb, 0, "LIMITED", "taken by a process on this node, such as NodeLocal DNSCache",
				"chain PREROUTING, rule 1")}},
		"NodeLocal DNSCache, in legacy iptables": {
			stage: func(i *incident) {
				shell(i.Rig, "ip addr add 10.96.1.1/32 dev lo; iptables-legacy -w -t raw -A PREROUTING -d 10.96.1.1 -j NOTRACK")
			},
			answers: []answer{
				says(explainWeb, 0, "LIMITED", "most likely taken by a process on this node", "iptables-legacy table raw"),
				says(traceWeb, badNews, "DIVERTED", "not translated; the likely cause is iptables-legacy table raw"),
			}},
		"exhausted ports": {
			stage: (*incident).exhaustPorts,
			answers: []answer{
				says(doctor, badNews, "masquerading has run out of source ports", "towards 10.244.1.2:8080/UDP"),
				says(traceWeb, badNews, "LOST", "masquerading found no free source port"),
			}},
		"long-lived connections on a removed pod": {
			stage: func(i *incident) {
				i.serve(i.C)
				i.Client.Hold(i.to)
				i.serve(i.A)
			},
			answers: []answer{
				says(flows, 0, "default/web 10.244.1.5:8080/TCP", "10.244.1.2:8080/TCP a node1", "has left the Service, and still holds connections"),
				says(explainWeb, 0, "OK default/web", "has left the Service"),
			}},
		"a wrong node name": {
			flags:   []string{"--hostname-override=node-1"},
			answers: []answer{says(doctor, badNews, `FAIL node there is no Node "node-1"`, "--hostname-override")}},
		"a wrong cluster CIDR": {
			flags: []string{"--cluster-cidr=10.245.0.0/16"},
			answers: []answer{says(doctor, badNews,
				"FAIL clusterCIDR 10.245.0.0/16 leaves out this Node's pod CIDR 10.244.1.0/24")}},
	})
}
