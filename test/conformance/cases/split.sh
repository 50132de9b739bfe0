#!/usr/bin/env bash
# Puts a canary Deployment beside a stable one, and checks its share of the connections as it scales.
set -euo pipefail
. cases/lib.sh

connections=600

# deploy NAME REPLICAS
deploy() {
	kubectl apply --filename - <<-EOF
		apiVersion: apps/v1
		kind: Deployment
		metadata: {name: $1}
		spec:
		  replicas: $2
		  selector: {matchLabels: {app: shop, track: $1}}
		  template:
		    metadata: {labels: {app: shop, track: $1}}
		    spec:
		      terminationGracePeriodSeconds: 1
		      containers: [{name: web, image: "registry.k8s.io/e2e-test-images/agnhost:2.56", args: [netexec]}]
	EOF
	kubectl rollout status "deployment/$1" --timeout 5m
}

explains() { [[ $(system exec daemonset/kube-proxy -- nftproxy explain default/shop) == *"$1"* ]]; }

# want_canary LEAST MOST counts the connections from each node that the canary answers.
want_canary() {
	local answers got
	answers=$(for n in 1 2; do
		nsenter --net="/run/netns/n$n" curl --silent --show-error --fail --max-time 5 --header 'Connection: close' \
			--write-out '\n' "10.96.0.81/hostname?[1-$((connections / 2))]"
	done)
	(($(grep -c '^shop-' <<<"$answers") == connections)) || die "connections failed"
	got=$(grep -c '^shop-canary-' <<<"$answers" || true)
	log "the canary answered $got of $connections connections"
	(($1 <= got && got <= $2)) || die "that is not from $1 to $2"
}

swap_in
deploy shop 2
deploy shop-canary 1
kubectl create service clusterip shop --clusterip 10.96.0.81 --tcp 80:8080
kubectl annotate service shop nftproxy/split=shop-canary-=10
await explains '10% to shop-canary-* (1 endpoint), 90% to the others (2 endpoints)'
want_canary 25 95 # five standard deviations around 60

deploy shop-canary 3
await explains '10% to shop-canary-* (3 endpoints)'
want_canary 25 95

deploy shop-canary 0
await explains '100% to the others'
want_canary 0 0
