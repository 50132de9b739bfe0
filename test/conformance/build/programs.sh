#!/usr/bin/env bash
# Compiles this module's programs, and upstream's specs, into the folder $1.
set -euo pipefail
out=$1

export CGO_ENABLED=0
# Unoptimised, the 1,800 packages compile sooner.
flags=(
	-gcflags='all=-N -l -dwarf=false' -gcflags=std=
	-ldflags="-s -w -X k8s.io/component-base/version.gitVersion=v$KUBERNETES"
)
go build "${flags[@]}" -o "$out/bin/" ./cmd/... tool
go test -c -vet=off "${flags[@]}" -o "$out/bin/e2e.test" ./e2e
