package nft

import (
	"errors"
	"fmt"
	"iter"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

// rig is a connection to a namespace of its own, and the state that it writes.
type rig struct {
	*testing.T
	*Conn
	ns    *sandbox.NetNS
	state *ruleset.State
}

var bothFamilies = model.PerFamily[bool]{true, true}

func newRig(t *testing.T) *rig {
	t.Parallel()
	ns, err := sandbox.NewNetNS()
	r := &rig{T: t, ns: ns, state: ruleset.NewState()}
	r.must(err)
	r.must(ns.Do(func() (err error) { r.Conn, err = Open(); return err }))
	t.Cleanup(func() { r.must(errors.Join(r.Close(), ns.Close())) })
	r.state.Configure(&ruleset.Settings{Families: bothFamilies})
	return r
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) nft(command string) string {
	r.Helper()
	out, err := r.ns.Command("nft", command).CombinedOutput()
	if err != nil {
		r.Fatalf("nft %s: %v\n%s", command, err, out)
	}
	return string(out)
}

func ip(a, b byte, n int) netip.Addr { return netip.AddrFrom4([4]byte{a, b, byte(n >> 8), byte(n)}) }

func name(n int) model.Name { return model.Name{Namespace: "ns", Name: fmt.Sprint("s", n)} }

// put adds a restricted load balancer, whose plan edit may spoil.
func (r *rig) put(n, endpoints int, affinity time.Duration, edit ...func(*plan.Plan)) {
	svc := &model.Service{
		Name: name(n), ClusterIPs: []netip.Addr{ip(10, 96, n)}, LoadBalancerIPs: []netip.Addr{ip(203, 0, n)}, Affinity: affinity,
		Restricted: true, SourceRanges: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")},
		Ports: []model.ServicePort{{Protocol: model.TCP, Port: 80}},
	}
	s := &model.EndpointSlice{Ports: []model.SlicePort{{Protocol: model.TCP, Port: 8080}}}
	for i := range endpoints {
		s.Endpoints = append(s.Endpoints, model.Endpoint{Addr: ip(10, 244, i), Ready: true})
	}
	p := plan.Build(svc, []*model.EndpointSlice{s}, plan.Node{Families: bothFamilies})
	for _, f := range edit {
		f(p)
	}
	r.state.Put(svc.Name, p)
}

func (r *rig) loadAll() error {
	step := r.state.Prepare()
	err := r.Load(step.Everything())
	if err == nil {
		step.Finish()
	}
	return err
}

func (r *rig) update() error {
	step := r.state.Prepare()
	d, _ := step.Delta()
	err := r.Update(d)
	if err == nil {
		step.Finish()
	}
	return err
}

// missing counts the elements of a Service that the kernel lacks.
func (r *rig) missing(n int) (count int) {
	for e := range r.state.Installed(name(n)).Expectations(func(*ruleset.Route) bool { return true }) {
		has, err := r.Has(rule.Table{Family: e.Family, Generation: r.Generation()}, e.Element)
		if r.must(err); !has && !e.Absent {
			count++
		}
	}
	return count
}

func (r *rig) generations() []int {
	found, err := r.inventory(model.IPv4)
	r.must(err)
	return slices.Sorted(slices.Values(found.generations()))
}

// spoil gives a plan overlapping ranges, which the kernel really refuses.
func spoil(p *plan.Plan) {
	p.Ports[0].Sources = &plan.Sources{Allowed: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8"), netip.MustParsePrefix("10.0.0.0/16")}}
}

func TestALargeLoadFitsTheDefaultBuffer(t *testing.T) {
	r := newRig(t)
	r.must(unix.SetsockoptInt(r.writer.fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 106496))
	r.largest = 212992 - 32
	r.put(1, 5000, 0)
	r.must(r.loadAll())
	if n := r.missing(1); n != 0 {
		t.Errorf("%d elements are missing", n)
	}
	r.put(2, 5000, 0)
	if err := r.update(); !errors.Is(err, ErrTooLarge) {
		t.Errorf("an update of 10,000 elements: %v", err)
	}
}

func TestHasComparesValues(t *testing.T) {
	r := newRig(t)
	r.put(1, 20, time.Hour)
	r.must(r.loadAll())
	r.nft(`delete element ip kube-proxy backends.1 { 10.96.0.1 . tcp . 80 . 0, 10.96.0.1 . tcp . 80 . 1 }
		add element ip kube-proxy backends.1 { 10.96.0.1 . tcp . 80 . 0 : 10.1.1.1 . 80 }
		delete element ip kube-proxy pickers.1 { 10.96.0.1 . tcp . 80 }
		add element ip kube-proxy pickers.1 { 10.96.0.1 . tcp . 80 : jump pick-8.1 }
		flush set ip kube-proxy allowed-tcp.1`)
	if n := r.missing(1); n != 4 {
		t.Errorf("%d elements differ, want 4", n)
	}
}

func TestTheServiceThatTheKernelRefusesIsNamed(t *testing.T) {
	r := newRig(t)
	for n := range 5 {
		r.put(n, 2, 0)
	}
	r.must(r.loadAll())
	before := r.nft("list ruleset")
	wantRefusal := func(err error) {
		t.Helper()
		if refusal, ok := errors.AsType[*rule.Refusal](err); !ok || refusal.Service != name(7) || !refusal.Set.Intervals() {
			t.Errorf("got %v, want a refusal of the ranges of %s", err, name(7))
		}
	}

	r.put(6, 2, 0)
	r.put(7, 2, 0, spoil)
	r.put(8, 2, 0)
	// The kernel calls an overlap EEXIST, which in an update means drift.
	if err := r.update(); err == nil || r.nft("list ruleset") != before {
		t.Errorf("a refused update gave %v, or changed the rules", err)
	}
	wantRefusal(r.loadAll())

	// An address of the wrong family is invalid wherever it turns up.
	r.put(7, 2, 0, func(p *plan.Plan) {
		p.Ports[0].Sources = &plan.Sources{Allowed: []netip.Prefix{netip.MustParsePrefix("fd00::/8")}}
	})
	wantRefusal(r.update())
	if r.missing(1) != 0 || r.Generation() != 1 {
		t.Error("the old rules are not whole")
	}
}

func TestFailedLoadsLeaveTheOldRulesAndDoNotPileUp(t *testing.T) {
	r := newRig(t)
	r.put(1, 3000, 0)
	r.must(r.loadAll())
	r.put(1, 3000, 0) // so that its stages come before the bad one
	r.put(2, 1, 0, spoil)
	for range 4 {
		if r.loadAll() == nil {
			t.Fatal("a bad load succeeded")
		}
	}
	if g := r.generations(); len(g) != 2 || r.missing(1) != 0 || !strings.Contains(r.nft("list chain ip kube-proxy nat-output"), "services.1") {
		t.Errorf("generations %v, or the first is not whole and serving", g)
	}
	r.put(2, 1, 0)
	r.must(errors.Join(r.loadAll(), r.Collect()))
	if g := r.generations(); !slices.Equal(g, []int{r.Generation()}) {
		t.Errorf("generations %v are left, and %d serves", g, r.Generation())
	}
}

func TestALoadReplacesAnythingInOurTables(t *testing.T) {
	for name, junk := range map[string]string{
		"dormant":       "flags dormant;",
		"other chains":  "chain a { ip saddr { 1.1.1.1, 2.2.2.2 } jump b; }; chain b { }; map m { type ipv4_addr : verdict; elements = { 1.1.1.1 : goto b }; };",
		"a base chain":  "chain extra { type filter hook input priority 5; policy drop; };",
		"another hook":  "chain filter-input { type filter hook input priority -110; }; chain filter-output { type route hook output priority 0; };",
		"a drop policy": "chain filter-forward { type filter hook forward priority 0; policy drop; drop; };",
		"no hook":       "chain nat-output { }; chain a { jump nat-output; };",
		"another type":  "set clients.ns.s1.80.tcp.cluster.8080 { type inet_service; }; chain a { tcp dport @clients.ns.s1.80.tcp.cluster.8080; };",
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.put(1, 1, time.Hour)
			r.must(r.loadAll())
			lines := func() []string { return slices.Sorted(strings.Lines(r.nft("list ruleset"))) }
			want := lines()
			r.must(errors.Join(r.Cleanup(), r.Cleanup()))
			r.nft("table ip kube-proxy { " + junk + " }")
			r.must(errors.Join(r.loadAll(), r.Collect()))
			if !slices.Equal(lines(), want) {
				t.Errorf("the ruleset is not as after a fresh start:\n%s", r.nft("list table ip kube-proxy"))
			}
		})
	}
}

