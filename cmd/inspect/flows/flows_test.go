package flows

import (
	"net/netip"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

var (
	service = netip.MustParseAddrPort("10.96.0.1:80")
	pod     = netip.MustParseAddrPort("10.244.0.1:8080")
	gone    = netip.MustParseAddrPort("10.244.0.9:8080")
)

// oneService has every destination, and the one endpoint pod.
type oneService struct{}

func (oneService) Owner(model.Frontend) (model.Name, bool) { return model.Name{Name: "web"}, true }

func (oneService) Addresses(model.Name) map[netip.Addr]bool {
	return map[netip.Addr]bool{pod.Addr(): true}
}

// seen is some flows in one state, which have been idle for some seconds.
type seen struct {
	count int
	state conntrack.State
	idle  time.Duration
}

func sumUp(protocol model.Protocol, to, target netip.AddrPort, all ...seen) Endpoint {
	c := counter{oneService{}, map[model.Name]map[model.Frontend]*tally{}}
	for _, s := range all {
		for range s.count {
			c.add(conntrack.Flow{Protocol: protocol, State: s.state, Destination: to, Target: target}, s.idle*time.Second)
		}
	}
	for _, s := range c.result() {
		return s.Endpoints[0]
	}
	return Endpoint{}
}

func TestWhenAnEndpointIsSilent(t *testing.T) {
	const open, closed, unanswered, halfOpen = conntrack.Open, conntrack.Closed, conntrack.Unanswered, conntrack.HalfOpen
	for name, c := range map[string]struct {
		flows  []seen
		silent bool
	}{
		"attempts under way":           {[]seen{{50, unanswered, 0}}, false},
		"one attempt, never answered":  {[]seen{{1, unanswered, 60}}, true},
		"busy until a moment ago":      {[]seen{{1000, closed, 5}, {2, unanswered, 1}}, true},
		"recovered":                    {[]seen{{1000, unanswered, 40}, {1, closed, 2}}, false},
		"one client of many is barred": {[]seen{{100, closed, 0}, {10, unanswered, 1}}, false},
		"only old connections work":    {[]seen{{2, open, 0}, {10, unanswered, 1}}, true},
		"a port scan":                  {[]seen{{1, halfOpen, 5}}, false},
		"replies are dropped":          {[]seen{{10, halfOpen, 2}}, true},
	} {
		if got := sumUp(model.TCP, service, pod, c.flows...); got.Silent != c.silent {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestOneWayUDPIsNotSilence(t *testing.T) {
	unanswered := seen{10, conntrack.Unanswered, 2}
	if got := sumUp(model.UDP, service, pod, unanswered); got.Silent || got.Unanswered != 10 {
		t.Errorf("a server that never replies: got %+v", got)
	}
	if got := sumUp(model.UDP, netip.AddrPortFrom(service.Addr(), 53), pod, unanswered); !got.Silent {
		t.Errorf("DNS: got %+v", got)
	}
}

func TestOnlyOpenConnectionsHoldOnToAPodThatHasLeft(t *testing.T) {
	for _, c := range []struct {
		target             netip.AddrPort
		state              conntrack.State
		left, untranslated bool
	}{
		{pod, conntrack.Open, false, false},
		{gone, conntrack.Open, true, false},
		{gone, conntrack.Closed, false, false},
		{service, conntrack.Open, false, true},
	} {
		if got := sumUp(model.TCP, service, c.target, seen{1, c.state, 0}); got.Left != c.left || got.Untranslated != c.untranslated {
			t.Errorf("%+v: got %+v", c, got)
		}
	}
}
