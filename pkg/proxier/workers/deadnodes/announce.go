package deadnodes

import (
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// The reasons of the events on a Node.
const (
	ReasonSetAside  = "NodeSetAside"
	ReasonBackInUse = "NodeBackInUse"
)

// DeadNode says why a node is set aside.
type DeadNode struct {
	Node     string    `json:"node"`
	Since    time.Time `json:"since"`
	Evidence string    `json:"evidence"`
}

// DeadNodes lists the nodes that are set aside, by name.
func (w *Worker) DeadNodes() (list []DeadNode) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(w.aside)) {
		list = append(list, w.aside[name].verdict)
	}
	return list
}

// publish tells the proxier, the log, the metrics and the API server of any change to the nodes that are
// set aside. The caller holds the lock.
func (w *Worker) publish() {
	before := w.aside
	aside, known := w.ledger.aside()
	w.aside = aside
	w.Metrics.NodesKnown.Set(float64(known))
	if outages := w.ledger.outagesOf(aside); !reflect.DeepEqual(outages, w.outages) {
		w.outages = outages
		w.SetOutages(outages)
	}
	for name, p := range aside {
		if before[name] == nil {
			w.announceAside(p.verdict)
		}
	}
	for name, p := range before {
		switch {
		case aside[name] != nil:
		case w.ledger.current(p) && p.isDead:
			w.announceBack(name, "most nodes look dead, so the fault is likely here")
		default:
			w.announceBack(name, p.reason)
		}
	}
}

// outagesOf puts the nodes that are set aside in the form that the proxier takes.
func (l *ledger) outagesOf(aside map[string]*peer) *model.Outages {
	if len(aside) == 0 {
		return nil
	}
	o := &model.Outages{
		ByName: map[string]model.Outage{}, ByAddress: map[netip.Addr]model.Outage{}, Abandoned: map[netip.Addr]bool{},
	}
	for name, p := range aside {
		o.ByName[name] = model.ShortOutage
		maps.Copy(o.Abandoned, p.abandoned)
		for _, addr := range p.addresses {
			if l.owners[addr] == name {
				o.ByAddress[addr] = model.ShortOutage
			}
		}
	}
	return o
}

func (w *Worker) announceAside(v DeadNode) {
	w.Metrics.SetNodeAside(v.Node, true)
	klog.InfoS("Setting aside a node that seems dead", "node", v.Node, "evidence", v.Evidence)
	w.Event(v.Node, v1.EventTypeWarning, ReasonSetAside,
		fmt.Sprintf("Node %s sends no new connections to this node's endpoints: %s", w.Self(), v.Evidence))
}

func (w *Worker) announceBack(node, reason string) {
	w.Metrics.SetNodeAside(node, false)
	klog.InfoS("A node is back in use", "node", node, "reason", reason)
	w.Event(node, v1.EventTypeNormal, ReasonBackInUse,
		fmt.Sprintf("Node %s uses this node's endpoints again: %s", w.Self(), reason))
}
