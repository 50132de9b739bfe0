// Package deadnodes stops new connections from going to a node that has died, long before the control plane notices.
// Such a node is said to be set aside.
//
// The only sign of a death is silence, but a firewall or a NetworkPolicy is silent too. So one rule governs the whole
// package: silence counts only against a node, or a pod, that is known to answer when it is alive.
//
// There are two kinds of probing. A roll call, or call, is routine: it learns where a node and a few of its pods
// answer. A check follows a suspicion, and decides whether the node is dead.
//
// Each node that has endpoints is a [peer], whose fields known, checking and isDead put it in one of four states:
//
//	unknown   The node has not answered a probe, so it is never set aside. Once it answers a call
//	          (rollcall.go), it goes to known.
//	known     The rules sample new connections (samples.go). If an endpoint of the node leaves one unanswered,
//	          the node goes to checking (triage.go). It also does if several nodes of its zone are dead (zone.go).
//	checking  A check probes the node and its pods, while the rules note their replies to any client (check.go).
//	          It also probes a few other nodes, the witnesses, to show that this node's own network works.
//	          The node goes to dead if nothing is heard from it, most witnesses answer (verdict.go), and one of
//	          its pods used to answer (proof.go). It goes to unknown if it is heard, but not where it used to
//	          answer. Otherwise it goes back to known.
//	dead      The node is set aside, and probed twice a second. It goes to unknown at the first sign of life,
//	          or if the control plane does not confirm the death in time (outage.go).
//
// For example, node2 answers a ping when the daemon starts, and so does its pod 10.244.2.7. Later node2 loses power.
//
//	0 s    A client's SYN is translated to 10.244.2.7, and the rules sample the connection.
//	0.2 s  Its conntrack entry has seen no reply, so a check of node2 begins.
//	1.5 s  Neither node2 nor its pods have answered, but the witnesses have. The proxier is told of the outage, and
//	       takes node2's endpoints out of the pools. The client's next SYN goes to another pod.
//	5.5 s  UDP sessions and clients with session affinity that wait for 10.244.2.7 are moved too.
//	50 s   The control plane marks node2's pods unready. The node has no endpoints left, and its outage ends.
//
// Some live nodes cannot be told from dead ones: a node that pauses for a live migration, for instance. So setting
// a node aside by mistake must cost its clients nothing. A new connection loses nothing by going to another pod,
// but a UDP session or a client with affinity may lose its state. That is why those move later, and only from an
// endpoint that has left one of them waiting.
//
// The [ledger] holds the states and makes every decision. It does no I/O, and is told the time. The [Worker] does
// the I/O, and holds one lock while it uses the ledger. It runs five tasks, each in a goroutine of its own:
//
//	census     walks all EndpointSlices, to find which nodes have endpoints and which pods to probe (census.go)
//	directory  fetches the nodes' addresses and zones from the API server (directory.go)
//	rollCall   starts a goroutine for each call that is due
//	sampler    looks up the sampled connections in conntrack, and passes the unanswered ones to triage
//	triage     finds their nodes, and starts a goroutine for each check, which stays until any outage is over
package deadnodes
