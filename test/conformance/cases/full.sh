#!/usr/bin/env bash
# Every upstream spec that concerns a Service proxy, with a stand-in for the cloud's load balancer.
# nodes: 3
set -euo pipefail
. cases/lib.sh

# The specs take a client in the nodes' /16 for a masqueraded one.
client=198.19.0.1
ip address add $client/32 dev lo
sysctl -qew net.ipv4.fib_multipath_hash_policy=1
mapfile -t nodes < <(seq -f 192.168.77.1%g "$NODES")
kubectl proxy --port 8001 &>"$OUT/kubectl-proxy.log" &
balancer http://127.0.0.1:8001 $client "${nodes[@]}" &>"$OUT/balancer.log" &

groups='Services|Service CIDRs|Service endpoints|Networking|Conntrack|Connectivity|KubeProxy|EndpointSlice|HostPort'
groups+='|NoSNAT|Topology|Traffic|LoadBalancers|\[Feature:IPv6DualStack'
swap_in
specs "\[sig-network\] ($groups)"
