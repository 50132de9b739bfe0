package scenario

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/test/lab"
)

// hold opens a TCP connection from each kind of source to each address of s.
func (w *world) hold(s lab.Service) (held []*lab.Conn) {
	w.Helper()
	for _, from := range members(anywhere) {
		for _, to := range members(everywhere) {
			for _, f := range lab.Families {
				held = append(held, w.client(from).Hold(w.address(s, to, f)))
			}
		}
	}
	return held
}

func (w *world) wantHeld(when string, held []*lab.Conn) {
	w.Helper()
	for _, conn := range held {
		w.must(conn.Ask().WantPod(conn.First.Pod), when, "an established connection")
	}
}

// serviceLife changes a Service step by step. Only new connections notice.
func serviceLife(w *world) {
	s := w.service(Case{})
	w.start()
	w.want("before the Service", s, Row{From: anywhere, To: external, Want: untouched})

	var held []*lab.Conn
	for _, pods := range [][]string{{"a1"}, {"a1", "a2", "b1", "b2"}, {"a2", "b1", "b2"}, {"a1", "b2"}, {"b1"}} {
		s.Endpoints = ready(pods...)
		w.apply(s)
		when := fmt.Sprint("with endpoints ", pods)
		w.want(when, s, Row{From: Outside, To: everywhere, Want: masqueraded(pods...)})
		if held == nil {
			held = w.hold(s)
		}
		w.wantHeld(when, held)
	}

	s.SourceRanges = outsideOnly
	w.apply(s)
	w.want("with source ranges", s, Row{From: Stranger, To: LoadBalancerIP, Want: dropped})
	w.wantHeld("with source ranges", held)

	old := s
	s.SourceRanges, s.ExternalIP = nil, s.ExternalIP.Add(maxServices)
	w.apply(s)
	w.want("with a new externalIP and no source ranges", s, Row{From: Stranger, To: everywhere, Want: masqueraded("b1")})
	w.want("at the old externalIP", old, Row{From: anywhere, To: ExternalIP, Want: untouched})

	s.Endpoints = nil
	w.apply(s)
	w.want("without endpoints", s, Row{From: anywhere, To: everywhere, Want: rejected})
	w.wantHeld("without endpoints", held)

	w.delete(s)
	w.want("after the Service", s, Row{From: anywhere, To: external, Want: untouched})
}

// restart kills the proxy under traffic, and changes objects while it is down.
func restart(w *world) {
	kept := w.service(Case{Service: lab.Service{Endpoints: ready("a1", "b1")}})
	sticky := w.service(Case{Service: lab.Service{AffinitySeconds: 600, Endpoints: ready("a1", "a2", "b1")}})
	changed := w.service(Case{Service: lab.Service{Endpoints: ready("a1")}})
	deleted := w.service(Case{Service: lab.Service{Endpoints: ready("a1")}})
	added := w.service(Case{Service: lab.Service{Endpoints: ready("b2")}})
	w.apply(kept, sticky, changed, deleted)
	w.start()

	held, chosen, flows := w.hold(kept), w.stick("at first", sticky, ClusterIP), w.openFlows(changed, everywhere, true)
	var streams []*lab.Traffic
	for _, f := range lab.Families {
		// UDP, since TCP would hide a short gap by trying again.
		p := lab.Probe{Protocol: lab.UDP, To: w.address(kept, ClusterIP, f), Timeout: answerTimeout}
		streams = append(streams, w.client(Pod).StartTraffic(p, 200, 20_000))
	}
	streams[0].AwaitMore(w, 10)

	proxy := w.proxies[0]
	proxy.Kill()
	changed.Endpoints = ready("a2")
	w.delete(deleted)
	w.apply(changed, added)
	w.want("while the proxy is down", deleted, Row{From: Outside, To: everywhere, Want: masqueraded("a1")})
	proxy.Relaunch()
	proxy.AwaitReady()

	for _, stream := range streams {
		stream.AwaitMore(w, 10)
		if report := stream.Stop(); report.Lost > 0 {
			w.Errorf("across the restart: %v", report)
		}
	}
	w.wantHeld("after the restart", held)
	w.wantKept("after the restart", chosen, w.stick("after the restart", sticky, everywhere), "")
	w.want("changed meanwhile", changed, Row{From: Outside, To: everywhere, Want: masqueraded("a2")})
	w.want("added meanwhile", added, Row{From: Outside, To: everywhere, Want: masqueraded("b2")})
	w.want("deleted meanwhile", deleted, Row{From: anywhere, To: external, Want: untouched})
	w.awaitFlows("the restart", flows, direct("a2"), lab.OtherPodPort)

	proxy.Stop()
	w.want("after SIGTERM", kept, Row{From: Outside, To: everywhere, Want: masqueraded("a1", "b1")})
}

