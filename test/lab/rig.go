package lab

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
)

// ServicePort is the port of the Services that [NewService] makes.
const ServicePort = 80

// Flags that choose a mode. The default is iptables.
const (
	IPTablesMode = "--proxy-mode=iptables"
	IPVSMode     = "--proxy-mode=ipvs"
	NFTablesMode = "--proxy-mode=nftables"
)

// Rig is one node with pods, clients and a proxy: the start of a test that runs the daemon.
type Rig struct {
	*testing.T
	Lab     *Lab
	Node    *Node
	A, B, C *Pod  // for use as endpoints
	Client  *Host // a pod
	Outside *Host // a client outside the cluster, whose default route is the node
	Store   Store
	Flags   []string // given to every proxy
	Proxy   *Proxy   // the last that was started
}

// NewRig makes the test parallel, and returns a rig whose node is "node1" and whose objects are in files.
func NewRig(t *testing.T, flags ...string) *Rig {
	t.Helper()
	t.Parallel()
	return newRig(t, New(t), "node1", NewFiles(t, ServiceCIDRObject()), flags)
}

// NewRigOn returns a rig on a store that other tests may share, such as an API server. Its node has a unique name.
func NewRigOn(t *testing.T, store Store, flags ...string) *Rig {
	t.Helper()
	return newRig(t, New(t), fmt.Sprint("node-", UniqueID()), store, flags)
}

// Peer returns the rig of one more node in the same lab. It has the same Flags, and pods of the same names.
func (r *Rig) Peer(store Store) *Rig {
	r.Helper()
	return newRig(r.T, r.Lab, fmt.Sprint("node-", UniqueID()), store, r.Flags)
}

func newRig(t *testing.T, l *Lab, name string, store Store, flags []string) *Rig {
	t.Helper()
	r := &Rig{T: t, Lab: l, Store: store, Flags: flags}
	r.Node = r.Lab.AddNode(name)
	r.Node.Zone = "zone1"
	r.Node.Run(Tool(t, "conntrack"), "--count") // has the kernel load its module
	r.Node.KeepUDPFlows()
	r.A = r.Node.AddPod("a")
	r.B = r.Node.AddPod("b")
	r.Client = r.Node.AddPod("client").Host
	r.C = r.Node.AddPod("c")
	r.Outside = r.Lab.AddClient("outside", r.Node)
	store.Apply(r.Node.Object())
	return r
}

// In returns the rig for a subtest.
func (r Rig) In(t *testing.T) *Rig {
	r.T = t
	return &r
}

var lastID atomic.Int32

// UniqueID returns a number for [NewService] that no other test of the process has. All are over 100.
func UniqueID() int { return 100 + int(lastID.Add(1)) }

// NodePort returns the NodePort of the nth Service.
func NodePort(n int) uint16 { return uint16(30000 + n) }

// NewService returns the nth Service. It is dual-stack, has every kind of address, and has a TCP, a UDP and
// an SCTP port, in that order.
func NewService(n int, pods ...*Pod) Service {
	s := Service{
		Name:           fmt.Sprint("service-", n),
		ClusterIP:      ClusterIP(n),
		ExternalIP:     ExternalIP(n),
		LoadBalancerIP: LoadBalancerIP(n),
		Endpoints:      Endpoints(pods...),
	}
	for _, protocol := range []Protocol{TCP, UDP, SCTP} {
		name := strings.ToLower(string(protocol))
		s.Ports = append(s.Ports, Port{Name: name, Protocol: protocol, Port: ServicePort, NodePort: NodePort(n)})
	}
	return s
}

// NodePort returns the NodePort of the Service's first port.
func (s Service) NodePort() uint16 { return s.Ports[0].NodePort }

// WithHealthCheck returns s with externalTrafficPolicy Local, and a health check port 1000 above its NodePort.
func (s Service) WithHealthCheck() Service {
	s.ExternalLocal = true
	s.HealthCheckNodePort = s.NodePort() + 1000
	return s
}

// Frontends returns the ClusterIPs, externalIPs, load balancer addresses and NodePorts of a [NewService].
func (r *Rig) Frontends(s Service) []netip.AddrPort {
	return slices.Concat(
		s.ClusterIP.Both(ServicePort),
		s.ExternalIP.Both(ServicePort),
		s.LoadBalancerIP.Both(ServicePort),
		r.Node.IP.Both(s.NodePort()),
	)
}

