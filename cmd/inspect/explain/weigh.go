package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/cmd/inspect/probe"
	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/cmd/inspect/target"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// This file turns evidence into findings. A finding names a cause only when the
// evidence excludes the others. Otherwise it lists them, with the command that tells them apart.

// Weigh adds findings for the evidence on real traffic, probes and other programs' rules, and lowers the verdicts to
// match.
func (r *Report) Weigh() {
	for i := range r.Services {
		s := &r.Services[i]
		if s.Verdict == Ignored {
			continue
		}
		w := weighing{Service: s, node: r.Node, pools: s.poolTraffic()}
		for _, text := range s.Intercepted {
			s.addFinding(Limited, screen.Finding{Seen: text})
		}
		w.failures()
		w.hiddenRefusals()
		w.losses()
		w.stalls()
		w.dnsFailures()
		w.missingPorts()
		if r.Stale != "" {
			s.addFinding(Limited, r.staleness())
		}
		s.Unchecked = w.unchecked()
	}
}

func (r *Report) staleness() screen.Finding {
	return screen.Finding{
		Seen: "the rules may be out of date, since this node is " + r.Stale,
		Next: "kubectl nftproxy status --node " + r.Node,
	}
}

// weighing holds the state needed to weigh the evidence on one Service.
type weighing struct {
	*Service
	node  string
	pools map[string][]*Traffic
}

func (w weighing) name() string { return target.Target{Name: w.Name}.String() }

func (w weighing) traceCommand() string {
	return fmt.Sprintf("kubectl nftproxy trace %s --node %s", w.name(), w.node)
}

func (w weighing) probeCommand() string {
	return fmt.Sprintf("kubectl nftproxy explain %s --probe", w.name())
}

func kubectl(verb string) func(namespace, pod string) string {
	return func(namespace, pod string) string { return fmt.Sprintf("kubectl -n %s %s %s", namespace, verb, pod) }
}

// podCommand returns a command about an endpoint's pod. If no pod is known, it returns one that shows the
// EndpointSlices.
func (w weighing) podCommand(t *Traffic, command func(namespace, pod string) string) string {
	if t.Pod == "" {
		return fmt.Sprintf("kubectl -n %s get endpointslices -l kubernetes.io/service-name=%s -o yaml", w.Name.Namespace, w.Name.Name)
	}
	return command(w.Name.Namespace, t.Pod)
}

// where returns the endpoints that pass a test, each once. It looks at those that are in use or set aside.
func (w weighing) where(test func(*Traffic) bool) (list []*Traffic) {
	seen := map[*Traffic]bool{}
	for _, pool := range w.Pools {
		for _, t := range w.pools[pool.Name] {
			if !seen[t] && test(t) {
				seen[t] = true
				list = append(list, t)
			}
		}
	}
	return list
}

// fails reports whether the endpoint failed its probe, is on a node that seems dead, or leaves real connections
// unanswered. The last does not count if the probe got through after repeats, which losses reports as packet loss.
func (t *Traffic) fails() bool {
	return t.Probe != "" && t.Probe != probe.Answered || t.setAside || t.Silent && t.Repeats == 0
}

// servesClients reports whether real connections have lately reached the endpoint, although the probe was dropped or
// rejected. A NetworkPolicy that admits the clients, but not this node, has that effect.
func (t *Traffic) servesClients() bool {
	return (t.Probe == probe.Silent || t.Probe == probe.Rejected) && t.Open+t.Closed > 0 && !t.Silent && !t.setAside
}

// fault is the way in which an endpoint fails. Endpoints with equal faults share one finding.
type fault struct {
	// probe is Answered or empty if only real connections fail.
	probe probe.Outcome
	// by says who sent an ICMP error.
	by string
	// otherFamily is set if the same pod answers on the same port in the other IP family.
	otherFamily bool
	// onlyProbe is set if real connections get through.
	onlyProbe bool
	// deadNode names the endpoint's node, if that is set aside.
	deadNode string
}