// poolSizes grows and shrinks both pools of a Service, and expects even shares.
func poolSizes(w *world) {
	var pods []string
	for i := range 20 {
		pod := w.node1.AddPod(fmt.Sprint("p", i))
		w.pods[pod.Name], pods = pod, append(pods, pod.Name)
	}
	s := w.service(Case{Service: lab.Service{ExternalLocal: true}})
	w.start()
	for _, local := range [][]string{pods[:2], pods[:8], pods, pods[4:], pods[9:18], pods[15:]} {
		all := append([]string{"b1"}, local...)
		s.Endpoints = ready(all...)
		w.apply(s)
		when := fmt.Sprint(len(local), " local endpoints")
		w.want(when, s,
			Row{From: Pod, To: ClusterIP | NodePort, Want: direct(all...)},
			Row{From: Outside, To: LoadBalancerIP | NodePort, Want: direct(local...)})
		w.wantEven(when, w.path(s, Pod, ClusterIP, lab.IPv4), all)
	}
}

func (w *world) wantEven(when string, c check, pods []string) {
	w.Helper()
	const share, slack = 100, 65 // six and a half standard deviations
	c.Protocol = lab.UDP
	counts := map[string]int{}
	for range share * len(pods) {
		o := c.connect()
		if err := o.WantPod(pods...); err != nil {
			w.Fatalf("%s: %v", when, err)
		}
		counts[o.Pod]++
	}
	if slices.ContainsFunc(pods, func(pod string) bool { return counts[pod] < share-slack || counts[pod] > share+slack }) {
		w.Errorf("%s: uneven shares %v", when, counts)
	}
}

// externalIPOnNode gives a Service the node's own address, and another's NodePort as its port.
func externalIPOnNode(w *world) {
	other := w.service(Case{Service: lab.Service{Endpoints: ready("a1")}})
	s := w.service(Case{Service: lab.Service{Endpoints: ready("b1")}})
	s.ExternalIP = w.node1.IP
	for i := range s.Ports {
		s.Ports[i].Port = other.Ports[i].NodePort
	}
	w.apply(other, s)
	w.start()
	w.want("the externalIP comes first", other, Row{From: anywhere, To: NodePort, Want: masqueraded("b1")})

	w.delete(s)
	w.want("the NodePort is next", other, Row{From: anywhere, To: NodePort, Want: masqueraded("a1")})
}

func zoneChange(w *world) {
	s := w.service(Case{Service: lab.Service{Endpoints: []ep{{Pod: "a1", ForZone: zone1}, {Pod: "b1", ForZone: zone2}}}})
	w.apply(s)
	w.start()
	w.want("in zone1", s, Row{From: Pod, To: ClusterIP, Want: direct("a1")})

	w.node1.Zone = zone2
	w.store.Apply(w.node1.Object())
	for _, f := range lab.Families {
		w.client(Pod).AwaitPod(lab.TCP, w.address(s, ClusterIP, f), "b1")
	}
	w.want("in zone2", s, Row{From: Pod, To: ClusterIP, Want: direct("b1")})
}

// masqueradeMark sets the mark as a CNI plugin would, on packets that are for no Service.
func masqueradeMark(w *world) {
	w.start()
	for mark, want := range map[uint32]bool{0: false, 1 << 14: true, 1<<14 | 1: true, 1 << 13: false} {
		for _, f := range lab.Families {
			o := w.node1.Send(lab.Probe{From: w.node1.SecondIP[f], To: w.pods["b1"].IP.At(f, lab.PodPort), Mark: mark, Timeout: answerTimeout})
			if o.Pod != "b1" || o.Masqueraded != want {
				w.Errorf("%v with mark %#x: %v, want b1 and masquerading %v", f, mark, o, want)
			}
		}
	}
}

func contestedAddresses(w *world) {
	owner := w.service(Case{Service: lab.Service{Endpoints: ready("a1")}})
	rival := w.service(Case{Service: lab.Service{Endpoints: ready("b1")}})
	thief := w.service(Case{Service: lab.Service{Endpoints: ready("b2")}})
	rival.ExternalIP, thief.ExternalIP = owner.LoadBalancerIP, owner.ClusterIP
	w.start()
	w.apply(rival)
	w.apply(thief, owner)
	w.want("the owner", owner, Row{From: Outside, To: everywhere, Want: masqueraded("a1")})
	w.want("the loser of an LB IP", rival, Row{From: Outside, To: everywhere &^ ExternalIP, Want: masqueraded("b1")})
	w.want("the loser of a ClusterIP", thief, Row{From: Outside, To: everywhere &^ ExternalIP, Want: masqueraded("b2")})

	w.delete(owner)
	w.want("once the owner has gone", rival, Row{From: Outside, To: everywhere, Want: masqueraded("b1")})
}

func newServiceCIDR(w *world) {
	first := lab.ParseIPs("10.200.0.0", "fd00:200::")
	cidr := lab.ServiceCIDRObject()
	cidr.Name = "more"
	cidr.Spec.CIDRs = lab.Prefixes{netip.PrefixFrom(first[lab.IPv4], 24), netip.PrefixFrom(first[lab.IPv6], 120)}.Strings()
	await := func(verdict lab.Verdict) {
		for _, f := range lab.Families {
			to := first.Add(9).At(f, servicePort)
			w.decoy(w.lab.Gateway, to)
			lab.Eventually(w, to.String(), func() error { return w.client(Pod).Send(lab.Probe{To: to, Timeout: dropTimeout}).Want(verdict) })
		}
	}
	w.start()
	await(lab.Answered)
	w.store.Apply(cidr)
	await(lab.Dropped)
	w.store.Delete(cidr)
	await(lab.Answered)
}
