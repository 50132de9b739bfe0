package explain

import (
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Frontends returns the destinations of a target that has an IP, whether or not a Service has them: one for each
// protocol that it allows. Port zero stands for every port. For a name or a bare NodePort it returns none.
func (q Query) Frontends() (frontends []model.Frontend) {
	t, err := q.parse()
	if err != nil || !t.Addr.IsValid() {
		return nil
	}
	for _, protocol := range model.Protocols {
		if t.Protocol == 0 || t.Protocol == protocol {
			frontends = append(frontends, model.Frontend{Addr: t.Addr, Port: t.Port, Protocol: protocol})
		}
	}
	return frontends
}

// Owners maps the destinations that the report covers to their Services.
func (r *Report) Owners() map[model.Frontend]*Service {
	owners := map[model.Frontend]*Service{}
	// The owner of a contested address is first in r.Services. Go backwards, so that its entry overwrites the others.
	for i := range slices.Backward(r.Services) {
		for _, a := range r.Services[i].Addresses {
			owners[a.Frontend()] = &r.Services[i]
		}
	}
	return owners
}