// Apply creates or replaces Services and their slices. It does not wait for the proxy.
func (r *Rig) Apply(services ...Service) {
	r.Helper()
	r.Store.Apply(ObjectsOf(services...)...)
}

// Delete deletes Services and their slices. It does not wait for the proxy.
func (r *Rig) Delete(services ...Service) {
	r.Helper()
	r.Store.Delete(ObjectsOf(services...)...)
}

// Args returns all arguments of a proxy on the rig: the node's name, the store, the cluster CIDR,
// the rig's Flags and then flags.
func (r *Rig) Args(flags ...string) []string {
	return r.Node.proxyArgs(r.ownArgs(flags))
}

func (r *Rig) ownArgs(flags []string) []string {
	return slices.Concat([]string{r.Store.Flag(), "--cluster-cidr=" + ClusterCIDR.String()}, r.Flags, flags)
}

// Launch starts a program as the rig's Proxy, and returns at once.
func (r *Rig) Launch(program Program, flags ...string) *Proxy {
	r.Helper()
	r.Proxy = r.Node.LaunchProxy(program, r.ownArgs(flags)...)
	return r.Proxy
}

// Start starts nftproxy, and waits for its first sync.
func (r *Rig) Start(flags ...string) *Proxy {
	r.Helper()
	return r.StartProgram(NFTProxy, flags...)
}

// StartProgram is Start for any program.
func (r *Rig) StartProgram(program Program, flags ...string) *Proxy {
	r.Helper()
	r.Launch(program, flags...).AwaitReady()
	return r.Proxy
}

// StartUnder is Start through a command that changes the proxy's surroundings, such as env or setpriv.
func (r *Rig) StartUnder(wrapper []string, flags ...string) *Proxy {
	r.Helper()
	r.Proxy = r.Node.launchProxy(wrapper, NFTProxy, r.ownArgs(flags))
	r.Proxy.AwaitReady()
	return r.Proxy
}

// Frozen calls f while the proxy cannot react.
func (r *Rig) Frozen(f func()) {
	r.Helper()
	r.Proxy.Signal(syscall.SIGSTOP)
	Eventually(r, "the proxy to stop", func() error {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", r.Proxy.Pid()))
		if err == nil && !strings.Contains(string(status), "State:\tT") {
			return fmt.Errorf("its status is\n%s", status)
		}
		return err
	})
	f()
	r.Proxy.Signal(syscall.SIGCONT)
}

// File writes a temporary file, and returns its path.
func (r *Rig) File(name, content string) string {
	r.Helper()
	path := filepath.Join(r.TempDir(), name)
	r.Must(os.WriteFile(path, []byte(content), 0o600))
	return path
}

// Must is the package's [Must].
func (r *Rig) Must(err error) {
	r.Helper()
	Must(r, err)
}

// Exec runs a program on the node to its end, which may be a failure.
func (r *Rig) Exec(name string, args ...string) Result {
	r.Helper()
	return Exec(r.T, r.command(name, args))
}

func (r *Rig) command(name string, args []string) *exec.Cmd {
	cmd := r.Node.NS.Command(name, args...)
	cmd.Dir = r.TempDir()
	return cmd
}

// Command runs a subcommand of nftproxy on the node, such as status or explain.
func (r *Rig) Command(args ...string) Result {
	r.Helper()
	return r.Exec(NFTProxy.Path(r), args...)
}

// AwaitCommand runs a subcommand until its output has text.
func (r *Rig) AwaitCommand(text string, args ...string) {
	r.Helper()
	Eventually(r, text, func() error {
		got := r.Command(args...)
		if !got.Has(text) {
			return fmt.Errorf("%v", got)
		}
		return nil
	})
}

// RunDaemon runs the daemon with arguments that make it end, such as --cleanup or a bad flag. The wrapper may
// be nil. It adds only the flag that leaves the machine's conntrack limit alone.
func (r *Rig) RunDaemon(wrapper []string, args ...string) Result {
	r.Helper()
	limit := fmt.Sprint(Patience.Seconds())
	return r.Exec("timeout", slices.Concat([]string{limit}, wrapper, []string{NFTProxy.Path(r), keepConntrackMax}, args)...)
}
