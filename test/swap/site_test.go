package swap

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

const servicePort = 80

// site is one node, with three pods that serve and two clients.
type site struct {
	*testing.T
	lab          *lab.Lab
	node         *lab.Node
	a, b, c      *lab.Pod
	pod, outside *lab.Host
}

// lastID keeps apart the Nodes and Services of sites that share an API server.
var lastID atomic.Int32

func newSite(t *testing.T) *site {
	s := &site{T: t, lab: lab.New(t)}
	s.node = s.lab.AddNode(fmt.Sprint("node-", lastID.Add(1)))
	s.a, s.b, s.c = s.node.AddPod("a"), s.node.AddPod("b"), s.node.AddPod("c")
	s.pod, s.outside = s.node.AddPod("client").Host, s.lab.AddClient("outside", s.node)
	return s
}

// newService returns a Service with a TCP and a UDP port, at every kind of address.
func newService(pods ...*lab.Pod) lab.Service {
	id := int(lastID.Add(1)) % 1000
	port := uint16(30000 + 2*id) // the next one is free for a health check
	return lab.Service{
		Name: fmt.Sprint("service-", id), ClusterIP: lab.ClusterIP(id), LoadBalancerIP: lab.LoadBalancerIP(id),
		Ports:     []lab.Port{{Name: "tcp", NodePort: port}, {Name: "udp", Protocol: lab.UDP, NodePort: port}},
		Endpoints: lab.Endpoints(pods...),
	}
}

func nodePort(svc lab.Service) uint16 { return svc.Ports[0].NodePort }

func objectsOf(services ...lab.Service) (objects []lab.Object) {
	for _, svc := range services {
		objects = append(objects, svc.Objects()...)
	}
	return objects
}

// files returns a store with the site's Node and the Services.
func (s *site) files(services ...lab.Service) *lab.Files {
	return lab.NewFiles(s, append(objectsOf(services...), s.node.Object())...)
}

// awaitPod waits until a pod answers at a Service's ClusterIPs.
func (s *site) awaitPod(svc lab.Service, names ...string) {
	s.Helper()
	for _, f := range lab.Families {
		s.pod.AwaitPod(lab.TCP, svc.ClusterIP.At(f, servicePort), names...)
	}
}

// wantSticky checks that many connections all reach one pod, and returns it.
func (s *site) wantSticky(from *lab.Host, probe lab.Probe) string {
	s.Helper()
	probe.Timeout = answerTimeout
	first := from.Send(probe)
	for range 30 {
		if err := from.Send(probe).WantPod(first.Pod); err != nil {
			s.Fatalf("affinity at %s: %v", probe.To, err)
		}
	}
	return first.Pod
}

func (s *site) must(err error) {
	if err != nil {
		s.Helper()
		s.Fatal(err)
	}
}

// result is how a command ended.
type result struct {
	status         int
	stdout, stderr string
}

// run runs nftproxy on the node, to its end.
func (s *site) run(args ...string) result {
	s.Helper()
	return s.runBehind(nil, args...)
}

// runBehind is run through a wrapper, such as setpriv.
func (s *site) runBehind(wrapper []string, args ...string) result {
	s.Helper()
	line := slices.Concat([]string{"30"}, wrapper, []string{lab.NFTProxy.Path(s), "--conntrack-max-per-core=0"}, args)
	var stdout, stderr strings.Builder
	cmd := exec.Command("timeout", line...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = s.TempDir(), &stdout, &stderr
	if err := s.node.NS.Do(cmd.Run); cmd.ProcessState == nil {
		s.Fatal(err)
	}
	return result{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

func (s *site) mustRun(args ...string) result {
	s.Helper()
	r := s.run(args...)
	if r.status != 0 {
		s.Fatalf("nftproxy %q: %+v", args, r)
	}
	return r
}

// sysctl reads a setting of the node.
func (s *site) sysctl(name string) string {
	s.Helper()
	var value []byte
	s.must(s.node.NS.Do(func() (err error) {
		value, err = os.ReadFile("/proc/sys/" + strings.ReplaceAll(name, ".", "/"))
		return err
	}))
	return strings.TrimSpace(string(value))
}

// ruleset lists every table with its handles, which change when anything is
// written again, and without what traffic changes.
func (s *site) ruleset() string {
	s.Helper()
	return s.node.Run(lab.Tool(s, "nft"), "--stateless", "--terse", "--handle", "list", "ruleset")
}

var iptablesTools = [...]string{lab.IPv4: "iptables-nft", lab.IPv6: "ip6tables-nft"}

// restore adds rules, in the form of iptables-save, to both families.
func (s *site) restore(rules string) {
	s.Helper()
	for _, tool := range iptablesTools {
		cmd := s.node.NS.Command(lab.Tool(s, tool+"-restore"), "--noflush")
		cmd.Stdin = strings.NewReader(rules)
		if out, err := cmd.CombinedOutput(); err != nil {
			s.Fatalf("%s-restore: %v\n%s", tool, err, out)
		}
	}
}

// noise is the lines of iptables-save that say nothing: comments, and built-in chains that accept.
var noise = regexp.MustCompile(`^(#|COMMIT|:[A-Z]+ ACCEPT)`)

// iptables lists the chains and rules of both families, each after its family and table.
func (s *site) iptables() (lines []string) {
	s.Helper()
	for f, tool := range iptablesTools {
		table := ""
		for line := range strings.Lines(s.node.Run(lab.Tool(s, tool+"-save"))) {
			line, _, _ = strings.Cut(strings.TrimSpace(line), " [") // counters
			switch {
			case strings.Contains(line, "incompatible"):
				s.Fatalf("%s-save: %s", tool, line)
			case strings.HasPrefix(line, "*"):
				table = line[1:]
			case !noise.MatchString(line):
				lines = append(lines, fmt.Sprint(lab.Family(f), " ", table, " ", line))
			}
		}
	}
	slices.Sort(lines)
	return lines
}

// closedFirewall drops by default, as on a node with Docker and a hardened
// INPUT chain. Only a proxy's accept rules let in Service traffic from outside,
// the answers of pods, and health checks.
const closedFirewall = `*filter
:INPUT DROP
:FORWARD DROP
-A INPUT -i lo -j ACCEPT
-A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A FORWARD -i veth+ -m conntrack --ctstate NEW -j ACCEPT
COMMIT
`