// fault says how t fails. answering holds the socket of each endpoint that answered its probe.
func (t *Traffic) fault(answering map[string]bool) fault {
	f := fault{probe: t.Probe, onlyProbe: t.servesClients()}
	switch {
	case t.setAside:
		return fault{deadNode: t.Node}
	case t.Probe == probe.Refused:
		f.otherFamily = t.Pod != "" && answering[t.socket()]
	case t.By.IsValid():
		f.by = probe.Sender(t.By, t.Address.Addr(), t.ByNode)
	}
	return f
}

// socket names a pod's port, in a way that is the same for the pod's IPv4 and IPv6 endpoints.
func (t *Traffic) socket() string { return fmt.Sprint(t.Pod, " ", t.Address.Port(), t.Protocol) }

// failures adds a finding for each way in which the endpoints of each pool fail. The verdict is Failing if no endpoint
// works, unless another program takes the connections first, and may be serving them.
func (w weighing) failures() {
	verdict, answering := Limited, map[string]bool{}
	working := w.where(func(t *Traffic) bool { return !t.fails() || t.servesClients() })
	if len(working) == 0 && len(w.Intercepted) == 0 {
		verdict = Failing
	}
	for _, t := range w.where(func(t *Traffic) bool { return t.Probe == probe.Answered }) {
		answering[t.socket()] = true
	}
	faultOf := func(t *Traffic) fault { return t.fault(answering) }
	told := map[*Traffic]bool{} // an endpoint can be in both the Cluster and the Local pool
	for _, pool := range w.Pools {
		var failing []*Traffic
		for _, t := range w.pools[pool.Name] {
			if t.fails() && !told[t] {
				told[t] = true
				failing = append(failing, t)
			}
		}
		for _, alike := range screen.GroupBy(failing, faultOf) {
			w.addFinding(verdict, w.describe(faultOf(alike[0]), alike, w.pools[pool.Name]))
		}
	}
}

// hiddenRefusals reports the endpoints that have refused real connections, which only the retry worker knows of. The
// kernel deletes a conntrack entry whose first reply is a reset. See nf_conntrack_tcp_packet in
// https://github.com/torvalds/linux/blob/master/net/netfilter/nf_conntrack_proto_tcp.c.
func (w weighing) hiddenRefusals() {
	refusing := w.where(func(t *Traffic) bool { return t.Refusals > 0 && !t.fails() })
	if len(refusing) == 0 {
		return
	}
	first, count := refusing[0], 0
	for _, t := range refusing {
		count += t.Refusals
	}
	w.addFinding(Limited, screen.Finding{
		Seen:   fmt.Sprintf("retries may hide that %s lately refused %s", examples(refusing), model.Count(count, "connection")),
		Causes: []string{"the process has crashed, is exiting, or does not listen on that port", "a network policy that rejects some clients"},
		Next:   w.podCommand(first, kubectl("describe pod")),
	})
}

// howMany words a part of a pool, as in "2 of 5 endpoints".
func howMany(part, all []*Traffic) string {
	if len(part) == len(all) {
		return "every endpoint"
	}
	return fmt.Sprintf("%d of %s", len(part), model.Count(len(all), "endpoint"))
}

func examples(part []*Traffic) string { return screen.List(part, 2) }

