package explain

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/cmd/inspect/flows"
	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/proxier"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	// maxDescribed bounds the requests to the API server: thousands of Services can share an address.
	maxDescribed    = 5
	describeTimeout = 2 * time.Second
)

// Traffic is what is known of one endpoint beyond the plan.
type Traffic struct {
	flows.Endpoint
	// Listed is set if it is in one of the pools, used or not.
	Listed bool   `json:"listed"`
	Pod    string `json:"pod,omitempty"`
	Node   string `json:"node,omitempty"`
	Zone   string `json:"zone,omitempty"`
	// Probe is set if a probe had a result.
	Probe Probe `json:"probe,omitempty"`

	setAside bool
}

// Describer fetches the pod, node and zone of a Service's endpoints.
type Describer func(context.Context, model.Name) (map[netip.Addr]model.EndpointInfo, error)

// AddTraffic adds the endpoints' names and, unless view is nil, their connections.
// What cannot be had becomes a note, since the plan is worth showing without it.
func (r *Report) AddTraffic(ctx context.Context, view *proxier.View, describe Describer) {
	if len(r.Services) == 0 {
		return
	}
	live := map[model.Name][]flows.Endpoint{}
	if view != nil {
		services, err := flows.Read(owners{view, r.Owners()})
		if err != nil {
			r.Services[0].note("connections are not shown: %v", err)
		}
		for _, s := range services {
			live[s.Name] = s.Endpoints
		}
	}
	ctx, cancel := context.WithTimeout(ctx, describeTimeout)
	defer cancel()
	for i := range r.Services {
		s := &r.Services[i]
		var infos map[netip.Addr]model.EndpointInfo
		if i < maxDescribed && len(s.Pools) > 0 {
			var err error
			infos, err = describe(ctx, s.Name)
			if err != nil {
				s.note("pods are not named: %v", err)
			}
		}
		s.setTraffic(live[s.Name], infos)
	}
}

// setTraffic makes an entry for each endpoint of a pool, and for any other that has connections.
func (s *Service) setTraffic(live []flows.Endpoint, infos map[netip.Addr]model.EndpointInfo) {
	all := map[model.Frontend]Traffic{}
	for _, pool := range s.Pools {
		addresses := slices.Clone(pool.Endpoints)
		for _, e := range pool.Unused {
			addresses = append(addresses, e.address())
		}
		for _, address := range addresses {
			e := flows.Endpoint{Address: address, Protocol: pool.Protocol}
			all[model.FrontendAt(e.Address, e.Protocol)] = Traffic{Endpoint: e, Listed: true}
		}
	}
	for _, e := range live {
		key := model.FrontendAt(e.Address, e.Protocol)
		if listed := all[key].Listed; listed || e.Open+e.Unanswered > 0 {
			all[key] = Traffic{Endpoint: e, Listed: listed}
		}
	}
	for _, t := range all {
		info := infos[t.Address.Addr()]
		t.Pod, t.Node, t.Zone = info.Pod, info.Node, info.Zone
		s.Traffic = append(s.Traffic, t)
	}
	slices.SortFunc(s.Traffic, func(a, b Traffic) int { return a.Compare(b.Endpoint) })
}

// poolTraffic gives the traffic of each pool's endpoints in their order, and then of those that are set aside.
func (s *Service) poolTraffic() map[string][]*Traffic {
	index := s.trafficIndex()
	pools := map[string][]*Traffic{}
	for _, pool := range s.Pools {
		add := func(address netip.AddrPort, setAside bool) {
			t := cmp.Or(index[model.FrontendAt(address, pool.Protocol)], &Traffic{Endpoint: flows.Endpoint{Address: address}})
			t.setAside = t.setAside || setAside
			pools[pool.Name] = append(pools[pool.Name], t)
		}
		for _, address := range pool.Endpoints {
			add(address, false)
		}
		for _, e := range pool.Unused {
			if e.SetAside {
				add(e.address(), true)
			}
		}
	}
	return pools
}

func (s *Service) trafficIndex() map[model.Frontend]*Traffic {
	index := map[model.Frontend]*Traffic{}
	for i, t := range s.Traffic {
		index[model.FrontendAt(t.Address, t.Protocol)] = &s.Traffic[i]
	}
	return index
}

// fault is empty unless the endpoint fails its clients.
func (t *Traffic) fault() Probe {
	switch {
	case t.Probe != "" && t.Probe != Answered:
		return t.Probe
	case t.Silent || t.setAside: // though a probe may get through, as from the node past a NetworkPolicy
		return Silent
	}
	return ""
}

func (t *Traffic) String() string { return screen.Endpoint(t.Address, t.Pod, t.Node) }

// Weigh lets what was seen of real traffic lower the verdicts that the plan gave.
func (r *Report) Weigh() {
	for i := range r.Services {
		s := &r.Services[i]
		if s.Verdict == Failing || s.Verdict == Ignored {
			continue
		}
		summary, anyWorks := s.trafficFailure(r.Node)
		switch {
		case len(s.Intercepted) > 0:
			s.Verdict, s.Summary = Limited, s.Intercepted[0]
		case summary != "" && anyWorks:
			s.Verdict, s.Summary = Limited, summary
		case summary != "":
			s.Verdict, s.Summary = Failing, summary
		}
	}
}

// trafficFailure describes the first pool that has a faulty endpoint.
func (s *Service) trafficFailure(node string) (summary string, anyWorks bool) {
	pools := s.poolTraffic()
	for _, pool := range s.Pools {
		all := pools[pool.Name]
		faulty := slices.DeleteFunc(slices.Clone(all), func(t *Traffic) bool { return t.fault() == "" })
		anyWorks = anyWorks || len(faulty) < len(all)
		if summary == "" && len(faulty) > 0 {
			summary = describeFaults(faulty, all, node)
		}
	}
	return summary, anyWorks
}

// describeFaults looks for what the faulty endpoints of a pool have in common.
func describeFaults(faulty, all []*Traffic, node string) string {
	first := faulty[0]
	alike := slices.DeleteFunc(slices.Clone(faulty), func(t *Traffic) bool { return t.fault() != first.fault() })
	elsewhere := func(t *Traffic) bool { return t.Node != first.Node }
	wholeNode := first.Node != "" && first.Node != node && !slices.ContainsFunc(faulty, elsewhere) &&
		len(slices.DeleteFunc(slices.Clone(all), elsewhere)) == len(alike)

	subject := fmt.Sprintf("%d of %s", len(alike), model.Count(len(all), "endpoint"))
	if len(alike) == len(all) {
		subject = "every endpoint"
	}
	such := screen.List(alike, 2)
	switch {
	case first.fault() == Refused && len(alike) == len(all):
		return fmt.Sprintf("every endpoint refuses connections to port %d: targetPort may be wrong", first.Address.Port())
	case first.fault() == Refused:
		return fmt.Sprintf("connections are refused by %s, though ready: %s", subject, such)
	case first.fault() == NoRoute:
		return fmt.Sprintf("this node has no route to %s: %s", subject, such)
	case first.setAside || wholeNode && (len(alike) > 1 || first.fault() == Unreachable):
		return fmt.Sprintf("no endpoint on node %s answers, so that node or the way to it may be down: %s", first.Node, such)
	}
	return fmt.Sprintf("connections to %s go unanswered: %s", subject, such)
}
