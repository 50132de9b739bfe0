#!/usr/bin/env bash
# Swaps kube-proxy for the image under test and rolls back, as docs/migrating.md says. No request may fail.
set -euo pipefail
. cases/lib.sh

# answers NETNS URL POD
answers() { [[ $(nsenter --net="$1" curl --silent --show-error --max-time 2 "$2/hostname") == "$3" ]]; }

# follows_change N moves the Service "moving" to the pod on node N, and waits until every node sends its traffic there.
# Rules that the last proxy left would still send it to the old pod.
follows_change() {
	local pod netns
	pod=$(pod_on "$1" app=web .metadata.name)
	kubectl apply -f - <<-END
		apiVersion: v1
		kind: Service
		metadata: {name: moving}
		spec: {clusterIP: 10.96.0.81, ports: [{port: 80}]}
		---
		apiVersion: discovery.k8s.io/v1
		kind: EndpointSlice
		metadata: {name: moving, labels: {kubernetes.io/service-name: moving}}
		addressType: IPv4
		ports: [{port: 8080}]
		endpoints: [{addresses: [$(pod_on "$1" app=web .status.podIP)], nodeName: n$1}]
	END
	for netns in "${clients[@]}"; do
		await answers "$netns" 10.96.0.81 "$pod"
	done
}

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

kubectl apply -f cases/web.yaml
kubectl rollout status daemonset/web --timeout 5m
clients=()
for n in $(seq "$NODES"); do
	clients+=("$(pod_netns "$n" app=web)" "/run/netns/n$n")
done
follows_change 1
for netns in "${clients[@]}"; do
	await answers "$netns" '[fd00:96::80]' "$(pod_on 1 app=web .metadata.name)"
done

under_traffic swap
system exec daemonset/kube-proxy -- nftproxy doctor
system exec daemonset/kube-proxy -- nftproxy status
system exec daemonset/kube-proxy -- nftproxy explain default/web
under_traffic roll_back
