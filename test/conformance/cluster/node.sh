#!/usr/bin/env bash
# Runs node number $1: containerd, the network plugin and kubelet. cluster.sh starts it in the node's own namespaces.
set -euo pipefail
. cases/lib.sh
n=$1
hostname "n$n"

# Keep /run/cluster, and give the node its own copy of every other folder that it writes.
mount -t tmpfs none /var/log
mount -t tmpfs none /var/lib
mkdir /var/lib/cluster
mount --bind /run/cluster /var/lib/cluster
mount -t tmpfs none /run
mkdir -p /run/cluster /run/cni/net.d
mount --move /var/lib/cluster /run/cluster
mount -t sysfs -o ro none /sys
mount -t cgroup2 -o ro none /sys/fs/cgroup
mount --make-rshared /

start_flannel() {
	echo '{"Network": "10.244.0.0/16", "EnableIPv6": true, "IPv6Network": "fd00:244::/56", "Backend": {"Type": "vxlan"}}' \
		>/run/flannel.json
	NODE_NAME=n$n flannel --kube-subnet-mgr --kubeconfig-file "$KUBECONFIG" --net-config-path /run/flannel.json \
		--ip-masq --iface eth0 &>"$OUT/flannel-n$n.log" &
	await test -e /run/flannel/subnet.env
}

case $CNI in
ptp)
	plugin='"type": "ptp"'
	;;
bridge)
	plugin='"type": "bridge", "isGateway": true, "hairpinMode": true'
	;;
flannel)
	start_flannel
	# flannel's own CNI plugin only hands these settings to the bridge plugin.
	plugin='"type": "bridge", "isGateway": true, "hairpinMode": true, "mtu": 1450'
	;;
esac
cat >/run/cni/net.d/10-pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [
  {$plugin, "ipam": {"type": "host-local", "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
    "ranges": [[{"subnet": "10.244.$n.0/24"}], [{"subnet": "fd00:244:0:$n::/64"}]]}},
  {"type": "portmap", "capabilities": {"portMappings": true}}]}
END

cat >/run/containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "registry.k8s.io/pause:3.10.1"
  disable_cgroup = true
  disable_apparmor = true
  disable_hugetlb_controller = true
  restrict_oom_score_adj = true
  cni = { bin_dir = "$STAGE/cni", conf_dir = "/run/cni/net.d" }
END
containerd --config /run/containerd.toml &>"$OUT/containerd-n$n.log" &
await test -S /run/containerd/containerd.sock
for archive in images/*.tar; do
	ctr -n k8s.io images import "$archive"
done

cat >/run/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
featureGates: {KubeletInUserNamespace: true}
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
evictionHard: {memory.available: "0%"}
imageGCHighThresholdPercent: 100
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
clusterDNS: [10.96.0.10]
clusterDomain: cluster.local
resolvConf: /run/cluster/resolv.conf
volumePluginDir: /run/volume-plugins
END
exec kubelet --config /run/kubelet.yaml --kubeconfig "$KUBECONFIG" \
	--node-ip "192.168.77.1$n,fd00:77::1$n" --node-labels "topology.kubernetes.io/zone=zone-$((n % 3))" \
	--housekeeping-interval 5m &>"$OUT/kubelet-n$n.log"
