package deadnodes

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	fetchTimeout = 5 * time.Second
	// refetchAfter separates requests for one Node. Every daemon of the cluster makes them.
	refetchAfter = 30 * time.Second
)

// directory remembers the addresses of Nodes, which are the only ones ever probed.
type directory struct {
	fetch func(ctx context.Context, name string) (*model.Node, error)

	mu    sync.Mutex
	nodes map[string]listing
}

type listing struct {
	addrs   []netip.Addr
	fetched time.Time
}

func newDirectory(fetch func(context.Context, string) (*model.Node, error)) *directory {
	return &directory{fetch: fetch, nodes: map[string]listing{}}
}

// lookUp returns the addresses that are known, however old. There are none if
// the Node is missing.
func (d *directory) lookUp(ctx context.Context, name string) ([]netip.Addr, error) {
	if known := d.get(name); len(known.addrs) > 0 {
		return known.addrs, nil
	}
	return d.refresh(ctx, name)
}

// refresh returns addresses that were fetched lately.
func (d *directory) refresh(ctx context.Context, name string) ([]netip.Addr, error) {
	if known := d.get(name); time.Since(known.fetched) < refetchAfter {
		return known.addrs, nil
	}
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	node, err := d.fetch(ctx, name)
	if err != nil {
		return nil, err
	}
	fresh := listing{fetched: time.Now()}
	if node != nil {
		// Any other kind of address would not reach that node.
		fresh.addrs = slices.DeleteFunc(slices.Clone(node.IPs), func(a netip.Addr) bool { return !a.IsGlobalUnicast() })
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.nodes[name] = fresh
	return fresh.addrs, nil
}

func (d *directory) get(name string) listing {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.nodes[name]
}

// keep forgets the nodes that do not exist.
func (d *directory) keep(exists func(name string) bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	maps.DeleteFunc(d.nodes, func(name string, _ listing) bool { return !exists(name) })
}
