package firewall

import (
	"slices"
	"sync"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// An invalid reply is not translated back, so it would draw a reset:
// https://github.com/kubernetes/kubernetes/issues/74839
var invalidDrop = iptables.Rule{Match: iptables.Match{States: iptables.Invalid}, Target: iptables.Drop}

// InvalidDrops adds up the counters of the rules that drop invalid packets. The zero value is ready for use.
type InvalidDrops struct {
	mu    sync.Mutex
	last  map[iptables.ID]uint64
	total uint64
}

// Total never falls, though a counter starts again when another program zeroes or flushes its table.
func (d *InvalidDrops) Total() (uint64, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.last == nil {
		d.last = map[iptables.ID]uint64{}
	}
	var conn iptables.Conn
	defer conn.Close()
	for _, backend := range iptables.Backends {
		for _, family := range model.Families {
			id := iptables.ID{Backend: backend, Family: family, Name: iptables.Filter}
			filter, err := conn.Read(id, ForwardChain)
			if err != nil {
				return 0, err
			}
			var packets uint64
			chain := filter.Chains[ForwardChain]
			if i := slices.Index(chain.Rules, invalidDrop); i >= 0 {
				packets = chain.Packets[i]
			}
			if packets < d.last[id] {
				d.last[id] = 0
			}
			d.total += packets - d.last[id]
			d.last[id] = packets
		}
	}
	return d.total, nil
}
