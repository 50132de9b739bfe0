package conntrack

import (
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

// place is an address and port that exists in both families.
type place struct {
	network, host byte
	port          uint16
}

var (
	clusterIP = place{96, 1, 53}
	nodeIP    = place{1, 1, 30053} // with a NodePort's number
	otherHost = place{1, 2, 30053}
	podA      = place{244, 1, 5353}
	podB      = place{244, 2, 5353}
)

func client(n int) place { return place{200, byte(n + 1), 40000} }

func (p place) on(port uint16) place { return place{p.network, p.host, port} }

func (p place) in(family model.Family) netip.AddrPort {
	if family == model.IPv4 {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, p.network, 0, p.host}), p.port)
	}
	return netip.AddrPortFrom(netip.AddrFrom16([16]byte{0: 0xfd, 3: p.network, 15: p.host}), p.port)
}

func (s scope) frontend(p place) model.Frontend {
	if p == nodeIP {
		return model.NodePort(s.family, s.protocol, p.port)
	}
	return model.Frontend{Addr: p.in(s.family).Addr(), Port: p.port, Protocol: s.protocol}
}

func eachScope(t *testing.T, protocols []model.Protocol, test func(*testing.T, scope)) {
	for _, family := range model.Families {
		for _, protocol := range protocols {
			t.Run(family.String()+"/"+protocol.String(), func(t *testing.T) { test(t, scope{family, protocol}) })
		}
	}
}

// state stands in for the sync loop.
type state struct {
	mu     sync.Mutex
	routes ruleset.RulesByFrontend
	// committed, if not nil, shows a commit that the kernel has already.
	committed func()
	// upcoming holds what a long commit is writing.
	upcoming ruleset.RulesByFrontend
}

func newState() *state { return &state{routes: ruleset.RulesByFrontend{}} }

func (s *state) set(f model.Frontend, pods ...place) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.routes[f] = rulesOf(f, pods)
}

// setUpcoming has a long commit give a frontend these pods. With none, there is no such commit.
func (s *state) setUpcoming(f model.Frontend, pods ...place) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.upcoming = nil
	if len(pods) > 0 {
		s.upcoming = ruleset.RulesByFrontend{f: rulesOf(f, pods)}
	}
}

func rulesOf(f model.Frontend, pods []place) *ruleset.FrontendRules {
	port := new(plan.Port)
	for _, pod := range pods {
		port.Serving = append(port.Serving, plan.Backend{Addr: pod.in(f.Family()).Addr(), Port: pod.port})
	}
	return &ruleset.FrontendRules{Frontend: plan.Frontend{Frontend: f}, Port: port}
}

func (s *state) forget(f model.Frontend) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.routes, f)
}

func (s *state) Match(to model.Frontend) *ruleset.FrontendRules {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.Host().Match(s.routes, to)
}

