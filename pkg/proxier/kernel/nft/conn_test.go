package nft

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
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
	t.Cleanup(func() {
		r.Close()
		r.must(ns.Close())
	})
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
	p := plan.Build(plan.Input{Service: svc, Slices: []*model.EndpointSlice{s}, Node: plan.Node{Families: bothFamilies}})
	for _, f := range edit {
		f(p)
	}
	r.state.Put(svc.Name, p)
}

func (r *rig) loadAll() error {
	step := r.state.Prepare()
	err := r.Load(step.Everything(), func() {})
	if err == nil {
		step.Finish()
	}
	return err
}

func (r *rig) update() error {
	step := r.state.Prepare()
	for d := range step.Deltas() {
		if err := r.Update(d); err != nil {
			return err
		}
	}
	step.Finish()
	return nil
}

// missing counts the elements of a Service that the kernel lacks.
func (r *rig) missing(n int) (count int) {
	for e := range r.state.Installed(name(n)).Expectations(func(*ruleset.FrontendRules) bool { return true }) {
		stored, err := r.LookUp(rule.Table{Name: rule.SharedTable, Family: e.Family, Generation: r.Generation()}, e.Element)
		r.must(err)
		if !stored.Same && !e.Absent {
			count++
		}
	}
	return count
}

func (r *rig) generations() []int {
	found, err := r.inventory(rule.SharedTable, model.IPv4)
	r.must(err)
	return slices.Sorted(slices.Values(found.generations()))
}

// spoil gives a plan a range of the wrong family, which the kernel really refuses.
func spoil(p *plan.Plan) {
	p.Ports[0].Sources = &plan.Sources{Allowed: []netip.Prefix{netip.MustParsePrefix("fd00::/8")}}
}

func TestALargeLoadFitsTheDefaultBuffer(t *testing.T) {
	r := newRig(t)
	r.chunkSize = r.writer.GrowSendBuffer(106496) / 2
	r.put(1, 5000, 0)
	r.must(r.loadAll())
	if n := r.missing(1); n != 0 {
		t.Errorf("%d elements are missing", n)
	}
	r.put(2, 1500, 0)
	r.must(r.update())
	r.writer.GrowSendBuffer(4096)
	r.put(3, 1500, 0)
	if err := r.update(); !errors.Is(err, ErrTooLarge) {
		t.Errorf("an update past the buffer: %v", err)
	}
}

func TestLookUpComparesValues(t *testing.T) {
	r := newRig(t)
	r.put(1, 20, time.Hour)
	r.must(r.loadAll())
	r.nft(`delete element ip kube-proxy backends.1 { a000:800 . tcp . 0, a000:800 . tcp . 1 }
		add element ip kube-proxy backends.1 { a000:800 . tcp . 0 : 10.1.1.1 . 80 }
		delete element ip kube-proxy sticky-ids.1 { 10.96.0.1 . tcp . 80 }
		add element ip kube-proxy sticky-ids.1 { 10.96.0.1 . tcp . 80 : 1:1 }
		flush set ip kube-proxy allowed.1`)
	if n := r.missing(1); n != 4 {
		t.Errorf("%d elements differ, want 4", n)
	}
}

func TestARefusedWriteChangesNothing(t *testing.T) {
	r := newRig(t)
	for n := range 5 {
		r.put(n, 2, 0)
	}
	r.must(r.loadAll())
	before := r.nft("list ruleset")
	wantRefusal := func(err error) {
		t.Helper()
		if err == nil || errors.Is(err, ErrOutOfSync) || !strings.Contains(err.Error(), "add elements to allowed.") {
			t.Errorf("got %v, want a refusal that names the set", err)
		}
	}

	r.put(6, 2, 0)
	r.put(7, 2, 0, spoil)
	r.put(8, 2, 0)
	wantRefusal(r.update())
	if r.nft("list ruleset") != before {
		t.Error("a refused update changed the rules")
	}
	wantRefusal(r.loadAll())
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
	r.must(errors.Join(r.loadAll(), r.DeleteStale()))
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
		"another type":  "set clients { type inet_service; }; chain a { tcp dport @clients; };",
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.put(1, 1, time.Hour)
			r.must(r.loadAll())
			lines := func() []string { return slices.Sorted(strings.Lines(r.nft("list ruleset"))) }
			want := lines()
			r.must(errors.Join(r.Cleanup(), r.Cleanup()))
			r.nft("table ip kube-proxy { " + junk + " }")
			r.must(errors.Join(r.loadAll(), r.DeleteStale()))
			if !slices.Equal(lines(), want) {
				t.Errorf("the ruleset is not as after a fresh start:\n%s", r.nft("list table ip kube-proxy"))
			}
		})
	}
}

func TestReplacedFrontends(t *testing.T) {
	r := newRig(t)
	r.put(1, 1, 0)
	r.must(r.loadAll())
	r.nft(`table ip6 kube-proxy { chain c { }
		map service-ips { type ipv6_addr . inet_proto . inet_service : verdict; elements = { fd00::1 . udp . 53 : goto c }; }
		map service-nodeports { type inet_proto . inet_service : verdict; elements = { sctp . 30000 : goto c }; }; }`)
	r.state.Put(name(1), nil)
	r.put(2, 1, 0)
	r.must(r.loadAll())
	former, err := r.Replaced(ruleset.Frontends)
	slices.SortFunc(former, model.Frontend.Compare)
	if got, want := fmt.Sprint(former), "[10.96.0.1:80/TCP 203.0.0.1:80/TCP [::]:30000/SCTP [fd00::1]:53/UDP]"; got != want || err != nil {
		t.Errorf("got %s, %v; want %s", got, err, want)
	}
}

