# shellcheck shell=bash
# What the cases, and the cluster's own scripts, share.

log() { echo "$(date +%T) $*" >&2; }

die() {
	log "$*"
	exit 1
}

# await COMMAND... repeats a command until it succeeds. After five minutes it fails, with the last output.
await() {
	local deadline=$((SECONDS + 300)) output
	until output=$("$@" 2>&1); do
		((SECONDS < deadline)) || die "timed out on $*: $output"
		sleep 0.5
	done
}

system() { kubectl --namespace kube-system "$@"; }

# swap_in puts the image under test into kubeadm's kube-proxy DaemonSet.
swap_in() {
	system set image daemonset/kube-proxy "kube-proxy=$IMAGE"
	system rollout status daemonset/kube-proxy --timeout 5m
}

# kubelet_pid N
kubelet_pid() { cat "/run/cluster/n$1.pid"; }

# on_node N COMMAND... runs one of the machine's programs with a node's network, files and name.
on_node() { nsenter --target "$(kubelet_pid "$1")" --net --mount --uts "${@:2}"; }

# pod_on N SELECTOR FIELD prints a field, such as .status.podIP, of a node's pod in the namespace default.
pod_on() { kubectl get pods --selector "$2" --field-selector "spec.nodeName=n$1" -o "jsonpath={.items[0]$3}"; }

# pod_netns N SELECTOR prints the path of that pod's network namespace, for nsenter --net.
pod_netns() {
	local address netns
	address=$(pod_on "$1" "$2" .status.podIP)
	for netns in "/proc/$(kubelet_pid "$1")/root/run/netns"/*; do
		if [[ $(nsenter --net="$netns" ip address show to "$address") ]]; then
			echo "$netns"
			return
		fi
	done
	die "no pod on n$1 has the address $address"
}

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

# start_web starts web.yaml, and sets "clients" to the networks of its pods and of the nodes.
start_web() {
	local n netns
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
}

# under_traffic COMMAND... runs a command while a pod on each node, each node itself and an outside client make requests.
# The outside client also probes the URLs in $HEALTH.
under_traffic() {
	local probes=() netns pid status=0
	log "$*"
	for netns in "${clients[@]}"; do
		nsenter --net="$netns" probe 10.96.0.80:80 '[fd00:96::80]:80' &
		probes+=($!)
	done
	# shellcheck disable=SC2086 # a list
	probe 192.168.77.11:30080 '[fd00:77::12]:30080' ${HEALTH:-} &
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

# specs PATTERN runs the upstream specs that match, or those that match FOCUS.
specs() {
	local status=0 skip=(
		# Kubernetes 1.37 changed what this label means, in kube-proxy and in the spec. nftproxy follows 1.37.
		--skip 'should implement service.kubernetes.io/headless'
		# These need SCTP sockets, SSH to the nodes, the internet, a cloud controller, iperf, or a policy engine.
		--skip 'SCTPConnectivity|Disruptive|Internet|cleanup finalizer|Performance|Netpol|NetworkPolicy'
	)
	ginkgo --procs "$PROCS" --timeout 110m --no-color --silence-skips -v --fail-on-empty \
		--focus "${FOCUS:-$1}" "${skip[@]}" --output-dir "$OUT" --json-report report.json "$(realpath bin/e2e.test)" -- \
		--kubeconfig "$KUBECONFIG" --provider skeleton --num-nodes "$NODES" --kubectl-path "$STAGE/bin/kubectl" \
		&>"$OUT/e2e.log" || status=$?
	grep -A 5 '^  \[FAILED\]' "$OUT/e2e.log" || true
	sed -nE '/^(Summarizing|Ran [0-9])/,$p' "$OUT/e2e.log"

	# A restarted proxy catches up before most specs notice.
	if system get pods --selector k8s-app=kube-proxy -o 'jsonpath={..restartCount}' | grep -q '[1-9]'; then
		die "a proxy restarted"
	fi
	return $status
}
