package proxier

import (
	"errors"
	"io"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/config"
	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// firstGeneration is the suffix that a load into an empty kernel gives to chains and sets.
const firstGeneration = 1

// AnyHost is a dual-stack host that lacks nothing. A preview assumes it, since it may be meant for another machine.
var AnyHost = HostFeatures{Families: model.PerFamily[bool]{true, true}}

// Preview is what a proxy would install. It comes from the daemon's own code,
// and touches no kernel.
type Preview struct {
	*View
	planner *planner
}

// NewPreview plans the objects that deliver gives to its handler.
func NewPreview(o options.Proxy, host HostFeatures, deliver func(config.Handler) error) (*Preview, error) {
	tracker := newTracker(metrics.New(prometheus.NewRegistry(), ""), func() {}, func(*model.Node) {})
	if err := deliver(tracker); err != nil {
		return nil, err
	}
	p := &Preview{newView(tracker), newPlanner()}
	if _, ok := p.planner.absorb(tracker, o, host, time.Now()); !ok {
		return nil, errors.New("the objects were not delivered in full")
	}
	step := p.planner.Prepare()
	step.Finish()
	p.publish(step.Changes, p.planner, nil, firstGeneration)
	return p, nil
}

// Render writes the ruleset as input for nft -f.
func (p *Preview) Render(w io.Writer) error {
	return rule.Print(w, p.planner.Prepare().Whole(), firstGeneration)
}
