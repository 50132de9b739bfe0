package proxier

import (
	"context"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"pgregory.net/rapid"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

// TestModel checks that any history of changes, restarts, faults and outside
// edits leaves the real kernel as a fresh start on the final state would.
// Each run has new histories. A failure prints the -rapid.seed that repeats it.
func TestModel(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		t := modelT{rt, t}
		w := &world{options: defaultOptions(), services: map[model.Name]*model.Service{}, slices: map[model.Name]*model.EndpointSlice{}}
		ns := t.namespace()
		r := w.start(t, ns)
		sync := func() { _ = r.sync(context.Background()) } // faults may fail it

		for range rapid.IntRange(10, 60).Draw(rt, "steps") {
			switch action := rapid.SampledFrom(actions).Draw(rt, "action"); action {
			case "restart":
				r = w.start(t, ns)
			case "fault":
				r.kernel.fault = rapid.SampledFrom([]fault{failsOutright, failsHalfway, losesAnswer, failsCleanup}).Draw(rt, "fault")
				w.change(rt, r, "slice")
				sync()
				r.kernel.fault = noFault
			case "overtake":
				w.change(rt, r, "service")
				w.change(rt, r, "slice")
				stop := w.changeDuringUpdates(rt, r)
				sync()
				stop()
			case "edit":
				if edit := rapid.SampledFrom(edits).Draw(rt, "edit"); ns.Command("nft", edit).Run() == nil {
					r.Notice(nft.Notice{OurTable: true})
				}
			default:
				w.change(rt, r, action)
			}
			if rapid.IntRange(0, 3).Draw(rt, "sync") > 0 {
				sync()
			}
			if r.kernel.unexpected != nil {
				rt.Fatalf("the kernel rejected a difference: %v", r.kernel.unexpected)
			}
		}
		// A clean-up that a fault has put off would leave the replaced chains and sets in the listing.
		if !r.loop.cleanUpAt.IsZero() {
			r.loop.cleanUpAt = time.Now()
		}
		r.mustSync(t)

		freshNS := t.namespace()
		fresh := w.start(t, freshNS)
		fresh.mustSync(t)
		if diff := cmp.Diff(t.contents(freshNS), t.contents(ns)); diff != "" {
			rt.Fatalf("the kernel differs from a fresh start (-fresh +history):\n%s", diff)
		}
		if diff := cmp.Diff(fresh.View.Summary(), r.View.Summary(), cmp.AllowUnexported(Totals{}), cmpopts.EquateComparable(netip.Addr{})); diff != "" {
			rt.Fatalf("the view differs from a fresh start (-fresh +history):\n%s", diff)
		}
		if got, want := len(r.View.frontends), r.View.installed.Totals.Frontends; got != want {
			rt.Fatalf("the view has %d routes for %d frontends", got, want)
		}
	})
}

var (
	actions = slices.Concat(
		slices.Repeat([]string{"service", "slice"}, 8),
		slices.Repeat([]string{"overtake"}, 4),
		[]string{"delete service", "delete slice", "node", "configure", "restart", "fault", "edit", "dead node"})
	edits = []string{"flush ruleset", "flush table ip6 kube-proxy", "flush map ip kube-proxy backends.1", "add chain ip kube-proxy stray"}

	// The universe is small, so that Services often clash.
	serviceName = rapid.Map(rapid.IntRange(0, 3), func(n int) model.Name { return model.Name{Namespace: "ns", Name: fmt.Sprint("s", n)} })
	sliceName   = rapid.Map(rapid.IntRange(0, 7), func(n int) model.Name { return model.Name{Namespace: "ns", Name: fmt.Sprint("e", n)} })
	portNames   = map[string]model.Protocol{"a": model.TCP, "b": model.UDP, "c": model.SCTP, "d": model.TCP}
	nodeNames   = rapid.SampledFrom([]string{"here", "there", ""})
	someRanges  = rapid.SliceOfN(rapid.Map(
		rapid.SampledFrom([]string{"10.0.0.0/8", "10.1.0.0/16", "192.168.0.1/32", "0.0.0.0/0", "fd00::/16", "fd00::/64"}), netip.MustParsePrefix), 0, 3)
)

