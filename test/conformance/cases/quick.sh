#!/usr/bin/env bash
# Upstream's conformance specs for Services and host ports, and its specs for conntrack and kube-proxy.
set -euo pipefail
. cases/lib.sh

swap_in
specs '\[sig-network\] ((Service|EndpointSlice|HostPort).*\[Conformance\]|Conntrack|KubeProxy)'
