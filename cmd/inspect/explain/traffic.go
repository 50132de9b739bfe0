package explain

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/cmd/inspect/flows"
	"github.com/nftproxy/nftproxy/cmd/inspect/probe"
	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/proxier"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/retry"
)

const (
	// maxDescribed bounds the Services whose pods are named. Each costs a request to the API server, and thousands of
	// Services can share an address.
	maxDescribed    = 5
	describeTimeout = 2 * time.Second
	// stillRefusing is how long an endpoint is reported after it last refused a connection. It is short, so that a pod
	// which has restarted is soon shown as healthy.
	stillRefusing = 15 * time.Second
)

// Traffic is the evidence on one endpoint: its connections in conntrack, its refusals, and the result of a probe.
type Traffic struct {
	flows.Endpoint
	// Listed is set if it is in one of the pools, used or not.
	Listed bool   `json:"listed"`
	Zone   string `json:"zone,omitempty"`
	// Result is zero if the endpoint was not probed, or the probe learnt nothing.
	probe.Result
	// ByNode is the node that has the address By, if that is known.
	ByNode string `json:"byNode,omitempty"`
	// Refusals counts the connections that it has refused since it began to refuse. Their clients may not have noticed,
	// since the daemon retries them on another endpoint.
	Refusals int `json:"refusals,omitempty"`

	setAside bool
}

// AddTraffic adds each endpoint's pod, node and zone and, unless view is nil, its connections. If those cannot be read,
// it adds a note instead of failing, since the rest of the report is still useful.
func (r *Report) AddTraffic(ctx context.Context, view *proxier.View, describe flows.Describer) {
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

// AddRefusals marks the endpoints that the retry worker has lately seen refuse. Call it after [Report.AddTraffic].
func (r *Report) AddRefusals(refusing []retry.Refusing, now time.Time) {
	for i := range r.Services {
		index := r.Services[i].trafficIndex()
		for _, e := range refusing {
			if t := index[model.FrontendAt(e.Endpoint, model.TCP)]; t != nil && now.Sub(e.Last) < stillRefusing {
				t.Refusals = e.Count
			}
		}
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
	for i, e := range s.Unmatched {
		s.Unmatched[i].Pod, s.Unmatched[i].Node = infos[e.IP].Pod, infos[e.IP].Node
	}
	slices.SortFunc(s.Traffic, func(a, b Traffic) int { return a.Compare(b.Endpoint) })
}

// poolTraffic returns the entries of s.Traffic by pool name. Each list has the pool's endpoints in their order, and
// then the endpoints that are set aside because their node seems dead.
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

func (t *Traffic) String() string { return screen.Endpoint(t.Address, t.Pod, t.Node) }