func TestFormerFrontends(t *testing.T) {
	r := newRig(t)
	r.put(1, 1, 0)
	r.must(r.loadAll())
	r.nft(`table ip6 kube-proxy { chain c { }
		map service-ips { type ipv6_addr . inet_proto . inet_service : verdict; elements = { fd00::1 . udp . 53 : goto c }; }
		map service-nodeports { type inet_proto . inet_service : verdict; elements = { sctp . 30000 : goto c }; }; }`)
	r.state.Put(name(1), nil)
	r.put(2, 1, 0)
	r.must(r.loadAll())
	former, err := r.Former(ruleset.Frontends)
	slices.SortFunc(former, model.Frontend.Compare)
	if got, want := fmt.Sprint(former), "[10.96.0.1:80/TCP 203.0.0.1:80/TCP [::]:30000/SCTP [fd00::1]:53/UDP]"; got != want || err != nil {
		t.Errorf("got %s, %v; want %s", got, err, want)
	}
}

func TestRecordsOutliveALoadAndCanBeRewritten(t *testing.T) {
	r := newRig(t)
	r.put(1, 3, time.Hour)
	r.must(r.loadAll())
	set := r.state.Installed(name(1)).Records[0].Set
	r.nft("add element ip kube-proxy " + set.Name + " { 1.0.0.1 timeout 1h : 10.244.0.0, 1.0.0.2 timeout 1h : 10.244.0.1 }")
	r.must(errors.Join(r.loadAll(), r.Collect()))

	r.must(r.RewriteRecords(model.IPv4, set, []rule.Record{
		{Client: ip(1, 0, 1), Endpoint: ip(10, 244, 0)},
		{Client: ip(1, 0, 9), Endpoint: ip(10, 244, 0)}, // it has expired meanwhile
		{Client: ip(1, 0, 2), Endpoint: ip(10, 244, 1), Timeout: 2 * time.Hour, Left: 90 * time.Minute},
	}))
	records, err := r.Records(model.IPv4, set)
	if r.must(err); len(records) != 1 || records[0].Client != ip(1, 0, 2) || records[0].Timeout != 2*time.Hour || records[0].Left.Round(10*time.Minute) != 90*time.Minute {
		t.Errorf("records %+v", records)
	}
}