func (s *state) CatchUpOn(to model.Frontend) *ruleset.FrontendRules {
	if s.committed != nil {
		s.committed()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.upcoming[to]
}

var host = ruleset.Host{
	Settings:  &ruleset.Settings{NodePorts: []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0")}},
	Addresses: []netip.Addr{nodeIP.in(model.IPv4).Addr(), nodeIP.in(model.IPv6).Addr()},
}

func (*state) Host() ruleset.Host { return host }

func newMetrics() (m *metrics.Metrics, deleted func() int) {
	registry := prometheus.NewRegistry()
	return metrics.New(registry, "test"), func() (sum int) {
		families, _ := registry.Gather()
		for _, f := range families {
			if f.GetName() == "kubeproxy_conntrack_reconciler_deleted_entries_total" {
				for _, series := range f.GetMetric() {
					sum += int(series.GetCounter().GetValue())
				}
			}
		}
		return sum
	}
}

func start(t *testing.T, w *Worker) {
	var running sync.WaitGroup
	running.Go(func() { w.Run(t.Context()) })
	t.Cleanup(running.Wait)
}

// kernel is the sandbox's network namespace, in which every place is local.
// Packets that arrive are dropped, so that only a test's own sockets answer.
type kernel struct {
	scope
	t testing.TB
}

func newKernel(t testing.TB, s scope) kernel {
	lab.Must(t, sandbox.Check())
	k := kernel{s, t}
	for _, cidr := range []string{"10.0.0.0/8", "fd00::/16"} {
		dst, err := netlink.ParseIPNet(cidr)
		lab.Must(t, err)
		lab.Must(t, netlink.RouteReplace(&netlink.Route{
			LinkIndex: 1, Dst: dst, Type: unix.RTN_LOCAL, Table: unix.RT_TABLE_LOCAL, Scope: netlink.SCOPE_HOST,
		}))
	}
	k.sysctl("ipv6/ip_nonlocal_bind", "1")
	k.nft(`flush ruleset
		table inet t {
			chain zones { type filter hook output priority raw; }
			chain services { type nat hook output priority -100; ct state new counter; }
			chain arrivals { type filter hook input priority 0; policy drop; }
		}`)
	t.Cleanup(func() { lab.Must(t, netlink.ConntrackTableFlush(netlink.ConntrackTable)) })
	return k
}

func (k kernel) sysctl(name, value string) {
	lab.Must(k.t, os.WriteFile("/proc/sys/net/"+name, []byte(value), 0))
}

func (k kernel) nft(script string) {
	k.t.Helper()
	cmd := exec.Command("nft", "-f", "-")
	cmd.Stdin = strings.NewReader(script)
	if out, err := cmd.CombinedOutput(); err != nil {
		k.t.Fatalf("nft: %v\n%s", err, out)
	}
}

func (k kernel) ip() string { return model.PerFamily[string]{"ip", "ip6"}[k.family] }

// rule returns the command that adds a rule for one client's packets.
func (k kernel) rule(chain string, from place, action string) string {
	return fmt.Sprintf("insert rule inet t %s %s saddr %s meta l4proto %d %s\n", chain, k.ip(), from.in(k.family).Addr(), k.protocol, action)
}

func (k kernel) dnat(from, to place) string {
	return k.rule("services", from, fmt.Sprintf("dnat %s to %s", k.ip(), to.in(k.family)))
}

// TCP flags.
const (
	syn = 0x02
	ack = 0x10
)

// send sends a UDP datagram, an SCTP INIT or a TCP segment with the given flags.
// It needs no checksum, since conntrack trusts packets made on the host.
func (k kernel) send(from, to netip.AddrPort, flags byte) {
	be := binary.BigEndian
	packet := be.AppendUint16(be.AppendUint16(make([]byte, 0, 32), from.Port()), to.Port())
	switch k.protocol {
	case model.UDP:
		packet = append(packet, 0, 8, 0, 0)
	case model.TCP: // sequence number 0, acknowledging 1
		packet = append(packet, 0, 0, 0, 0, 0, 0, 0, flags/ack, 5<<4, flags, 0xff, 0xff, 0, 0, 0, 0)
	case model.SCTP:
		packet = append(packet, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 20, 0, 0, 0, 1, 0, 0, 8, 0, 0, 1, 0, 1, 0, 0, 0, 1)
	}
	conn, err := net.ListenIP(fmt.Sprintf("ip:%d", k.protocol), &net.IPAddr{IP: from.Addr().AsSlice()})
	lab.Must(k.t, err)
	defer conn.Close()
	_, err = conn.WriteToIP(packet, &net.IPAddr{IP: to.Addr().AsSlice()})
	lab.Must(k.t, err)
}

// begin sends the first packet of a flow.
func (k kernel) begin(from, to place) { k.send(from.in(k.family), to.in(k.family), syn) }

// list reads the table with another decoder than ours. The result reports
// whether a client had a flow, other than one that is kept for late answers.
func (k kernel) list() func(from place) bool {
	flows, err := netlink.ConntrackTableList(netlink.ConntrackTable, model.PerFamily[netlink.InetFamily]{unix.AF_INET, unix.AF_INET6}[k.family])
	lab.Must(k.t, err)
	return func(from place) bool {
		return slices.ContainsFunc(flows, func(f *netlink.ConntrackFlow) bool {
			return f.TimeOut > uint32(answerGrace.Seconds()) &&
				f.Forward.Protocol == uint8(k.protocol) && f.Forward.SrcIP.Equal(from.in(k.family).Addr().AsSlice())
		})
	}
}

func (k kernel) tracked(from place) bool { return k.list()(from) }

func (k kernel) table() *kernelTable {
	table := &kernelTable{scope: k.scope, holder: func() rule.TableName { return rule.OwnTable }}
	k.t.Cleanup(table.Close)
	return table
}

// scan runs one scan to its end, and returns the count of deleted flows.
func (k kernel) scan(t table, services Services, retired ...model.Frontend) int {
	m, deleted := newMetrics()
	s := newScanner(k.scope, t, services, m)
	s.request(retired...)
	lab.Must(k.t, s.scan(context.Background()))
	return deleted()
}
