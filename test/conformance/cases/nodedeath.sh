#!/usr/bin/env bash
# Cuts one node of three off under traffic, first with kube-proxy and then with the image under test, which may fail
# no connection.
# nodes: 3
set -euo pipefail
. cases/lib.sh

connections=600

# connect opens about 100 connections a second from a pod on n1, each of which waits 5 s, and prints how many failed.
connect() {
	for _ in $(seq $connections); do
		nsenter --net="${clients[0]}" curl --silent --output /dev/null --max-time 5 10.96.0.80/hostname || echo failed &
		sleep 0.01
	done | wc -l
}

is_set_aside() { [[ $(nsenter --net=/run/netns/n1 curl --silent 127.0.0.1:10249/metrics) == *'set_aside{peer="n3"}'* ]]; }

# logged_after TEXT SINCE prints the seconds from SINCE until n1's proxy logged TEXT.
logged_after() {
	local pod line
	pod=$(system get pods --selector k8s-app=kube-proxy --field-selector spec.nodeName=n1 -o name)
	line=$(system logs --timestamps "$pod" | grep -m 1 "$1") || die "n1 never logged: $1"
	awk -v at="$(date -d "${line%% *}" +%s.%N)" -v since="$2" 'BEGIN { printf "%.1f", at - since }'
}

in_use() { answers "${clients[0]}" 10.96.0.80 "$(pod_on 3 app=web .metadata.name)"; }

has_event() { [[ $(kubectl get events --field-selector "involvedObject.name=n3,reason=$1" -o name) ]]; }

start_web
await in_use
ip link set n3 nomaster
log "before the swap, $(connect) of $connections connections failed"
ip link set n3 master lan

swap_in
follows_change 2
await in_use
cut=$EPOCHREALTIME
ip link set n3 nomaster
failed=$(connect)
log "after the swap, $failed of $connections connections failed"
is_set_aside || die "n3 is not set aside"
back=$EPOCHREALTIME
ip link set n3 master lan
await in_use

log "n3 was set aside after $(logged_after 'Setting aside' "$cut") s, and back in use after $(logged_after 'back in use' "$back") s"
await has_event NodeSetAside
((failed == 0)) || die "the dead node cost connections"
