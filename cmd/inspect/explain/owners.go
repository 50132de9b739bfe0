package explain

import (
	"context"
	"net/netip"

	"github.com/nftproxy/nftproxy/cmd/inspect/flows"
	"github.com/nftproxy/nftproxy/pkg/proxier"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Flows sums up the connections to a target, or to every Service if it is empty.
func Flows(ctx context.Context, view *proxier.View, target string, describe flows.Describer) (*flows.Report, error) {
	installed := view.Installed()
	if installed.Generation == 0 {
		return nil, ErrNotSynced
	}
	r, o := &flows.Report{Node: installed.Node.Name, Target: target}, owners{view: view}
	if target != "" {
		plan, err := Explain(view, nil, Query{Target: target})
		if err != nil {
			return nil, err
		}
		r.Unknown, o.only = plan.Unserved != nil, plan.Owners()
	}
	var err error
	r.Services, err = flows.Read(o)
	ctx, cancel := context.WithTimeout(ctx, describeTimeout)
	defer cancel()
	r.NamePods(ctx, describe)
	return r, err
}

// owners implements [flows.Services].
type owners struct {
	view *proxier.View
	only map[model.Frontend]*Service // nil for all
}

func (o owners) Owner(destination model.Frontend) (model.Name, bool) {
	rules := o.view.Match(destination)
	if rules == nil || o.only != nil && o.only[rules.Key()] == nil && o.only[destination] == nil {
		return model.Name{}, false
	}
	return rules.Service(), true
}

func (o owners) Addresses(name model.Name) map[netip.Addr]bool {
	addresses := map[netip.Addr]bool{}
	for _, slice := range o.view.Inspect(name).Slices {
		for _, e := range slice.Endpoints {
			addresses[e.Addr] = true
		}
	}
	return addresses
}
