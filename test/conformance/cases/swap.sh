#!/usr/bin/env bash
# Swaps kube-proxy for the image under test and rolls back, as docs/migrating.md says. No request may fail.
set -euo pipefail
. cases/lib.sh

# under_traffic COMMAND... runs a command while a pod on each node, each node itself and an outside client make requests.
under_traffic() {
	local probes=() netns pid status=0
	log "$*"
	for netns in "${clients[@]}"; do
		nsenter --net="$netns" probe 10.96.0.80:80 '[fd00:96::80]:80' &
		probes+=($!)
	done
	probe 192.168.77.11:30080 '[fd00:77::12]:30080' &
	probes+=($!)
	sleep 2 # for the held connections to be older than the change
	"$@"
	sleep 10 # for what a proxy does after its first sync
	kill "${probes[@]}"
	for pid in "${probes[@]}"; do
		wait "$pid" || status=1
	done
	((status == 0)) || die "$* lost requests"
}

swap() {
	swap_in
	follows_change 2
}

roll_back() {
	system rollout undo daemonset/kube-proxy
	system rollout status daemonset/kube-proxy --timeout 5m
	follows_change 1
}

start_web
under_traffic swap
system exec daemonset/kube-proxy -- nftproxy doctor
system exec daemonset/kube-proxy -- nftproxy status
system exec daemonset/kube-proxy -- nftproxy explain default/web
under_traffic roll_back