func sometimes(t *rapid.T, what string) bool { return rapid.IntRange(0, 3).Draw(t, what) == 3 }

func address(family model.Family, network, host int) netip.Addr {
	return netip.MustParseAddr(fmt.Sprintf([]string{"10.%d.0.%d", "fd00:%d::%d"}[family], network, host))
}

func drawAddresses(t *rapid.T, what string) (list []netip.Addr) {
	for _, n := range rapid.SliceOfNDistinct(rapid.IntRange(4, 9), 0, 2, rapid.ID).Draw(t, what) {
		list = append(list, address(model.Family(n%2), 96, n/2))
	}
	return list
}

func drawService(t *rapid.T) *model.Service {
	s := &model.Service{
		Name: serviceName.Draw(t, "name"), Created: rapid.Int64Range(0, 2).Draw(t, "created"),
		ExternalIPs: drawAddresses(t, "externalIPs"), LoadBalancerIPs: drawAddresses(t, "ingress"), SourceRanges: someRanges.Draw(t, "ranges"),
		InternalLocal: sometimes(t, "internal"), ExternalLocal: sometimes(t, "external"), Counted: sometimes(t, "counted"),
		Affinity: rapid.SampledFrom([]time.Duration{0, 0, time.Minute, time.Hour}).Draw(t, "affinity"),
	}
	s.Restricted = len(s.SourceRanges) > 0
	if sometimes(t, "hashed") && sometimes(t, "really") {
		s.Balance = model.BalanceSourceHash
	}
	for _, family := range rapid.SampledFrom([][]model.Family{{0}, {1}, {0, 1}}).Draw(t, "families") {
		s.ClusterIPs = append(s.ClusterIPs, address(family, 96, rapid.IntRange(0, 2).Draw(t, "clusterIP")))
	}
	for _, name := range rapid.SliceOfNDistinct(rapid.SampledFrom([]string{"a", "d", "b", "c"}), 1, 3, rapid.ID).Draw(t, "ports") {
		s.Ports = append(s.Ports, model.ServicePort{
			Name: name, Protocol: portNames[name], Port: rapid.Uint16Range(80, 81).Draw(t, "port"),
			NodePort: rapid.SampledFrom([]uint16{0, 30000, 30001}).Draw(t, "nodePort"),
		})
	}
	return s
}

func drawSlice(t *rapid.T) *model.EndpointSlice {
	s := &model.EndpointSlice{
		Name: sliceName.Draw(t, "name"), Service: serviceName.Draw(t, "owner").Name, Family: rapid.SampledFrom(model.Families[:]).Draw(t, "family"),
	}
	s.Weight = rapid.SampledFrom([]uint8{0, 0, 50, 7}).Draw(t, "weight")
	target := rapid.Uint16Range(8080, 8081).Draw(t, "target")
	for _, name := range []string{"a", "b", "c", "d"} {
		s.Ports = append(s.Ports, model.SlicePort{Name: name, Protocol: portNames[name], Port: target})
		if sometimes(t, "another target") {
			target++
		}
	}
	first := rapid.IntRange(1, 5).Draw(t, "first")
	for n := range rapid.SampledFrom([]int{0, 1, 2, 3, 8, 9, 20}).Draw(t, "size") {
		e := model.Endpoint{Addr: address(s.Family, 244, first+n), Node: "there", Ready: true, Serving: true}
		if n < 3 {
			e.Node, e.Terminating = nodeNames.Draw(t, "node"), sometimes(t, "draining")
			e.Ready = !e.Terminating
		}
		s.Endpoints = append(s.Endpoints, e)
	}
	return s
}

