#!/usr/bin/env bash
# Builds a kube-proxy release that conda-forge does not have, from its Go module.
#
#   hack/build-kube-proxy.sh VERSION OUTPUT    (a version is like 1.37.2)
set -euo pipefail

usage="usage: hack/build-kube-proxy.sh VERSION OUTPUT"
version=${1:?$usage}
output=$(realpath -m "${2:?$usage}")
go=${GO:-go}

work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cd "$work"
"$go" mod init build
module=k8s.io/kubernetes@v$version

# The module names its staging repositories by folder. They are published as v0.MINOR.PATCH.
sed -n "s|^\t\(k8s.io/[a-z-]*\) => ./staging.*|replace \1 => \1 v0.${version#1.}|p" "$("$go" list -m -f '{{.GoMod}}' "$module")" >>go.mod
"$go" mod edit -require "$module"
CGO_ENABLED=0 "$go" build -mod=mod -ldflags "-s -w -X k8s.io/component-base/version.gitVersion=v$version" \
	-o "$output" k8s.io/kubernetes/cmd/kube-proxy
