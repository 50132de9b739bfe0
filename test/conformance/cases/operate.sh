#!/usr/bin/env bash
# Uses the chart and the kubectl plugin as docs/deploying.md and docs/troubleshooting.md say.
# nodes: 3
set -euo pipefail
. cases/lib.sh

# plugin STATUS GROUPS ARGUMENT... runs the plugin, and expects its exit status and its groups, as in "n1, n3 | n2".
plugin() {
	local status=0 groups
	log "kubectl nftproxy ${*:3}"
	kubectl nftproxy "${@:3}" >"$OUT/answer" || status=$?
	cat "$OUT/answer"
	groups=$(sed -nE 's/^== [0-9]+ nodes?: ([^(]*[^( ]).*/\1/p' "$OUT/answer" | paste -s -d '|')
	[[ $status == "$1" && ${groups//|/ | } == "$2" ]] || die "got status $status and groups $groups, want $1 and $2"
}

# last_says PATTERN expects it in the last group of the last answer.
last_says() {
	tac "$OUT/answer" | sed '/^== /,$d' | grep -E "$1" >/dev/null || die "the last group does not say $1"
}

# runs SELECTOR NODES succeeds if exactly these nodes have such a pod.
runs() { [[ $(system get pods --selector "$1" --sort-by .spec.nodeName -o 'jsonpath={..spec.nodeName}') == "$2" ]]; }

chart() {
	helm "$1" nftproxy deploy/chart --namespace kube-system "${@:2}"
	system rollout status daemonset/nftproxy --timeout 5m
}

preflight() {
	plugin 0 'n1, n2, n3' preflight --image "$IMAGE"
	last_says 'judged by the given configuration and objects'

	on_node 2 sysctl -qw net.ipv6.conf.all.forwarding=0
	plugin 2 'n1, n3 | n2' preflight --image "$IMAGE"
	last_says 'FAIL +forwarding'
	on_node 2 sysctl -qw net.ipv6.conf.all.forwarding=1

	plugin 1 n1 preflight --image localhost/absent:1 --node n1
	last_says 'ErrImagePull|ImagePullBackOff'
	runs app.kubernetes.io/name=nftproxy-preflight '' || die "preflight left a pod"
}

trial() {
	{
		echo config:
		system get configmap kube-proxy -o 'jsonpath={.data.config\.conf}' | sed 's/^/  /'
	} >"$OUT/values.yaml"
	chart install --values "$OUT/values.yaml" --set "image.repository=${IMAGE%:*}" --set-string "image.tag=${IMAGE##*:}" \
		--set apiServer.host=192.168.77.1 --set maxUnavailable=100%
	system patch daemonset kube-proxy --patch-file deploy/kube-proxy-patch.yaml
	kubectl label node n1 nftproxy/enabled=true
	await runs k8s-app=kube-proxy 'n2 n3'
	system rollout status daemonset/kube-proxy --timeout 5m
	system rollout status daemonset/nftproxy --timeout 5m
	follows_change 2
	plugin 0 'n2, n3 | n1' status
	last_says '^READY'
}

everywhere() {
	helm upgrade nftproxy deploy/chart --namespace kube-system --reuse-values --set trial=false
	system delete daemonset kube-proxy
	system rollout status daemonset/nftproxy --timeout 5m
	follows_change 3
	plugin 0 'n1, n2, n3' status
}

unprivileged() {
	chart upgrade --reuse-values --set privileged=false
	[[ $(system get pods --selector app.kubernetes.io/name=nftproxy \
		-o 'jsonpath={.items[*].spec.containers[*].securityContext.privileged}') == '' ]] || die "a proxy is privileged"
	follows_change 1
	plugin 0 'n1, n2, n3' doctor
}

uninstall() {
	helm uninstall nftproxy --namespace kube-system --wait
	await runs app.kubernetes.io/name=nftproxy ''
	[[ -z $(system get serviceaccounts,configmaps,daemonsets,clusterrolebindings \
		--selector app.kubernetes.io/name=nftproxy -o name) ]] || die "the chart left objects"
	answers "${clients[-1]}" 10.96.0.81 "$(pod_on 1 app=web .metadata.name)" || die "the rules stopped serving"
}

swapped() {
	kubectl set image --local -f "$OUT/kube-proxy.yaml" "kube-proxy=$IMAGE" -o yaml | kubectl create -f -
	system rollout status daemonset/kube-proxy --timeout 5m
	follows_change 2
	await kubectl nftproxy status
	plugin 0 'n1, n2, n3' explain default/web --probe
	plugin 0 'n1, n2, n3' flows
	plugin 1 'n1, n2, n3' preflight --image "$IMAGE"
	last_says 'nftproxy runs here already'
}

broken_node() {
	local client
	on_node 2 nft 'add table inet guard; add chain inet guard forward { type filter hook forward priority 0; };' \
		'add rule inet guard forward ip saddr 10.244.2.0/24 tcp dport 8080 drop'
	# It outlasts the trace, however long that takes to start.
	nsenter --net="$(pod_netns 2 app=web)" timeout 5m sh -c 'while :; do curl -s -m 0.3 10.96.0.80; sleep 0.1; done' \
		>/dev/null &
	client=$!
	plugin 2 n2 trace default/web --pod "$(pod_on 2 app=web .metadata.name)" --for 3s
	last_says 'guard'
	kill $client
	on_node 2 nft delete table inet guard

	on_node 2 ip route add unreachable "$(pod_on 1 app=web .status.podIP)"
	plugin 0 'n1, n3 | n2' explain default/web --probe
	last_says 'this node has no route'
}

unreachable_node() {
	kill -STOP "$(kubelet_pid 3)"
	plugin 2 'n1, n2 | n3' status --timeout 10s
	last_says 'NO ANSWER +timed out after 10s'
	kill -CONT "$(kubelet_pid 3)"
}

start_web
system get daemonset kube-proxy -o yaml >"$OUT/kube-proxy.yaml"
for step in preflight trial everywhere unprivileged uninstall swapped broken_node unreachable_node; do
	log "$step"
	$step
done