// world is the cluster and the configuration.
type world struct {
	options  options.Proxy
	node     *model.Node
	dead     *model.Outages
	cidrs    []netip.Prefix
	services map[model.Name]*model.Service
	slices   map[model.Name]*model.EndpointSlice
}

func (w *world) start(t modelT, ns *sandbox.NetNS) *rig {
	r := newRig(t, ns, w.options)
	for _, s := range w.services {
		r.Tracker.OnServiceUpdate(s)
	}
	for _, s := range w.slices {
		r.Tracker.OnEndpointSliceUpdate(s)
	}
	r.Tracker.OnNodeUpdate(w.node)
	r.Tracker.OnServiceCIDRUpdate("kubernetes", w.cidrs)
	r.SetOutages(w.dead)
	r.listed()
	return r
}

func (w *world) change(t *rapid.T, r *rig, action string) {
	switch action {
	case "service":
		s := drawService(t)
		w.services[s.Name] = s
		r.Tracker.OnServiceUpdate(s)
	case "slice":
		s := drawSlice(t)
		w.slices[s.Name] = s
		r.Tracker.OnEndpointSliceUpdate(s)
	case "delete service":
		name := serviceName.Draw(t, "name")
		delete(w.services, name)
		r.Tracker.OnServiceDelete(name)
	case "delete slice":
		name := sliceName.Draw(t, "name")
		delete(w.slices, name)
		r.Tracker.OnEndpointSliceDelete(name)
	case "node":
		w.node, w.cidrs = &model.Node{IPs: drawAddresses(t, "ips"), PodCIDRs: someRanges.Draw(t, "podCIDRs")}, someRanges.Draw(t, "serviceCIDRs")
		r.Tracker.OnNodeUpdate(w.node)
		r.Tracker.OnServiceCIDRUpdate("kubernetes", w.cidrs)
	case "dead node":
		stage := rapid.SampledFrom([]model.Outage{model.NoOutage, model.ShortOutage, model.LongOutage}).Draw(t, "stage")
		w.dead = &model.Outages{ByName: map[string]model.Outage{nodeNames.Draw(t, "dead"): stage}}
		r.SetOutages(w.dead)
	case "configure":
		o := &w.options
		o.MasqueradeAll, o.ServiceMetrics, o.NodePorts.Primary = sometimes(t, "all"), sometimes(t, "metrics"), sometimes(t, "primary")
		o.Behavior = rapid.SampledFrom([]model.Behavior{{StrictFilter: true}, {Gated: true}}).Draw(t, "mode")
		r.Configure(*o, AnyHost)
	}
}

// changeDuringUpdates has changes arrive between the parts of a step, and lets them overtake even a small one.
func (w *world) changeDuringUpdates(t *rapid.T, r *rig) (stop func()) {
	kinds := rapid.SampledFrom([]string{"service", "service", "slice", "slice", "delete service", "delete slice", "node"})
	changes := rapid.SliceOfN(kinds, 1, 6).Draw(t, "meanwhile")
	r.loop.passEvery = 0
	r.kernel.afterUpdate = func() {
		for range min(len(changes), 2) {
			w.change(t, r, changes[0])
			changes = changes[1:]
		}
	}
	if sometimes(t, "fails") {
		r.kernel.updates, r.kernel.fault = -rapid.IntRange(0, 6).Draw(t, "later still"), failsLater
	}
	return func() { r.loop.passEvery, r.kernel.afterUpdate, r.kernel.fault = defaultPassEvery, nil, noFault }
}

// modelT is a lab.TB for one history.
type modelT struct {
	*rapid.T
	outer *testing.T
}

func (t modelT) TempDir() string { return t.outer.TempDir() }

func (t modelT) namespace() *sandbox.NetNS {
	ns, err := sandbox.NewNetNS()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { ns.Close() })
	return ns
}

var generation = regexp.MustCompile(`([a-z]|-\d+)\.\d([\s,:])`)

