#!/usr/bin/env bash
# Swaps kube-proxy for the image under test and rolls back, as docs/migrating.md says. No request may fail.
set -euo pipefail
. cases/lib.sh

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