func (w weighing) describe(f fault, alike, all []*Traffic) screen.Finding {
	first, subject := alike[0], howMany(alike, all)
	if f.onlyProbe {
		result := "unanswered"
		if f.probe == probe.Rejected {
			result = "rejected by " + f.by
		}
		return screen.Finding{
			Seen: fmt.Sprintf("this node's probes of %s are %s, though clients' connections have lately been answered: %s",
				subject, result, examples(alike)),
			Causes: []string{"a network policy that admits those clients and not this node, which is no fault", "a fault that has just begun"},
			Next:   w.traceCommand(),
		}
	}
	switch f.probe {
	case probe.Refused:
		return w.refusal(f, alike, all)
	case probe.Rejected:
		return screen.Finding{
			Seen: fmt.Sprintf("a firewall or network policy on %s rejects connections to %s with ICMP: %s",
				cmp.Or(f.by, "the way"), subject, examples(alike)),
			Next: w.traceCommand(),
		}
	case probe.NoRoute:
		return screen.Finding{
			Seen: fmt.Sprintf("this node has no route to %s: %s", subject, examples(alike)),
			Next: "kubectl get pods -A -o wide --field-selector spec.nodeName=" + w.node + ",spec.hostNetwork=true",
		}
	case probe.Unreachable:
		return screen.Finding{
			Seen:   fmt.Sprintf("%s cannot reach %s: %s", cmp.Or(f.by, "node "+w.node), subject, examples(alike)),
			Causes: probe.UnreachableCauses,
			Next:   w.podCommand(first, kubectl("get pod -o wide")),
		}
	case probe.Answered:
		return screen.Finding{
			Seen: fmt.Sprintf("clients' connections to %s go unanswered, though this node's own get through: %s",
				subject, examples(alike)),
			Causes: []string{
				"a network policy or firewall that stops those clients", "no route back to them, or an asymmetric one",
				"a fault that has just ended",
			},
			Next: w.traceCommand(),
		}
	}
	return w.silence(f, alike, all)
}

func (w weighing) refusal(f fault, alike, all []*Traffic) screen.Finding {
	first := alike[0]
	port, next := first.Address.Port(), w.podCommand(first, screen.Sockets)
	if f.otherFamily {
		family := model.FamilyOf(first.Address.Addr())
		other := model.PerFamily[model.Family]{model.IPv6, model.IPv4}[family]
		return screen.Finding{
			Seen: fmt.Sprintf("port %d is open in %s only: over %s, connections are refused by %s: %s",
				port, other, family, howMany(alike, all), examples(alike)),
			Next: next,
		}
	}
	portWorks := slices.ContainsFunc(all, func(t *Traffic) bool { return t.Probe == probe.Answered && t.Address.Port() == port })
	return screen.Finding{
		Seen:   fmt.Sprintf("connections are refused by %s, though ready: %s", howMany(alike, all), examples(alike)),
		Causes: probe.RefusalCauses(port, first.Protocol, portWorks), Next: next,
	}
}

func (w weighing) silence(f fault, alike, all []*Traffic) screen.Finding {
	first, what := alike[0], "connections"
	if first.Protocol == model.UDP {
		what = "datagrams"
	}
	if first.DNS {
		what = "DNS queries"
	}
	finding := screen.Finding{
		Seen:   fmt.Sprintf("%s to %s go unanswered: %s", what, howMany(alike, all), examples(alike)),
		Causes: []string{"a network policy or firewall that drops them", "the pod hangs, or is overloaded"},
		Next:   w.traceCommand(),
	}
	if !w.probed {
		finding.Next = w.probeCommand()
	}
	if slices.ContainsFunc(alike, func(t *Traffic) bool { return t.Node != w.node }) {
		finding.Causes = append(finding.Causes, "its node is down, or packets are lost on the way there or back")
	}
	elsewhere := func(t *Traffic) bool { return t.Node != first.Node }
	works := func(t *Traffic) bool { return !elsewhere(t) && !t.fails() }
	// Another node is suspected as a whole if several endpoints are silent, all of them are on it, and none there
	// works.
	wholeNode := first.Node != "" && first.Node != w.node && len(alike) > 1 &&
		!slices.ContainsFunc(alike, elsewhere) && len(w.where(works)) == 0
	if f.deadNode != "" || wholeNode {
		finding.Seen = fmt.Sprintf("no endpoint on node %s answers: %s", first.Node, examples(alike))
		finding.Causes = []string{"that node is down", "the way there or back is broken", "a network policy or firewall that drops them"}
	}
	if f.deadNode != "" {
		finding.Next = "kubectl describe node " + first.Node
	}
	return finding
}

