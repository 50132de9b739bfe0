#!/usr/bin/env bash
# Joins the nodes' network namespaces, n1 to nN, and the control plane's with a bridge.
set -euo pipefail

prepare() { # COMMAND PREFIX...
	"$@" ip link set lo up
	"$@" sysctl -qw net.ipv6.conf.{all,default}.accept_dad=0 net.ipv4.icmp_ratelimit=0 net.ipv6.icmp.ratelimit=0
}

route_pods() { # NODE NUMBER, then COMMAND PREFIX...
	local n=$1
	shift
	"$@" ip route add "10.244.$n.0/24" via "192.168.77.1$n"
	"$@" ip route add "fd00:244:0:$n::/64" via "fd00:77::1$n"
}

prepare env
# The nodes' default route leads here, and must not make up for a pod route that they lack.
sysctl -qw net.ipv4.ip_forward=0 net.ipv6.conf.all.forwarding=0
sysctl -qew net.bridge.bridge-nf-call-ip{,6}tables=0
ip link add lan up type bridge
ip addr add 192.168.77.1/24 dev lan
ip addr add fd00:77::1/64 dev lan

for n in $(seq "$NODES"); do
	node=(ip netns exec "n$n")
	ip netns add "n$n"
	prepare "${node[@]}"
	"${node[@]}" sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
	ip link add "n$n" master lan up type veth peer eth0 netns "n$n"
	ip -n "n$n" -batch - <<-END
		addr add 192.168.77.1$n/24 dev eth0
		addr add fd00:77::1$n/64 dev eth0
		link set eth0 up
		route add default via 192.168.77.1
		route add ::/0 via fd00:77::1
	END
	route_pods "$n"
	for peer in $(seq "$NODES"); do
		if [[ $peer != "$n" && $CNI != flannel ]]; then
			route_pods "$peer" "${node[@]}"
		fi
	done
done
