package plan

import (
	"net/netip"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Ramps times slow starts. A ramp is the rise of a newly ready endpoint from a tenth of its weight to all of it.
//
// The sync loop calls Observe whenever it plans a Service, and plans it again when Due lists it. Endpoints that are
// ready when Ramps first sees a Service count as warm, so a restart of the daemon starts no ramp. The zero value is
// ready to use.
type Ramps struct {
	readySince map[model.Name]map[netip.Addr]time.Time
	nextStep   map[model.Name]time.Time
}

// minRampStep keeps a very short slow start from becoming a busy loop.
const minRampStep = 50 * time.Millisecond

// Observe notes which endpoints of a Service are ready, and returns its [Observed.Warming]. svc is nil for a deleted
// Service.
func (r *Ramps) Observe(
	name model.Name, svc *model.Service, endpointSlices []*model.EndpointSlice, now time.Time,
) map[netip.Addr]uint8 {
	before, known := r.readySince[name]
	delete(r.readySince, name)
	delete(r.nextStep, name)
	if svc == nil || svc.SlowStart == 0 {
		return nil
	}
	if r.readySince == nil {
		r.readySince, r.nextStep = map[model.Name]map[netip.Addr]time.Time{}, map[model.Name]time.Time{}
	}

	readySince, warming := map[netip.Addr]time.Time{}, map[netip.Addr]uint8{}
	for _, s := range endpointSlices {
		for _, e := range s.Endpoints {
			if !e.Ready {
				continue
			}
			since, wasReady := before[e.Addr]
			if known && !wasReady {
				since = now
			}
			if age := now.Sub(since); age < svc.SlowStart {
				warming[e.Addr] = uint8(1 + (RampSteps-1)*age/svc.SlowStart)
			} else {
				since = time.Time{} // it stays warm, even if the slow start is made longer
			}
			readySince[e.Addr] = since
		}
	}
	r.readySince[name] = readySince
	if len(warming) == 0 {
		return nil
	}
	r.nextStep[name] = now.Add(max(svc.SlowStart/(2*(RampSteps-1)), minRampStep))
	return warming
}

// Due lists the Services whose weights may have changed with time.
func (r *Ramps) Due(now time.Time) (names []model.Name) {
	for name, at := range r.nextStep {
		if !at.After(now) {
			names = append(names, name)
		}
	}
	return names
}

// Next returns when the next Service is due, or the zero time.
func (r *Ramps) Next() (next time.Time) {
	for _, at := range r.nextStep {
		if next.IsZero() || at.Before(next) {
			next = at
		}
	}
	return next
}
