package scenario

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nftproxy/nftproxy/test/lab"
)

const (
	// Drops are waited for all at once, so a table pays this only a few times.
	dropTimeout = 300 * time.Millisecond

	// Each row is checked at least six times over, so few connections expose a pod too many.
	minConnections = 6
	// With this many for each pod, one is missed with a chance below 1e-21.
	maxConnections = 50
)

// Only a failing check waits this long.
var answerTimeout = lab.Patience / 6

// check is one source, destination, family and protocol of a Row.
type check struct {
	Observation
	name    string
	client  *lab.Host
	decider int // which node's proxy
	program lab.Program
	podPort uint16 // where endpoints must be reached
}

// want checks rows against a Service that the proxies have acted on.
func (w *world) want(when string, s lab.Service, rows ...Row) {
	w.Helper()
	w.run(w.expand(when, s, rows))
}

func (w *world) expand(name string, s lab.Service, rows []Row) (checks []check) {
	for _, row := range rows {
		if w.isKubeProxy() && row.KubeProxy.Verdict != "" {
			row.Want = row.KubeProxy
		}
		if row.Only == nil {
			row.Only = lab.Families
		}
		for _, from := range members(row.From) {
			for _, to := range members(row.To) {
				for _, f := range row.Only {
					c := w.path(s, from, to, f)
					c.name, c.Result = fmt.Sprintf("%s: %v to %v: want %v", name, from, to, row.Want), row.Want
					if !row.Want.Forwarded() {
						w.decoy(w.owner(to), c.To)
					}
					checks = append(checks, c.inEachProtocol(to)...)
				}
			}
		}
	}
	return checks
}

func (c check) inEachProtocol(to Destination) (checks []check) {
	if to == ClusterIPPing {
		c.Protocol = lab.Ping
		return []check{c}
	}
	for _, p := range c.Service.Ports {
		c.Protocol, c.podPort = p.Protocol, p.TargetPort
		checks = append(checks, c)
	}
	return checks
}

// path finds the two ends of connections from one source to one destination.
func (w *world) path(s lab.Service, from Source, to Destination, f lab.Family) check {
	c := check{Observation: Observation{Service: s, Source: from, To: w.address(s, to, f)}, client: w.client(from), program: w.target.Program}
	switch from {
	case Node:
		c.From = w.node1.SecondIP[f]
	case NodeAsLB:
		c.From = s.LoadBalancerIP[f]
		w.node1.AddAddr(c.From)
	default:
		c.From = c.client.IP[f]
	}
	if to == LoopbackNodePort {
		c.From = lab.Loopback[f]
	}
	if owner := w.owner(to); owner == w.node2.Host || from == RemotePod && owner != w.node1.Host {
		c.decider = 1
	}
	return c
}

func (w *world) client(from Source) *lab.Host {
	return map[Source]*lab.Host{
		Pod: w.pods["client"].Host, BridgedPod: w.pods["bridged"].Host, EndpointPod: w.pods["a1"].Host, RemotePod: w.pods["remote"].Host,
		Node: w.node1.Host, NodePrimary: w.node1.Host, NodeAsLB: w.node1.Host, Outside: w.outside, Stranger: w.stranger,
	}[from]
}

func (w *world) address(s lab.Service, to Destination, f lab.Family) netip.AddrPort {
	const otherPort = servicePort + 1
	nodePort := s.Ports[0].NodePort
	switch to {
	case ClusterIP, ClusterIPPing:
		return s.ClusterIP.At(f, servicePort)
	case ExternalIP:
		return s.ExternalIP.At(f, servicePort)
	case LoadBalancerIP:
		return s.LoadBalancerIP.At(f, servicePort)
	case SecondNodePort:
		return w.node1.SecondIP.At(f, nodePort)
	case LoopbackNodePort:
		return lab.Loopback.At(f, nodePort)
	case ClusterIPOtherPort:
		return s.ClusterIP.At(f, otherPort)
	case ExternalIPOtherPort:
		return s.ExternalIP.At(f, otherPort)
	case LoadBalancerIPOtherPort:
		return s.LoadBalancerIP.At(f, otherPort)
	case UnusedClusterIP:
		return s.ClusterIP.Add(maxServices).At(f, servicePort)
	}
	return w.owner(to).IP.At(f, nodePort)
}

// owner returns where packets to a destination end up if no rule touches them.
func (w *world) owner(to Destination) *lab.Host {
	switch to {
	case NodePort, SecondNodePort, LoopbackNodePort:
		return w.node1.Host
	case RemoteNodePort:
		return w.node2.Host
	}
	return w.lab.Gateway
}

// run makes the connections of all checks, and reports each row that fails once.
func (w *world) run(checks []check) {
	w.Helper()
	var answers, drops errgroup.Group
	answers.SetLimit(32) // more could overflow a pod's socket buffer
	drops.SetLimit(400)
	errs := make([]error, len(checks))
	for _, group := range []*errgroup.Group{&drops, &answers} {
		for i, c := range checks {
			if (c.Result.Verdict == lab.Dropped) == (group == &drops) {
				group.Go(func() error { errs[i] = c.run(); return nil })
			}
		}
	}
	_, _ = answers.Wait(), drops.Wait() // the errors are in errs

	failures := map[string][]string{}
	for i, c := range checks {
		if errs[i] != nil {
			failures[c.name] = append(failures[c.name], fmt.Sprintf("%s to %s: %v", c.Protocol, c.To, errs[i]))
		} else if w.target.Observe != nil {
			c.Proxy, c.Endpoints = w.proxies[c.decider], w.endpoints(c)
			w.target.Observe(w.T, c.Observation)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(failures)) {
		w.Errorf("%s\n%s", name, strings.Join(failures[name], "\n"))
	}
}

func (w *world) endpoints(c check) (list []netip.AddrPort) {
	if c.Result.Forwarded() {
		for _, pod := range c.Result.Pool {
			list = append(list, w.pods[pod].IP.At(lab.FamilyOf(c.To.Addr()), c.podPort))
		}
	}
	return list
}

func (c check) connect() lab.Outcome {
	p := lab.Probe{Protocol: c.Protocol, From: c.From, To: c.To, Timeout: answerTimeout}
	if c.Result.Verdict == lab.Dropped {
		p.Timeout = dropTimeout
	}
	return c.client.Send(p)
}

func (c check) run() error {
	if !c.Result.Forwarded() {
		return c.judge(c.connect())
	}
	seen := map[string]int{}
	for n := 1; n <= maxConnections*len(c.Result.Pool); n++ {
		o := c.connect()
		if err := c.judge(o); err != nil {
			return err
		}
		if seen[o.Pod]++; n >= minConnections && len(seen) == len(c.Result.Pool) {
			return nil
		}
	}
	return fmt.Errorf("answered only by %v", seen)
}

func (c check) judge(o lab.Outcome) error {
	want := c.Result
	if want.Verdict == lab.Rejected {
		want.Verdict = c.program.Rejection(c.Protocol)
	}
	hairpin := c.Source == EndpointPod && o.Pod == c.client.Name
	switch {
	case o.Verdict != want.Verdict,
		o.Verdict == lab.Answered && (!slices.Contains(want.Pool, o.Pod) || o.Masqueraded != (want.Masqueraded || hairpin)):
		return fmt.Errorf("%v", o)
	case want.Forwarded() && o.Port != c.podPort:
		return fmt.Errorf("%v on port %d, want %d", o, o.Port, c.podPort)
	}
	return nil
}
