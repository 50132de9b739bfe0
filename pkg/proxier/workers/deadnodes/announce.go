package deadnodes

import (
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"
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
	for _, node := range w.aside {
		list = append(list, w.dead[node])
	}
	return list
}

// conclude records a finding, and acts on what that changes. The reason is for
// a finding that sets the node aside, or ends that.
func (w *Worker) conclude(node string, f finding, roundTrip time.Duration, reason string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	now := time.Now()
	w.ledger.record(node, f, roundTrip)
	delete(w.dead, node)
	if f == dead {
		w.dead[node] = DeadNode{Node: node, Since: now, Evidence: reason}
	}
	w.publish(now, node, reason)
}

// publish acts on any change to the nodes that are set aside. The reason is
// for node, if that is back in use. The caller holds the lock.
func (w *Worker) publish(now time.Time, node, reason string) {
	before := w.aside
	w.aside = w.ledger.aside(now)
	if slices.Equal(before, w.aside) {
		return
	}
	w.SetDeadNodes(w.aside)
	for _, name := range w.aside {
		if !slices.Contains(before, name) {
			w.announceAside(w.dead[name])
		}
	}
	for _, name := range before {
		switch {
		case slices.Contains(w.aside, name):
		case name == node:
			w.announceBack(name, reason)
		default:
			w.announceBack(name, "most nodes look dead, so the fault is likely here")
		}
	}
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
