// Package deadnodes sets aside the endpoints of a node that has died, long before the control plane notices.
//
// A firewall or a NetworkPolicy is as silent as a dead machine. So one rule governs all that follows:
// silence proves death only of what is known to answer when alive.
//
// Each node that has endpoints is in one of four states:
//
//	unknown   Its silence means nothing, and it is left to the control plane. A roll call probes it
//	          and a few of its pods. If the node answers, it goes to known (rollcall.go).
//	known     The rules sample new connections (samples.go). One that waits for an endpoint of
//	          this node sends it to checking (triage.go), and so do deaths in its zone (zone.go).
//	checking  It and its pods are probed, while the rules note replies to any client (check.go).
//	          It goes to dead if nothing is heard, other nodes still answer (verdict.go), and one of
//	          its pods used to answer (proof.go). If only its pods are heard, it goes to unknown.
//	          Otherwise it goes back to known.
//	dead      New connections avoid it, and it is probed twice a second. It goes to unknown at
//	          the first sign of life, or if the control plane never confirms the death (outage.go).
//
// A pause, a sudden long delay, and a change that closes a node and its pods to all who happen to ask,
// cannot be told from a death. So being dead must cost a live node's clients nothing. New connections
// lose nothing by going elsewhere. A UDP session or a sticky client does, so those leave an endpoint
// only after 5 s of silence, and only once one of them has been left waiting by that endpoint.
//
// The ledger holds these states and makes every decision. It does no I/O, and is told the time.
// The [Worker] does the I/O, in five tasks and a goroutine for each call and check, and holds one lock
// while it uses the ledger. Two of the tasks keep the ledger's facts fresh: which nodes have
// endpoints (census.go), and what their addresses are (directory.go).
package deadnodes
