package plan

import (
	"slices"

	"github.com/nftproxy/nftproxy/pkg/config/model"
)

// The methods here give lesser plans, for a Service that cannot have its own.

// Closed returns p with load balancer addresses that admit nobody.
func (p *Plan) Closed() *Plan {
	closed := *p
	closed.Ports = slices.Clone(p.Ports)
	for i := range closed.Ports {
		closed.Ports[i].Sources = new(Sources)
	}
	return &closed
}

// IsPlain reports whether p does without affinity, hashing and counters.
func (p *Plan) IsPlain() bool { return p.Service.Affinity == 0 && !p.Hashed && !p.Counted }

// Plain returns p without affinity, hashing and counters.
func (p *Plan) Plain() *Plan {
	plain, svc := *p, *p.Service
	svc.Affinity = 0
	plain.Service, plain.Hashed, plain.Counted = &svc, false, false
	return &plain
}

// Unhashed returns p with a random choice of endpoints, and the reason for it.
func (p *Plan) Unhashed(why model.Problem) *Plan {
	random := *p
	random.Hashed, random.Problems = false, append(slices.Clip(p.Problems), why)
	return &random
}

// Bare returns p with no rules at all.
func (p *Plan) Bare() *Plan { return &Plan{Service: p.Service, Problems: p.Problems} }
