package conntrack

import (
	"errors"
	"net/netip"
	"os"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/test/lab"
)

var onlyTCP = []model.Protocol{model.TCP}

func TestScanDeletesExactlyTheStaleFlows(t *testing.T) {
	var (
		untranslated     place
		empty            = clusterIP.on(54)
		retired          = clusterIP.on(55)
		recreated        = clusterIP.on(56)
		externalIP       = nodeIP.on(53) // the node's own address
		emptyNodePort    = nodeIP.on(30054)
		retiredNodePort  = nodeIP.on(30055)
		hostNetworkedPod = place{1, 3, 53} // also an externalIP
	)
	cases := []struct {
		name       string
		to, target place
		zone       string
		stale      bool
	}{
		{"serving endpoint", clusterIP, podA, "", false},
		{"removed endpoint", clusterIP, podB, "", true},
		{"old targetPort", clusterIP, podA.on(1053), "", true},
		{"begun before the rules", clusterIP, untranslated, "", true},
		{"scaled to zero", empty, podA, "", true},
		{"endpoint that is its own frontend", hostNetworkedPod, untranslated, "", false},

		{"another program's translation", clusterIP.on(99), podB, "", false},
		{"straight to a pod", podB, untranslated, "", false},
		{"externalIP on the node", externalIP, podB, "", true},
		{"another port of that address", nodeIP.on(123), untranslated, "", false},

		{"NodePort, serving endpoint", nodeIP, podA, "", false},
		{"NodePort, removed endpoint", nodeIP, podB, "", true},
		{"NodePort, begun before the rules", nodeIP, untranslated, "", true},
		{"NodePort's number on another host", otherHost, untranslated, "", false},
		{"NodePort's number, translated by another program", otherHost, podB, "", false},
		{"NodePort scaled to zero", emptyNodePort, podA, "", true},
		{"host socket on an empty NodePort", emptyNodePort, untranslated, "", false},

		{"retired frontend", retired, podA, "", true},
		{"retired frontend, untranslated", retired, untranslated, "", false},
		{"retired and known again", recreated, podA, "", false},
		{"retired NodePort", retiredNodePort, podA, "", true},
		{"host socket on a retired NodePort", retiredNodePort, untranslated, "", false},
		{"retired NodePort's number on another host", otherHost.on(30055), podA, "", false},

		{"zone, serving endpoint", clusterIP, podA, "ct zone set 7", false},
		{"zone, removed endpoint", clusterIP, podB, "ct zone set 7", true},
		{"zone of the original direction", clusterIP, podB, "ct original zone set 8", true},
		{"zone of the reply direction", clusterIP, podB, "ct reply zone set 9", true},
	}
	eachScope(t, model.Protocols[:], func(t *testing.T, s scope) {
		k, services := newKernel(t, s), newState()
		for _, p := range []place{clusterIP, recreated, externalIP, nodeIP} {
			services.set(s.frontend(p), podA)
		}
		services.set(s.frontend(hostNetworkedPod), hostNetworkedPod)
		services.set(s.frontend(empty))
		services.set(model.NodePort(s.family, s.protocol, emptyNodePort.port))

		var rules strings.Builder
		for i, c := range cases {
			if c.target != untranslated {
				rules.WriteString(k.dnat(client(i), c.target))
			}
			if c.zone != "" {
				rules.WriteString(k.rule("zones", client(i), c.zone))
			}
		}
		k.nft(rules.String())
		for i, c := range cases {
			k.begin(client(i), c.to)
		}
		before := k.list()

		counted := k.scan(k.table(), services,
			s.frontend(retired), s.frontend(recreated), model.NodePort(s.family, s.protocol, retiredNodePort.port))
		after, want := k.list(), 0
		for i, c := range cases {
			if !before(client(i)) {
				t.Errorf("%s: the packet made no flow", c.name)
			}
			if deleted := !after(client(i)); deleted != c.stale {
				t.Errorf("%s: deleted = %v, want %v", c.name, deleted, c.stale)
			}
			if c.stale {
				want++
			}
		}
		if counted != want {
			t.Errorf("the metric counts %d deletions, want %d", counted, want)
		}
	})
}

