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

// Other Nodes are never watched, since the API server would then send each status update of each Node to every
// daemon. They are listed at the start, and later fetched one by one as they gain endpoints or fall silent.
const (
	fetchTimeout, listTimeout = 5 * time.Second, 2 * time.Minute
	// minFetchPause is the least time between any two requests, and refetchAfter between two for one silent node.
	minFetchPause, refetchAfter = 250 * time.Millisecond, 3 * time.Second
	// A later list is delayed at random, by up to listPerPair times the square of the cluster's size. Each of
	// N daemons is sent N Nodes, so the API server sends about 2,500 Nodes a second in all.
	listPerPair = 400 * time.Microsecond
	// Once manyMissing Nodes have never been read, one list is quicker than fetching each.
	manyMissing = 10
)

// fetchNodes is the directory task. It makes one request, if any is due.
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
			return
		}
		moved = l.noteNode(name, node, now)
		if moved {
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

// orSooner returns r, or the request for a peer's Node if that is due earlier.
func (r nodeRequest) orSooner(p *peer) nodeRequest {
	if !p.fetchAt.IsZero() && (r.due.IsZero() || p.fetchAt.Before(r.due)) {
		return nodeRequest{p.name, p.fetchAt}
	}
	return r
}

// nextRequest returns the request to make next. After a zone has died, the repeated requests for its nodes fill
// the queue for minutes. So a Node that was never read goes before those, and so does a silent node with new pods.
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
		if (p.hasNewPods || p.fetched.IsZero()) && !p.fetchAt.After(now) {
			pressing = pressing.orSooner(p)
		}
	}
	first = cmp.Or(pressing, first)
	if others == 0 && !l.newAPIServer {
		return nodeRequest{} // no other node has endpoints
	}
	if l.listed && !l.newAPIServer && missing < manyMissing {
		l.listAt = time.Time{}
		return first
	}
	if l.listAt.IsZero() {
		// All daemons see new nodes at the same time, and must not all list at once. At the start
		// the size is zero, so the first list is not delayed.
		l.listAt = now.Add(rand.N(time.Duration(l.size*l.size)*listPerPair + 1))
	}
	if first.due.IsZero() || !l.listAt.After(now) || l.listAt.Before(first.due) {
		return nodeRequest{due: l.listAt}
	}
	return first
}

// noteList takes the result of listing all Nodes. If that failed, it plans another list.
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
		p.fetchFailed = true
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
	p.fetchFailed, p.hasNewPods = false, false
	moved = !slices.Equal(p.addresses, node.Addresses)
	// A cloud controller deletes the Node of a machine that is gone, and its pods may still be ready for a while.
	// So a silent node keeps its addresses, and stays set aside.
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

// refetch plans a request for the Node of a silent node, since another machine may have taken its name.
func (p *peer) refetch(now time.Time) {
	if p.fetchAt.IsZero() {
		p.fetchAt = now.Add(max(0, refetchAfter-now.Sub(p.fetched)))
	}
}

func (p *peer) fetchLater(l *ledger, now time.Time) {
	p.fetchFailures++
	p.fetchAt = now.Add(l.backOff(p.fetchFailures))
}

// indexOwners rebuilds the owners and the size of the cluster. An address that several Nodes have gets no owner.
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
