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

habits() {
	local offered
	plugin 0 'n1, n2, n3' explain svc/kubernetes:https
	plugin 2 'n1, n2, n3' explain web:80 -n kube-public
	last_says '^UNKNOWN +kube-public/web:80'
	ln -s "$(command -v kubectl-nftproxy)" "$OUT/kubectl_complete-nftproxy"
	offered=$(PATH=$OUT:$PATH kubectl __complete nftproxy explain svc/w)
	rm "$OUT/kubectl_complete-nftproxy"
	[[ $offered == svc/web$'\n':* ]] || die "svc/w is completed as $offered"

	kubectl create -f - <<<'{"apiVersion": "v1", "kind": "Node",
		"metadata": {"name": "fargate", "labels": {"eks.amazonaws.com/compute-type": "fargate"}}}'
	plugin 0 'fargate | n1, n2, n3' status
	kubectl delete node fargate
}

# mistakes has the real controller write the slices of a mistyped selector, and of a port that one of two pods lacks.
mistakes() {
	local old developer=(--as system:serviceaccount:default:developer)
	old=$(pod_on 1 app=web .metadata.name)
	kubectl label pod "$old" half=yes
	kubectl apply -f cases/mistakes.yaml
	kubectl wait --for condition=Ready pod/named --timeout 5m
	await kubectl nftproxy explain half
	plugin 0 'n1, n2, n3' explain half
	grep -q "leaves out 1 ready endpoint, whose EndpointSlice lacks it: $old" "$OUT/answer" || die "the nodes do not name $old"
	last_says "targetPort http of port 80/TCP is not declared by 1 of 2 pods \($old\)"
	plugin 2 'n1, n2, n3' explain typo
	last_says 'spec.selector app=wbe matches no pod .* the nearest labels are app=web'
	await kubectl nftproxy explain closed
	plugin 2 'n1, n2, n3' explain closed --probe
	last_says 'targetPort 9999 of port 80/TCP is not declared by .* which declare http 8080/TCP'

	plugin 2 '' explain typo "${developer[@]}"
	last_says 'the nearest labels are app=web'
	await sh -c 'kubectl get events | grep InvalidAnnotation'
	plugin 0 '' explain 10.96.0.82:80 "${developer[@]}"
	last_says '^80/TCP .* named +n[0-9] +yes'
	last_says 'Warning +InvalidAnnotation'
	last_says '^not checked +the nodes'
	kubectl delete -f cases/mistakes.yaml --wait=false
}

# keep_connecting N ADDRESS starts a client in node N's pod. It outlasts a trace, however long that takes to start.
keep_connecting() {
	nsenter --net="$(pod_netns "$1" app=web)" timeout 5m sh -c "while :; do curl -s -m 0.3 $2; sleep 0.1; done" >/dev/null &
	client=$!
}

broken_node() {
	local client
	on_node 2 nft 'add table inet guard; add chain inet guard forward { type filter hook forward priority 0; };' \
		'add rule inet guard forward ip saddr 10.244.2.0/24 tcp dport 8080 drop'
	keep_connecting 2 10.96.0.80
	plugin 2 n2 trace default/web --pod "$(pod_on 2 app=web .metadata.name)" --for 3s
	last_says 'guard'
	kill "$client"

	# The Service "moving" leads from node 1 to the pod on node 2.
	on_node 2 nft 'add rule inet guard forward tcp dport 8080 reject'
	keep_connecting 1 10.96.0.81
	plugin 2 n1 trace moving --pod "pod/$(pod_on 1 app=web .metadata.name)" --for 2s
	last_says 'on n2: rejected by nftables table inet guard'
	kill "$client"
	on_node 2 nft delete table inet guard

	on_node 2 ip route add unreachable "$(pod_on 1 app=web .status.podIP)"
	plugin 0 'n1, n3 | n2' explain default/web --probe
	last_says 'this node has no route'
}

unreachable_node() {
	kill -STOP "$(kubelet_pid 3)"
	plugin 2 'n1, n2 | n3' status
	last_says 'NO ANSWER +its kubelet did not run a command within 4s'
	plugin 1 n3 status --node n3 --timeout 1s
	last_says 'NO ANSWER +timed out after 1s'
	kill -CONT "$(kubelet_pid 3)"
}

start_web
system get daemonset kube-proxy -o yaml >"$OUT/kube-proxy.yaml"
for step in preflight trial everywhere unprivileged uninstall swapped habits mistakes broken_node unreachable_node; do
	log "$step"
	$step
done