// losses reports the share of probes that had to be repeated, unless there are so few that chance explains them.
func (w weighing) losses() {
	const minRepeats, minPercent = 2, 2
	count := func(list []*Traffic) (repeats, attempts int) {
		for _, t := range list {
			repeats, attempts = repeats+t.Repeats, attempts+t.Attempts
		}
		return repeats, attempts
	}
	lossy := w.where(func(t *Traffic) bool { return t.Repeats > 0 })
	repeats, attempts := count(lossy)
	_, total := count(w.where(func(*Traffic) bool { return true }))
	// Even a single repeat counts if clients' connections to that endpoint go unanswered too.
	corroborated := slices.ContainsFunc(lossy, func(t *Traffic) bool { return t.Silent })
	if !corroborated && (repeats < minRepeats || 100*repeats < minPercent*total) {
		return
	}
	w.addFinding(Limited, screen.Finding{
		Seen: fmt.Sprintf("%d%% of probes (%d of %d) had to be repeated: %s",
			100*repeats/attempts, repeats, attempts, examples(lossy)),
		Causes: probe.LossCauses,
		Next:   w.traceCommand(),
	})
}

func (w weighing) stalls() {
	stalled := w.where(func(t *Traffic) bool { return t.Stalls })
	if len(stalled) == 0 {
		return
	}
	w.addFinding(Limited, screen.Finding{
		Seen: fmt.Sprintf("large segments (packets of %d bytes) go unanswered, while small ones are answered: %s",
			stalled[0].PacketSize, examples(stalled)),
		Causes: probe.StallCauses,
		Next:   screen.OnNode(w.node, "tracepath -n "+stalled[0].Address.Addr().String()),
	})
}

// dnsFailures reports DNS servers that the probe reached, but that failed one of its queries.
func (w weighing) dnsFailures() {
	failing := w.where(func(t *Traffic) bool { return len(t.Unresolved) > 0 })
	if len(failing) == 0 {
		return
	}
	first := failing[0]
	finding := screen.Finding{
		Seen: fmt.Sprintf("DNS queries arrive, but get %s: %s", strings.Join(first.Unresolved, ", and "), examples(failing)),
		Causes: []string{
			"the DNS server cannot reach its upstream servers, or the API server", "its configuration does not cover that name",
		},
		Next: w.podCommand(first, kubectl("logs")),
	}
	if slices.ContainsFunc(first.Unresolved, func(text string) bool { return !strings.HasPrefix(text, probe.ServerFailure) }) {
		finding.Causes = append(finding.Causes, "packets are lost on the way there or back")
	}
	w.addFinding(Limited, finding)
}

// missingPorts reports ready endpoints that a port leaves out, while others serve it.
func (w weighing) missingPorts() {
	for _, entries := range screen.GroupBy(w.Unmatched, func(e Unused) string { return e.Lacks }) {
		if entries[0].Lacks == "" {
			continue
		}
		pods := screen.Distinct(entries, Unused.String) // a pod has an entry for each slice that lists it
		w.addFinding(Limited, screen.Finding{
			Seen: fmt.Sprintf("port %s leaves out %s, whose EndpointSlice lacks it: %s",
				entries[0].Lacks, model.Count(len(pods), "ready endpoint"), screen.List(pods, 5)),
			Causes: []string{"targetPort is a name that those pods' containers do not declare", "a mistake in a hand-written slice"},
			Next:   fmt.Sprintf("kubectl -n %s get pods -o 'custom-columns=POD:.metadata.name,PORTS:..ports[*].name'", w.Name.Namespace),
		})
	}
}

// unchecked says what the verdict does not vouch for.
func (w weighing) unchecked() (list []string) {
	switch {
	case len(w.Pools) == 0:
		return nil
	case w.Kernel == nil:
		return []string{"the node's kernel, firewalls and network, and whether the endpoints answer: this is only the plan"}
	case !w.probed:
		list = append(list, "whether the endpoints accept connections, packet loss, MTU and DNS answers: "+w.probeCommand())
	}
	if w.probed && len(w.where(func(t *Traffic) bool { return t.Probe == "" })) > 0 {
		list = append(list, "endpoints without a probe's result: UDP servers need not answer, and SCTP is not probed")
	}
	if w.probed && len(w.where(func(t *Traffic) bool { return t.Protocol == model.TCP && t.PacketSize == 0 })) > 0 {
		list = append(list, "large packets to some endpoints")
	}
	return append(list, "what policies and routes do to real clients and to large replies: "+w.traceCommand(),
		"what the application answers")
}
