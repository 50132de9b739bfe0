package firewall

import (
	"slices"
	"sync"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// invalidDrop drops packets that conntrack finds invalid, such as a reply outside the TCP window. Conntrack does
// not undo the DNAT of such a reply, so the client would get it from the pod's address, and answer with a reset
// that ends the connection: https://github.com/kubernetes/kubernetes/issues/74839
var invalidDrop = iptables.Rule{Match: iptables.Match{States: iptables.Invalid}, Target: iptables.Drop}

// InvalidDrops adds up the counters of the rules that drop invalid packets. The zero value is ready for use.
type InvalidDrops struct {
	mu    sync.Mutex
	last  map[iptables.ID]uint64
	total uint64
}

// Total returns the packets dropped so far. It never falls, although a rule's counter starts again from zero when
// another program zeroes or flushes its table.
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
