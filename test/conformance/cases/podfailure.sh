#!/usr/bin/env bash
# Restarts a Deployment that has no preStop hook, and then kills one of its pods, under traffic: first with kube-proxy and
# then with the image under test. With that, only a connection that a pod has accepted may fail.
set -euo pipefail
. cases/lib.sh

# during COMMAND... opens 100 connections a second from a pod on n1 while a command runs, and for 3 s more.
# It prints how many it made, how many no pod accepted, and how many broke later.
during() {
	{ sleep 1 && "$@" >&2 && sleep 3; } | nsenter --net="${clients[0]}" steady 10.96.0.82:80
}

restart() {
	kubectl rollout restart deployment/shop
	kubectl rollout status deployment/shop --timeout 5m
}

crash() {
	local node container
	read -r node container < <(kubectl get pods --selector app=shop \
		-o 'jsonpath={.items[0].spec.nodeName} {.items[0].status.containerStatuses[0].containerID}{"\n"}')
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
	          command: [/graceful]
	          volumeMounts: [{name: server, mountPath: /graceful, readOnly: true}]
	          readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}
	      volumes: [{name: server, hostPath: {path: $STAGE/bin/graceful, type: File}}]
END
kubectl create service clusterip shop --clusterip 10.96.0.82 --tcp 80:8080
measure kube-proxy
swap_in
follows_change 2
measure "the image under test"
((unaccepted == 0)) || die "a failing pod cost connections that it had not accepted"
