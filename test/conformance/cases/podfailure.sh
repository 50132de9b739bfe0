#!/usr/bin/env bash
# Restarts a Deployment that has no preStop hook, and then kills one of its pods, under traffic: first with kube-proxy and
# then with the image under test. With that, only a connection that a pod has accepted may fail.
set -euo pipefail
. cases/lib.sh

# during COMMAND... opens about 100 connections a second from a pod on n1 while a command runs, and for 3 s more.
# It prints how many it made, how many no pod accepted, and how many broke later.
during() {
	{ "$@" >&2 && sleep 3; } &
	local change=$!
	for _ in $(seq 20000); do
		kill -0 $change 2>/dev/null || break
		nsenter --net="${clients[0]}" curl --silent --output /dev/null --max-time 5 \
			--write-out '%{exitcode} %{num_connects}\n' 10.96.0.82/hostname &
		sleep 0.01
	done | awk '$1 != 0 {failed[$2 > 0]++} END {print NR, failed[0] + 0, failed[1] + 0}'
	wait $change
}

restart() {
	kubectl rollout restart deployment/shop
	kubectl rollout status deployment/shop --timeout 5m
}

crash() {
	local node container
	read -r node container < <(kubectl get pods --selector app=shop \
		-o 'jsonpath={.items[0].spec.nodeName} {.items[0].status.containerStatuses[0].containerID}{"\n"}')
	sleep 1 # for the traffic to start
	on_node "${node#n}" ctr -n k8s.io tasks kill --signal KILL "${container#*://}"
}

has_three_pods() { [[ $(kubectl get pods --selector app=shop --no-headers | awk '$2 == "1/1" {ready++} END {print ready, NR}') == '3 3' ]]; }

# measure PROXY sets "unaccepted" to the number of connections that no pod accepted.
measure() {
	local change figures made refused broken
	unaccepted=0
	for change in restart crash; do
		await has_three_pods
		figures=$(during $change)
		read -r made refused broken <<<"$figures"
		log "$1, $change: of $made connections, no pod accepted $refused, and $broken broke later"
		unaccepted=$((unaccepted + refused))
	done
}

start_web
kubectl apply -f - <<-END
	apiVersion: apps/v1
	kind: Deployment
	metadata: {name: shop}
	spec:
	  replicas: 3
	  selector: {matchLabels: {app: shop}}
	  template:
	    metadata: {labels: {app: shop}}
	    spec:
	      containers:
	        - name: shop
	          image: registry.k8s.io/e2e-test-images/agnhost:2.56
	          args: [netexec]
	          readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}
END
kubectl create service clusterip shop --clusterip 10.96.0.82 --tcp 80:8080
measure kube-proxy
swap_in
follows_change 2
measure "the image under test"
((unaccepted == 0)) || die "a failing pod cost connections that it had not accepted"