func TestTryCommitsNothing(t *testing.T) {
	r := newRig(t)
	r.must(r.Try(ruleset.HashProbe(model.IPv6)))
	broken := ruleset.HashProbe(model.IPv6)
	broken.AddSets = nil
	if err := r.Try(broken); !Unsupported(err) {
		t.Errorf("a rule without its map: %v", err)
	}
	if rules := r.nft("list ruleset"); rules != "" {
		t.Errorf("the kernel has:\n%s", rules)
	}
}

// notices subscribes with a buffer of the given size, and reads only after meanwhile.
func (r *rig) notices(buffer int, meanwhile func()) iter.Seq[Notice] {
	var m *Monitor
	r.must(r.ns.Do(func() (err error) { m, err = r.Monitor(); return err }))
	raw, err := m.file.SyscallConn()
	r.must(err)
	r.must(raw.Control(func(fd uintptr) { r.must(unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, buffer)) }))
	meanwhile()
	all := make(chan Notice, 100)
	go func() { _ = m.Run(r.Context(), func(n Notice) { all <- n }) }()
	return func(yield func(Notice) bool) {
		for {
			select {
			case n := <-all:
				if !yield(n) {
					return
				}
			case <-time.After(30 * time.Second):
				r.Fatal("no notice came")
			}
		}
	}
}

func TestTheMonitorHearsOnlyOthersWhoMatter(t *testing.T) {
	r := newRig(t)
	r.put(1, 5000, 0)
	var got []Notice
	for n := range r.notices(64<<10, func() {
		r.must(r.loadAll())
		r.nft("add table ip other; add table inet kube-proxy")
		r.nft("add table ip6 filter")
		r.nft("flush chain ip kube-proxy nat-output")
	}) {
		if got = append(got, n); n.Ours {
			break
		}
	}
	if want := []Notice{{Filter: true, Process: "nft"}, {Ours: true, Process: "nft"}}; !slices.Equal(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestTheMonitorReportsAnOverflow(t *testing.T) {
	r := newRig(t)
	for n := range r.notices(1, func() {
		for i := range 10 {
			r.nft(fmt.Sprint("add table ip other", i))
		}
	}) {
		if !n.Lost {
			t.Errorf("got %+v", n)
		}
		break
	}
}
