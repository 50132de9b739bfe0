// Package daemon starts the parts of a running proxy and connects them. It also hands the node over: from kube-proxy,
// back to kube-proxy, and to a newer nftproxy.
//
// Only one proxy at a time may keep a node's Service rules and hold its health and metrics ports. No hand-over
// removes the old proxy's rules before the new one's are in, so Services work throughout.
//
// # States
//
// A [process] runs one [daemon] after another. Each daemon is built anew, waits, and then serves, so serving always
// starts as it does after a restart.
//
//	         gets the lock              no kube-proxy runs
//	locking ───────────────▶ waiting ───────────────────────▶ serving
//	   ▲                        ▲        kube-proxy starts      │ │
//	   │                        └───────────────────────────────┘ │
//	   └──────────────────── handing over ◀───────────────────────┘
//	    the newer one ends                 a newer nftproxy asks
//
// The lock is [instance.Lock], which one nftproxy in a network namespace holds. A daemon lists and watches objects
// from its start, so that it can serve at once. It answers queries once it has the lock. It adds rules and binds
// ports only while it serves.
//
// One goroutine, [process.run], moves between the states. Another goroutine asks for a move by cancelling the
// daemon's context, with [errGiveWay], a [successor] or [errGaveUp] as the cause.
//
// # Taking the node from kube-proxy
//
// kube-proxy is in another pod, so we cannot see its process. We recognise it by its health and metrics servers.
//
//  1. While kube-proxy runs, the daemon waits (wait.go), and removes any rules of ours once kube-proxy's are in
//     (withdraw.go).
//  2. If no kube-proxy runs, or once it has been gone for [restartGrace], the daemon binds the ports and loads its
//     rules. kube-proxy's last rules serve until then.
//  3. After the first sync, [daemon.takeOver] removes what kube-proxy has left in the kernel. Package migrate gives the
//     order of that.
//
// # Giving way to kube-proxy
//
// kube-proxy does not wait for us. One that starts second cannot bind the ports, but it writes its rules, so we watch
// for those (yield.go).
//
//   - If kube-proxy is in iptables or ipvs mode, we see its footprint: the chains that only it makes. Those also appear
//     when someone restores a saved ruleset. To tell the two apart, [daemon.offerPort] frees the metrics port, and
//     gives way if kube-proxy binds it. Meanwhile the firewall worker puts back our gate (see [model.Tag]), in case no
//     kube-proxy runs. If one does, both proxies' rules are current, and either may serve.
//   - If it is in nftables mode, it writes to the table kube-proxy, where our next repair would delete its rules. So
//     [daemon.notice] gives way at once.
//
// To give way, the daemon stops and frees its ports. The process keeps the lock, and its next daemon waits as
// described above. If no kube-proxy shows up within [bindWait], that daemon serves.
//
// # Passing the node to a newer nftproxy
//
// In a rolling update with maxSurge, the new pod starts beside the old one. The DaemonSet controller deletes the old
// pod once the new one is ready, so the new process must take over while the old one still runs. They talk over the
// control socket (upgrade.go):
//
//	new (the successor)                   old (the predecessor)
//	lists all objects                     serves
//	asks to succeed         ─────────▶    stops writing rules, but still answers at its ports
//	                        ◀─────────    sends its listening sockets, and frees the lock
//	takes the lock, loads its rules
//	answers at the ports
//	says that it is done    ─────────▶    stops answering, and waits for the lock
//
// A new process that cannot list never asks. One whose first sync fails exits, and the old one serves again, with its
// ports open throughout. Either way the new pod does not become ready, and the update halts.
//
// The controller also deletes an old pod that is not ready, even if the new one is broken. So the old process goes on
// reporting ready after it has stopped serving: see [process.standingBy], and podsShouldBeOnNode in
// https://github.com/kubernetes/kubernetes/blob/master/pkg/controller/daemon/daemon_controller.go
package daemon
