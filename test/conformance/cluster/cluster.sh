#!/usr/bin/env bash
# Starts a dual-stack cluster with kubeadm's kube-proxy and CoreDNS, and runs a command in it. seal.sh starts this.
set -euo pipefail
. cases/lib.sh
if [[ $$ != 1 ]] || grep -qE '^ *0 +0 ' /proc/self/uid_map; then
	die "start this with seal.sh"
fi
state=/run/cluster
export KUBECONFIG=$state/super-admin.conf
pods=10.244.0.0/16,fd00:244::/56
services=10.96.0.0/16,fd00:96::/112

mount_folders() {
	local device
	mount -t tmpfs none /run
	mkdir -p $state /run/home /run/dev/{pts,shm}
	touch $state/resolv.conf
	# A privileged pod gets every device in /dev, so leave only the harmless ones.
	for device in null zero full random urandom tty; do
		touch /run/dev/$device
		mount --bind /dev/$device /run/dev/$device
	done
	mount -t devpts -o newinstance,ptmxmode=666 none /run/dev/pts
	ln -s pts/ptmx /run/dev/ptmx
	ln -s /proc/self/fd /run/dev/fd
	mount --rbind /run/dev /dev
	mount -t sysfs -o ro none /sys
}

phase() { kubeadm init phase "$@" --config $state/kubeadm.yaml &>>"$OUT/kubeadm.log"; }

configure() {
	cat >$state/kubeadm.yaml <<-END
		apiVersion: kubeadm.k8s.io/v1beta4
		kind: InitConfiguration
		localAPIEndpoint: {advertiseAddress: 192.168.77.1}
		nodeRegistration: {name: control, criSocket: "unix:///run/none.sock"}
		---
		apiVersion: kubeadm.k8s.io/v1beta4
		kind: ClusterConfiguration
		kubernetesVersion: v$KUBERNETES
		certificatesDir: $state
		encryptionAlgorithm: ECDSA-P256
		networking: {podSubnet: "$pods", serviceSubnet: "$services"}
		---
		apiVersion: kubeproxy.config.k8s.io/v1alpha1
		kind: KubeProxyConfiguration
		mode: $MODE
		conntrack: {maxPerCore: 0} # the limit is machine-wide
	END
	phase certs all
	phase kubeconfig super-admin --kubeconfig-dir $state
}

start_control_plane() {
	etcd --data-dir /run/etcd &>"$OUT/etcd.log" &
	kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address 192.168.77.1 \
		--service-cluster-ip-range $services --authorization-mode RBAC --allow-privileged \
		--tls-cert-file $state/apiserver.crt --tls-private-key-file $state/apiserver.key --client-ca-file $state/ca.crt \
		--service-account-key-file $state/sa.pub --service-account-signing-key-file $state/sa.key \
		--service-account-issuer https://kubernetes.default.svc \
		--kubelet-preferred-address-types InternalIP --enable-priority-and-fairness=false &>"$OUT/apiserver.log" &
	await kubectl get --raw /readyz
	kube-controller-manager --kubeconfig $KUBECONFIG --leader-elect=false --secure-port 0 \
		--root-ca-file $state/ca.crt --service-account-private-key-file $state/sa.key \
		--node-monitor-grace-period 5m &>"$OUT/controller-manager.log" &
	kube-scheduler --kubeconfig $KUBECONFIG --leader-elect=false --secure-port 0 &>"$OUT/scheduler.log" &
}

start_node() {
	local n=$1
	kubectl create -f - <<-END
		apiVersion: v1
		kind: Node
		metadata: {name: n$n}
		spec: {podCIDR: 10.244.$n.0/24, podCIDRs: [10.244.$n.0/24, "fd00:244:0:$n::/64"]}
	END
	nsenter --net="/run/netns/n$n" unshare --mount --uts --ipc cluster/node.sh "$n" &
	echo $! >"$state/n$n.pid"
}

start_addons() {
	phase addon all --kubeconfig $KUBECONFIG
	# The machine may have no /lib/modules, and containerd cannot make it.
	system patch daemonset kube-proxy \
		-p '{"spec": {"template": {"spec": {"volumes": [{"name": "lib-modules", "hostPath": {"path": "/run/modules"}}]}}}}'
	# There is no upstream resolver.
	system patch configmap coredns \
		-p '{"data": {"Corefile": ".:53 {\n errors\n health\n ready\n kubernetes cluster.local in-addr.arpa ip6.arpa\n}\n"}}'
}

start() {
	local n
	mount_folders
	cluster/network.sh
	configure
	start_control_plane
	# Before the nodes, so that no pod starts from an add-on that is not yet patched.
	start_addons
	for n in $(seq "$NODES"); do
		start_node "$n"
	done
	kubectl wait --for=condition=Ready nodes --all --timeout 10m
	system rollout status daemonset/kube-proxy --timeout 10m
	system rollout status deployment/coredns --timeout 10m
}

finish() {
	local status=$? n
	set +e
	exec >&3
	for n in $(seq "$NODES"); do
		on_node "$n" cp -r /var/log/pods "$OUT/pods-n$n"
		on_node "$n" nft list ruleset &>"$OUT/ruleset-n$n.txt"
	done
	if ((status != 0)); then
		kubectl get pods --all-namespaces -o wide
		tail -n 15 "${suspects[@]}" "$OUT"/pods-n*/*proxy*/*/*.log
	fi
	exit $status
}

trap finish EXIT
suspects=("$OUT"/{start,kubeadm,apiserver,containerd-n1,kubelet-n1}.log)
exec 3>&1
start >"$OUT/start.log"
suspects=()
log "$NODES nodes are up"
timeout 2h "$@"
