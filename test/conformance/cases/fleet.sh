#!/usr/bin/env bash
# Runs the manual's commands as they are written: from kube-proxy through two upgrades and a broken one and
# back, by the image and then by the chart. No request may fail, and in the upgrades no health check.
# nodes: 3
set -euo pipefail
. cases/lib.sh

repository=registry.example/team/nftproxy

# manual PAGE HEADING [SED-OPTION...] runs the first block of commands under a heading, with its placeholders filled in.
manual() {
	local commands
	commands=$(awk -v heading="## $2" '$0 == heading {found = 1} inside && /^```/ {exit} inside {print} found && /^```sh/ {inside = 1}' \
		"docs/$1.md" | sed -e '' "${@:3}")
	[[ $commands ]] || die "docs/$1.md has no commands under $2"
	bash -euxc "$commands"
}

# upgrading COMMAND... is under_traffic with probes of every node's health port and of a Service's.
upgrading() {
	HEALTH=$(echo http://192.168.77.1{1,2,3}:{10256/healthz,10256/livez,31000}) under_traffic "$@"
}

# halts SELECTOR succeeds once a new pod has failed twice, beside three old ones that are ready.
halts() {
	[[ $(system get pods --selector "$1" --no-headers | awk '$2 == "1/1" {ready++} $2 == "0/1" && $4 > 0 {broken++} END {print ready, broken}') == '3 1' ]]
}

# runs_only SELECTOR IMAGE
runs_only() { [[ $(system get pods --selector "$1" -o 'jsonpath={..spec.containers[0].image}') == "$2 $2 $2" ]]; }

broken_image() {
	local config
	config=$(system get configmap kube-proxy -o 'jsonpath={.data.config\.conf}')
	set_config() {
		system patch configmap kube-proxy --patch "$(kubectl create configmap kube-proxy --from-literal "config.conf=$1" --dry-run=client -o json)"
	}
	set_config "${config/clusterCIDR: /clusterCIDR: broken}"
	manual migrating Upgrade -e s/:v2/:v4/ -e '/rollout status/d'
	await halts k8s-app=kube-proxy
	follows_change 3
	set_config "$config"
	manual migrating Upgrade -e s/:v2/:v3/
	await runs_only k8s-app=kube-proxy $repository:v3
}

by_image() {
	local original
	original=$(system get daemonset kube-proxy -o 'jsonpath={..containers[0].image}')
	under_traffic manual migrating Swap
	upgrading manual migrating Upgrade
	upgrading manual migrating Upgrade -e s/:v2/:v3/
	follows_change 2
	upgrading broken_image
	under_traffic manual migrating 'Roll back' -e "s|registry.k8s.io/kube-proxy:VERSION|$original|"
	await runs_only k8s-app=kube-proxy "$original"
	follows_change 1
}

broken_chart() {
	helm upgrade nftproxy deploy/chart -n kube-system --reuse-values --set-string image.tag=v4 --set config.clusterCIDR=broken
	await halts app.kubernetes.io/name=nftproxy
	follows_change 3
	helm rollback nftproxy -n kube-system
	await runs_only app.kubernetes.io/name=nftproxy $repository:v3
}

by_chart() {
	manual deploying Install -e s/=VERSION/=v1/ -e s/10.0.0.10/192.168.77.1/ -e 's|fd00:10:244::/56|fd00:244::/56|' \
		-e "s/mode=iptables/mode=$MODE --set config.conntrack.maxPerCore=0/"
	under_traffic manual deploying 'Try it on a few nodes' -e s/worker-1/n1/ -e '/nftproxy status/d'
	under_traffic manual deploying 'Run it everywhere'
	await runs_only app.kubernetes.io/name=nftproxy $repository:v1
	upgrading manual deploying Upgrades
	upgrading manual deploying Upgrades -e s/=v2/=v3/
	follows_change 2
	upgrading broken_chart
	under_traffic manual deploying 'Go back'
	follows_change 1
}

for n in 1 2 3; do
	on_node $n ctr -n k8s.io images tag "$IMAGE" $repository:v{1,2,3,4}
done
start_web
kubectl apply -f - <<-END
	apiVersion: v1
	kind: Service
	metadata: {name: local}
	spec: {type: LoadBalancer, externalTrafficPolicy: Local, healthCheckNodePort: 31000, selector: {app: web}, ports: [{port: 80, targetPort: 8080}]}
END
by_image
by_chart