func TestRecordsOutliveALoad(t *testing.T) {
	r := newRig(t)
	r.must(r.loadAll())
	for _, family := range model.Families {
		record := func(client, endpoint int, left time.Duration) rule.Record {
			base := netip.MustParseAddr([]string{"1.0.0.0", "fd00::"}[family]).AsSlice()
			addr := func(n int) netip.Addr {
				base[len(base)-1] = byte(n)
				return netfilter.Attributes(base).Addr()
			}
			record, _ := ruleset.RecordOfFormat1("clients.pool.8080", addr(client), addr(endpoint), left)
			return record
		}
		kept := record(1, 100, time.Hour)
		r.must(r.AddRecords(rule.SharedTable, []rule.Record{kept}))
		r.must(r.AddRecords(rule.SharedTable, []rule.Record{record(1, 101, time.Hour)})) // the kernel's own comes first
		r.must(errors.Join(r.loadAll(), r.DeleteStale()))

		var got []rule.Element
		r.must(r.Elements(rule.Table{Name: rule.SharedTable, Family: family}, kept.Object.Set, func(e rule.Element) { got = append(got, e) }))
		if len(got) != 1 || got[0].Key() != kept.Object.Key() || got[0].Token != kept.Object.Token || got[0].Left.Round(10*time.Minute) != time.Hour {
			t.Errorf("%s: the records are %+v, want %+v", family, got, kept.Object)
		}
	}
}

func TestTryCommitsNothing(t *testing.T) {
	r := newRig(t)
	for _, module := range ruleset.Modules(model.IPv6) {
		r.must(r.Try(module.Probe))
		if module.Need == ruleset.ForHashing {
			module.Probe.AddSets = nil
			if err := r.Try(module.Probe); !Unsupported(err) {
				t.Errorf("a rule without its map: %v", err)
			}
		}
	}
	if rules := r.nft("list ruleset"); rules != "" {
		t.Errorf("the kernel has:\n%s", rules)
	}
}

func TestTheOldGenerationGoesThoughEveryDumpIsInterrupted(t *testing.T) {
	r := newRig(t)
	var chains strings.Builder
	for i := range 3000 { // listed before ours, in many datagrams
		fmt.Fprintf(&chains, "add chain ip busy c%d;", i)
	}
	r.nft("add table ip busy;" + chains.String())
	r.put(1, 1, time.Hour)
	r.must(r.loadAll())

	var other netfilter.Socket
	r.must(r.ns.Do(other.Open))
	defer other.Close()
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	var committing sync.WaitGroup
	committing.Go(func() {
		for i := 0; ctx.Err() == nil && i < 100_000; i++ {
			b := &batch{socket: &other, table: rule.TableName(fmt.Sprint("other", i%2))}
			b.addTable(model.IPv6)
			b.deleteTable(model.IPv6, b.table)
			_ = b.commit()
		}
	})
	r.must(r.loadAll())
	t.Log("The clean-up says:", r.DeleteStale())
	stop()
	committing.Wait()
	if g := r.generations(); !slices.Equal(g, []int{r.Generation()}) {
		t.Errorf("generations %v are left, and %d serves", g, r.Generation())
	}
}

func TestTheChainsForSourceRangesAreFoundThoughADumpMissesThem(t *testing.T) {
	r := newRig(t)
	r.put(1, 1, 0)
	r.must(r.loadAll())
	r.state.Put(name(1), nil)

	found, err := r.sets(rule.SharedTable, model.IPv4)
	r.must(err)
	r.must(r.askByName(found, model.IPv4, r.state.Prepare().Whole()))
	for _, chain := range []string{rule.PreroutingRanges, rule.OutputRanges} {
		if found.chains[chain].Type != "filter" {
			t.Errorf("%s is not among %v", chain, found.chains)
		}
	}
}

func TestAnInterruptedDumpDoesNotPassForAWholeOne(t *testing.T) {
	r := newRig(t)
	var chains strings.Builder
	for i := range 1500 { // several datagrams
		fmt.Fprintf(&chains, "chain c%d { };", i)
	}
	r.nft("table ip kube-proxy { " + chains.String() + " }")
	commits := 0
	err := r.list(rule.SharedTable, model.IPv4, unix.NFT_MSG_GETCHAIN, "", func(a netfilter.Attributes) {
		if a.Get(unix.NFTA_CHAIN_NAME).String() == "c0" {
			commits++
			r.nft(fmt.Sprint("add table ip other", commits))
		}
	})
	if !errors.Is(err, netfilter.ErrInterrupted) || commits != dumpAttempts {
		t.Errorf("after %d interrupted dumps: %v", commits, err)
	}
}

// notices subscribes with a buffer of the given size, and reads only after meanwhile.
func (r *rig) notices(buffer int, meanwhile func()) iter.Seq[Notice] {
	var m *Monitor
	r.must(r.ns.Do(func() (err error) { m, err = r.Monitor(); return err }))
	m.socket.GrowReceiveBuffer(buffer)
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
		got = append(got, n)
		if n.OurTable {
			break
		}
	}
	if want := []Notice{{IPTables: true, Process: "nft"}, {OurTable: true, Process: "nft"}}; !slices.Equal(got, want) {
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