func TestLoopbackIsNeverANodePortAddress(t *testing.T) {
	eachScope(t, onlyTCP, func(t *testing.T, s scope) {
		k, services := newKernel(t, s), newState()
		services.set(s.frontend(nodeIP), podA)
		loopback := model.PerFamily[netip.Addr]{netip.MustParseAddr("127.0.0.1"), netip.IPv6Loopback()}[s.family]
		k.send(client(0).in(s.family), netip.AddrPortFrom(loopback, nodeIP.port), syn)
		k.scan(k.table(), services)
		if !k.tracked(client(0)) {
			t.Error("a connection to the relay was deleted")
		}
	})
}

// afterDump acts between a scan's first and second look at TCP attempts.
type afterDump struct {
	table
	act func()
}

func (a afterDump) dump(visit func(flow) error) error {
	defer a.act()
	return a.table.dump(visit)
}

func TestOnlyTCPAttemptsThatStayUnansweredGo(t *testing.T) {
	eachScope(t, onlyTCP, func(t *testing.T, s scope) {
		k, services := newKernel(t, s), newState()
		services.set(s.frontend(clusterIP), podA)
		services.set(s.frontend(clusterIP.on(54)), podA)
		answered, answeredLate, pickedUp, podReturns, unanswered := client(0), client(1), client(2), client(3), client(4)
		for _, c := range []place{answered, answeredLate, pickedUp, podReturns, unanswered} {
			k.nft(k.dnat(c, podB))
		}
		answer := func(c place) { k.send(podB.in(s.family), c.in(s.family), syn|ack) }
		k.begin(answered, clusterIP)
		answer(answered)
		k.begin(answeredLate, clusterIP)
		k.send(pickedUp.in(s.family), clusterIP.in(s.family), ack)
		k.begin(podReturns, clusterIP.on(54))
		k.begin(unanswered, clusterIP)

		k.scan(afterDump{k.table(), func() {
			answer(answeredLate)
			services.set(s.frontend(clusterIP.on(54)), podB)
		}}, services)

		for name, c := range map[string]place{
			"answered": answered, "answered after the scan found it": answeredLate,
			"picked up midway": pickedUp, "whose pod came back": podReturns,
		} {
			if !k.tracked(c) {
				t.Errorf("a connection %s was deleted", name)
			}
		}
		if k.tracked(unanswered) {
			t.Error("the unanswered attempt is still there")
		}
	})
}

func TestALateReplyDoesNotKeepAFlowUntranslated(t *testing.T) {
	eachScope(t, []model.Protocol{model.UDP}, func(t *testing.T, s scope) {
		k, services := newKernel(t, s), newState()
		services.set(s.frontend(clusterIP), podA)
		overtaken, quick := client(0), client(1)
		k.begin(overtaken, clusterIP)
		k.begin(quick, clusterIP)
		k.nft(k.dnat(quick, podA))

		deleted := k.scan(afterDump{k.table(), func() {
			k.begin(clusterIP, overtaken)
			k.begin(quick, clusterIP)
		}}, services)
		if deleted != 3 || k.tracked(clusterIP) || !k.tracked(quick) {
			t.Errorf("%d deleted; the reversed flow is tracked: %t, the translated one: %t", deleted, k.tracked(clusterIP), k.tracked(quick))
		}
	})
}

// flood makes n UDP flows to a place, each from an address and port of its own.
func (k kernel) flood(to place, n int) {
	const perClient = 50000
	for i := range n {
		k.begin(client(i/perClient).on(uint16(1+i%perClient)), to)
	}
}

func (k kernel) readNumber(sysctl string) int {
	text, err := os.ReadFile("/proc/sys/net/netfilter/" + sysctl)
	lab.Must(k.t, err)
	n, err := strconv.Atoi(strings.TrimSpace(string(text)))
	lab.Must(k.t, err)
	return n
}

// The dump takes many reads, and flows are deleted between them.
func TestOneScanDeletesThousands(t *testing.T) {
	const flows = 3000
	s := scope{model.IPv4, model.UDP}
	k, services := newKernel(t, s), newState()
	k.sysctl("netfilter/nf_conntrack_udp_timeout", "600")
	services.set(s.frontend(clusterIP), podA)
	k.flood(clusterIP, flows)
	k.flood(otherHost, flows)

	// A scan that gives up halfway must not spoil the next.
	table, stop := k.table(), errors.New("stop")
	if err := table.dump(func(flow) error { return stop }); !errors.Is(err, stop) {
		t.Fatalf("got %v, want %v", err, stop)
	}
	if deleted, left := k.scan(table, services), k.readNumber("nf_conntrack_count"); deleted != flows || left != flows {
		t.Errorf("%d flows deleted and %d left, want %d of each", deleted, left, flows)
	}
}

func liveHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// heapWatcher samples the heap while a dump is under way.
type heapWatcher struct {
	table
	flows, peak int
}

func (w *heapWatcher) dump(visit func(flow) error) error {
	return w.table.dump(func(f flow) error {
		w.flows++
		if w.flows%1000 == 0 {
			w.peak = max(w.peak, liveHeap())
		}
		return visit(f)
	})
}

// A Service's externalIP is the node's address, and unrelated flows use another port there.
func BenchmarkScanAmongUnrelatedFlows(b *testing.B) {
	for _, flows := range []int{2000, 200000} {
		b.Run(strconv.Itoa(flows), func(b *testing.B) {
			s := scope{model.IPv4, model.UDP}
			k, services := newKernel(b, s), newState()
			if limit := k.readNumber("nf_conntrack_max"); flows > limit*4/5 {
				b.Fatalf("%d flows would come too close to nf_conntrack_max, which is %d", flows, limit)
			}
			k.sysctl("netfilter/nf_conntrack_udp_timeout", "600")
			services.set(s.frontend(nodeIP.on(53)), podA)
			k.flood(nodeIP.on(123), flows)

			m, _ := newMetrics()
			scanner := newScanner(s, k.table(), services, m)
			for b.Loop() {
				lab.Must(b, scanner.scan(b.Context()))
			}

			watcher, before := &heapWatcher{table: scanner.table}, liveHeap()
			scanner.table = watcher
			lab.Must(b, scanner.scan(b.Context()))
			growth := watcher.peak - before
			b.ReportMetric(float64(growth)/1024, "heap-KiB")
			if watcher.flows != flows || growth > 1<<20 {
				b.Errorf("%d flows of %d are left, and the heap grew by %d bytes", watcher.flows, flows, growth)
			}
		})
	}
}

// notedSets gives every endpoint the same time left in each set.
type notedSets map[*rule.Set]time.Duration

func (s notedSets) TimeLeft(_ rule.TableName, set *rule.Set, _ netip.Addr) (time.Duration, error) {
	return s[set], nil
}

func TestAnEndpointMayHaveAttemptsWhileAClientCanBeWaiting(t *testing.T) {
	for set, want := range map[*rule.Set]bool{ruleset.Attempted: true, ruleset.Retried: true, ruleset.Contacted: false} {
		table := kernelTable{scope: tcp4, sets: notedSets{set: time.Second}, holder: func() rule.TableName { return rule.OwnTable }}
		if got := table.mayHave(podA.in(model.IPv4).Addr()); got != want {
			t.Errorf("in the set %s: got %v, want %v", set.Name, got, want)
		}
	}
}

func TestAnEndpointMayHaveFlowsThatWereDumpedOrNotedSince(t *testing.T) {
	eachScope(t, []model.Protocol{model.UDP, model.SCTP}, func(t *testing.T, s scope) {
		k, noted, from := newKernel(t, s), notedSets{}, place{3, 1, 1000}
		table := k.table()
		table.sets = noted
		used, unused := podA.in(s.family).Addr(), podB.in(s.family).Addr()
		check := func(when string, endpoint netip.Addr, want bool) {
			t.Helper()
			if got := table.mayHave(endpoint); got != want {
				t.Errorf("%s: got %v, want %v", when, got, want)
			}
		}
		k.nft(k.dnat(from, podA))
		k.begin(from, clusterIP)
		check("before any dump", unused, true)

		lab.Must(t, table.dump(func(flow) error { return nil }))
		check("with a flow in the dump", used, true)
		check("with no flow", unused, false)
		noted[ruleset.Contacted] = ruleset.ContactedTimeout
		check("with a new flow", unused, true)
		noted[ruleset.Contacted] = ruleset.ContactedTimeout - time.Second
		check("with a flow that the dump may just have missed", unused, true)
		noted[ruleset.Contacted] = time.Minute
		check("with a flow that had ended before the dump", unused, false)
		clear(noted)

		lab.Must(t, table.dump(table.Delete))
		check("once its flow is deleted", used, false)
		table.dumped = table.dumped.Add(-ruleset.ContactedTimeout)
		check("once a note may have expired", unused, true)
	})
}
