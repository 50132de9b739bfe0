package deadnodes

import (
	"cmp"
	"context"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Nodes are never watched: every daemon would hear of each one's status. They are
// listed at the start, and later fetched one by one as they appear or fall silent.
const (
	fetchTimeout, listTimeout = 5 * time.Second, 2 * time.Minute
	// minFetchPause separates a daemon's requests, and refetchAfter those for one Node.
	minFetchPause, refetchAfter = 250 * time.Millisecond, 3 * time.Second
	// listPerPair spreads later lists, so that all daemons together are sent 5,000 Nodes a second.
	listPerPair = 400 * time.Microsecond
	// manyMissing Nodes are quicker listed than fetched.
	manyMissing = 10
)

// fetchNodes makes one request, if any is due.
func (w *Worker) fetchNodes(ctx context.Context) (rest time.Duration, next time.Time) {
	var request nodeRequest
	w.inspect(func(l *ledger, now time.Time) { request, rest = l.nextRequest(now), l.pause(minFetchPause) })
	if request.due.IsZero() || time.Until(request.due) > 0 {
		return 0, request.due
	}
	var err error
	if request.name == "" {
		err = w.listNodes(ctx)
	} else {
		err = w.fetchNode(ctx, request.name)
	}
	if err != nil && ctx.Err() == nil {
		w.fetchLog.Do(func() {
			klog.InfoS("Cannot read other Nodes, and will retry; a node that was never read is not set aside", "err", err)
		})
	}
	w.rollCall.Wake()
	return rest, time.Now()
}

func (w *Worker) listNodes(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	nodes, err := w.Nodes(ctx)
	w.update(func(l *ledger, now time.Time) { l.noteList(nodes, err == nil, now) })
	w.census.Wake() // the addresses may place endpoints that have no nodeName
	return err
}

func (w *Worker) fetchNode(ctx context.Context, name string) error {
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	node, err := w.Node(ctx, name)
	moved := false
	w.update(func(l *ledger, now time.Time) {
		if err != nil {
			l.noteFailedFetch(name, now)
		} else if moved = l.noteNode(name, node, now); moved {
			l.indexOwners()
		}
	})
	if moved {
		w.census.Wake()
	}
	return err
}

// nodeRequest is for one Node or, with no name, for all. It is zero if none is planned.
type nodeRequest struct {
	name string
	due  time.Time
}

func (r nodeRequest) orSooner(p *peer) nodeRequest {
	if !p.fetchAt.IsZero() && (r.due.IsZero() || p.fetchAt.Before(r.due)) {
		return nodeRequest{p.name, p.fetchAt}
	}
	return r
}

// nextRequest returns the request that is due first. New pods wait for some, which go before
// the repeated requests for silent nodes: after a zone's death, those fill the queue for minutes.
func (l *ledger) nextRequest(now time.Time) (first nodeRequest) {
	others, missing := 0, 0
	var pressing nodeRequest
	for name, p := range l.peers {
		if !p.active {
			continue
		}
		if name != l.self {
			others++
		}
		if p.fetched.IsZero() {
			missing++
		}
		first = first.orSooner(p)
		if (p.awaited || p.fetched.IsZero()) && !p.fetchAt.After(now) {
			pressing = pressing.orSooner(p)
		}
	}
	first = cmp.Or(pressing, first)
	if others == 0 && !l.newAPIServer {
		return nodeRequest{}
	}
	if l.listed && !l.newAPIServer && missing < manyMissing {
		l.listAt = time.Time{}
		return first
	}
	if l.listAt.IsZero() {
		// Every daemon sees the same change at the same time, except at its own start.
		l.listAt = now.Add(rand.N(time.Duration(l.size*l.size)*listPerPair + 1))
	}
	if first.due.IsZero() || !l.listAt.After(now) || l.listAt.Before(first.due) {
		return nodeRequest{due: l.listAt}
	}
	return first
}

// noteList takes all Nodes, or that they could not be listed.
func (l *ledger) noteList(nodes []*model.Node, ok bool, now time.Time) {
	if !ok {
		l.listFailures++
		l.listAt = now.Add(l.backOff(l.listFailures))
		return
	}
	l.listed, l.newAPIServer = true, false
	l.listAt, l.listFailures = time.Time{}, 0
	byName := map[string]*model.Node{}
	for _, node := range nodes {
		byName[node.Name] = node
		if l.peers[node.Name] == nil {
			l.peers[node.Name] = &peer{name: node.Name, lastActive: now}
		}
	}
	for name := range l.peers {
		l.noteNode(name, byName[name], now)
	}
	l.indexOwners()
}

func (l *ledger) noteFailedFetch(name string, now time.Time) {
	if p := l.peers[name]; p != nil {
		p.unheard = true
		p.fetchLater(l, now)
	}
}

// noteNode takes a Node, or nil if it is missing, and reports whether its addresses changed.
func (l *ledger) noteNode(name string, node *model.Node, now time.Time) (moved bool) {
	p := l.peers[name]
	if p == nil {
		return false
	}
	if node == nil {
		node = new(model.Node)
	}
	p.unheard, p.awaited = false, false
	moved = !slices.Equal(p.addresses, node.Addresses)
	// A Node that was just deleted may still have its pods in service. If it is dead, it stays so.
	if len(node.IPs) == 0 && p.checking {
		p.fetchLater(l, now)
		return false
	}
	if !slices.Equal(p.ips, node.IPs) {
		p = l.renew(p, "its Node has other addresses now", now)
	}
	p.ips, p.addresses, p.zone = node.IPs, node.Addresses, node.Zone
	p.fetched, p.fetchAt = now, time.Time{}
	if len(p.ips) == 0 {
		p.fetchLater(l, now)
		return moved
	}
	p.fetchFailures = 0
	if p.checking {
		p.refetch(now)
	}
	return moved
}

// refetch asks for the Node of one that is silent: another machine may have taken its name.
func (p *peer) refetch(now time.Time) {
	if p.fetchAt.IsZero() {
		p.fetchAt = now.Add(max(0, refetchAfter-now.Sub(p.fetched)))
	}
}

func (p *peer) fetchLater(l *ledger, now time.Time) {
	p.fetchFailures++
	p.fetchAt = now.Add(l.backOff(p.fetchFailures))
}

// indexOwners leaves out an address that several Nodes have.
func (l *ledger) indexOwners() {
	o := owners{}
	l.size = 0
	for name, p := range l.peers {
		if len(p.ips) > 0 {
			l.size++
		}
		for _, addr := range p.addresses {
			if other, taken := o[addr]; taken && other != name {
				o[addr] = ""
			} else {
				o[addr] = name
			}
		}
	}
	maps.DeleteFunc(o, func(_ netip.Addr, name string) bool { return name == "" })
	l.owners = o
}