// contents lists the ruleset by object, without what history may change: the
// generation, the order of objects, and how pools are numbered and arranged.
func (t modelT) contents(ns *sandbox.NetNS) map[string][]string {
	out, err := ns.Command("nft", "list", "ruleset").Output()
	if err != nil {
		t.Fatalf("nft list ruleset: %v", err)
	}
	objects := map[string][]string{}
	for table := range strings.SplitSeq(generation.ReplaceAllString("\n"+string(out), "$1$2"), "\ntable ") {
		family, rest, _ := strings.Cut(table, "\n")
		elements := listing{}
		for object := range strings.SplitSeq(rest, "\n\t}") {
			header, body, _ := strings.Cut(strings.TrimSpace(object), "\n")
			body, list, _ := strings.Cut(body, "elements = {")
			objects[family+header] = []string{body}
			for element := range strings.SplitSeq(strings.TrimSuffix(list, "}"), ",") {
				elements[header] = append(elements[header], strings.TrimSpace(element))
			}
		}
		for header := range elements {
			objects[family+header] = append(objects[family+header], elements.normal(header)...)
		}
	}
	return objects
}

// listing holds the elements of one table, by the line that declares their set.
type listing map[string][]string

var poolMaps = []string{"backends", "buckets", "shared-backends", "shared-buckets", "target-ports", "branches"}

// normal sorts a set's elements, and puts what a pool holds in place of its handle.
func (l listing) normal(header string) (elements []string) {
	name := strings.Trim(strings.TrimPrefix(header, "map"), " {")
	if slices.Contains(poolMaps, name) {
		return []string{fmt.Sprint(len(l[header]), " elements")} // so that one which nothing leads to shows
	}
	for _, element := range l[header] {
		if frontend, value, _ := strings.Cut(element, " : "); strings.HasSuffix(name, "pools") && value != "" {
			const flags, weighted = 0x7c0, 0x400
			h := parseHandle(value)
			element = fmt.Sprintf("%s %#x %s", frontend, h&flags, l.table(h&^flags))
			if h&weighted != 0 {
				element = fmt.Sprintf("%s %#x %s", frontend, h&flags, l.branches(h))
			}
		}
		elements = append(elements, element)
	}
	slices.Sort(elements)
	return elements
}

// ruleset/priority.go gives the bits of a handle.
const idBits, tableBits = 0xfffff800, 0xffffffc0

func parseHandle(text string) uint32 {
	var major, minor uint32
	_, _ = fmt.Sscanf(text, "%x:%x", &major, &minor) // zero leads nowhere
	return major<<16 | minor
}

// under lists the rest of a map's elements whose keys start with an id.
func (l listing) under(name string, id uint32) (list []string) {
	for _, element := range l["map "+name+" {"] {
		if rest, found := strings.CutPrefix(element, fmt.Sprintf("%x:%x . ", id>>16, id&0xffff)); found {
			list = append(list, rest)
		}
	}
	slices.Sort(list)
	return list
}

func (l listing) table(h uint32) string {
	var unordered []string
	for _, element := range slices.Concat(l.under("backends", h&tableBits), l.under("shared-backends", h&tableBits)) {
		unordered = append(unordered, strings.Split(element, " : ")...)
	}
	slices.Sort(unordered)
	return fmt.Sprint(h&^tableBits, unordered, l.under("buckets", h&idBits), l.under("shared-buckets", h&idBits), l.under("target-ports", h&idBits))
}

func (l listing) branches(h uint32) (text string) {
	for _, element := range l.under("branches", h&idBits) {
		side, value, _ := strings.Cut(element, " : ")
		if next := parseHandle(value); next>>31 == 0 {
			text += fmt.Sprintf("(%s: odds %#x %s)", side, next&^idBits, l.branches(next))
		} else {
			text += fmt.Sprintf("(%s: %s)", side, l.table(next))
		}
	}
	return text
}
