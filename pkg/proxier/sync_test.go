package proxier

import (
	"context"
	"net/netip"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/config/convert"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
	"github.com/nftproxy/nftproxy/test/lab"
)

func TestEndpointsThatAreNotReadyCountTowardsNoLimit(t *testing.T) {
	n := newNode(t)
	s := balancer(1, n.a)
	n.put(s)
	slice, _ := convert.EndpointSlice(s.Slice(lab.IPv4))
	slice.Endpoints = append(slice.Endpoints, make([]model.Endpoint, plan.MaxPool)...)
	n.Tracker.OnEndpointSliceUpdate(slice)
	n.mustSync(t)
	n.want(s.ClusterIP, "a")
	if problems := n.View.Summary().Problems; len(problems) > 0 {
		t.Errorf("problems %v", problems)
	}
}

func TestAFailedUpdateNeedsNoRoomForALoad(t *testing.T) {
	for name, fault := range map[string]fault{"at once": failsOutright, "midway": failsLater} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			s := balancer(1, n.a)
			n.apply(s)

			n.kernel.fault, s.Endpoints = fault, []lab.Endpoint{n.b}
			large := balancer(2, lab.AbsentEndpoints(3000)...)
			n.put(s, large)
			if n.sync(t.Context()) == nil {
				t.Fatal("the sync did not fail")
			}
			n.want(s.ClusterIP, "a")

			n.kernel.fault = noFault
			n.mustSync(t)
			n.want(s.ClusterIP, "b")
			if n.kernel.loads != 1 {
				t.Errorf("%d loads", n.kernel.loads)
			}
		})
	}
}

func TestAStepThatWasOvertakenIsUndoneAlone(t *testing.T) {
	n := newNode(t)
	s := balancer(1, n.a)
	n.apply(s)
	installed := n.host.NFT("list map ip kube-proxy backends.1")

	// The large step's first part is written, the small step passes, and the second part is refused.
	n.loop.passEvery = 1
	passing := balancer(3)
	n.kernel.afterUpdate = func() {
		n.put(passing)
		n.kernel.afterUpdate = func() { n.kernel.fault, n.kernel.updates, n.kernel.afterUpdate = failsLater, 1, nil }
	}
	n.put(balancer(2, lab.AbsentEndpoints(10_000)...))
	if n.sync(t.Context()) == nil {
		t.Fatal("the sync did not fail")
	}
	lab.Must(t, n.client.Connect(lab.TCP, passing.ClusterIP.At(lab.IPv4, 80)).Want(lab.Refused))
	if left := n.host.NFT("list map ip kube-proxy backends.1"); left != installed {
		t.Errorf("the map of endpoints has %d bytes, and had %d", len(left), len(installed))
	}

	n.kernel.fault, s.Endpoints = noFault, []lab.Endpoint{n.b}
	n.apply(s)
	n.want(s.ClusterIP, "b")
	if n.kernel.loads != 1 {
		t.Errorf("%d loads", n.kernel.loads)
	}
}

// The base chains for source ranges exist only in a family that has some.
func TestALoadDropsTheSourceRangesThatOnlyOneFamilyHasLost(t *testing.T) {
	n := newNode(t)
	put := func(family lab.Family, ranges ...string) netip.AddrPort {
		id := 1 + int(family)
		s := balancer(id, n.a)
		s.ClusterIP, s.LoadBalancerIP, s.SourceRanges = lab.ClusterIP(id).Only(family), lab.LoadBalancerIP(id).Only(family), ranges
		slice, _ := convert.EndpointSlice(s.Slice(family))
		n.Tracker.OnServiceUpdate(convert.Service(s.Object()))
		n.Tracker.OnEndpointSliceUpdate(slice)
		return s.LoadBalancerIP.At(family, 80)
	}
	put(lab.IPv4, "192.0.2.1/32")
	opened := put(lab.IPv6, "2001:db8:dead::/64")
	n.mustSync(t)
	if o := n.client.Send(lab.Probe{To: opened, Timeout: 200 * time.Millisecond}); o.Pod != "" {
		t.Fatalf("a client outside the ranges got %v", o)
	}

	put(lab.IPv6)
	n.Notice(nft.Notice{OurTable: true})
	n.mustSync(t)
	if o := n.client.Send(lab.Probe{To: opened, Timeout: lab.Patience}); o.Pod != "a" || n.kernel.loads != 2 {
		t.Errorf("without ranges, and after %d loads: %v", n.kernel.loads, o)
	}
}

func TestNewOptionsCountOnlyOnceTheyApply(t *testing.T) {
	n := newNode(t)
	n.apply(balancer(1, n.a))
	before := n.health.Snapshot().LastSync

	o := defaultOptions()
	o.MasqueradeAll = true
	n.Tracker.Reset()
	applied := n.Configure(o, AnyHost)
	n.mustSync(t)
	select {
	case <-applied:
		t.Fatal("the options count as applied before the new source has listed")
	default:
	}
	if now := n.health.Snapshot().LastSync; !now.Equal(before) {
		t.Errorf("the last sync moved from %v to %v", before, now)
	}

	n.listed()
	n.mustSync(t)
	<-applied
	if !n.View.Host().MasqueradeAll {
		t.Error("the options did not apply")
	}
}

// lastCommit is a worker that only remembers.
type lastCommit struct{ *workers.Commit }

func (l *lastCommit) Apply(c *workers.Commit) { l.Commit = c }
func (*lastCommit) Run(context.Context)       {}

// New settings cost a scan of the conntrack table, and a doubt about a node must not.
func TestWorkersGetNoNewSettingsForASign(t *testing.T) {
	n := newNode(t)
	last := new(lastCommit)
	n.AddWorkers(last)
	n.apply(balancer(1, n.a))
	before, updates := last.Settings, n.kernel.updates

	applied := n.Hear(ruleset.Reply)(true)
	n.mustSync(t)
	<-applied
	if n.kernel.updates == updates {
		t.Error("the rules did not change")
	}
	if last.Settings != before {
		t.Error("the workers got new settings")
	}

	o := defaultOptions()
	o.MasqueradeAll = true
	n.Configure(o, AnyHost)
	n.mustSync(t)
	if last.Settings == before {
		t.Error("the workers did not get settings that are new")
	}
}

func TestAStepThatLetsOthersPassIsNotOverdue(t *testing.T) {
	n := newNode(t)
	n.apply(balancer(1, n.a))
	n.loop.passEvery = 1
	var passed time.Time
	n.kernel.afterUpdate = func() {
		if passed.IsZero() {
			passed = time.Now()
			n.put(balancer(3))
		}
		if n.View.Inspect(model.Name{Namespace: "default", Name: "s3"}).Rules == nil {
			return
		}
		if since := n.health.Snapshot().PendingSince; !since.IsZero() && since.Before(passed) {
			t.Errorf("changes have been written since %v, and the health port still counts from then", since)
		}
		n.kernel.afterUpdate = nil
	}
	n.apply(balancer(2, lab.AbsentEndpoints(10_000)...))
	if n.kernel.afterUpdate != nil {
		t.Error("nothing overtook the large step")
	}
}
