#!/usr/bin/env bash
# Fills the folder $1 with the cluster's programs. None is installed, since that would start containerd and etcd.
set -euo pipefail
out=$1

micromamba create --quiet --yes --prefix "$out/conda" --channel conda-forge \
	kubernetes-{server,node,client}="$KUBERNETES" coredns=1.8.4 kubernetes-helm=4.2.0

# The second line is for the images.
../../hack/unpack-debian.sh bookworm "$out/debian" containerd runc containernetworking-plugins etcd-server \
	bash busybox-static conntrack curl iproute2 iptables libc-bin netbase netcat-openbsd nftables wget

mkdir "$out/bin"
ln -s "$out"/conda/bin/{kube*,helm} "$out"/debian/usr/bin/{containerd*,ctr,etcd} "$out/debian/usr/sbin/runc" "$out/bin"
