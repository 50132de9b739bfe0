#!/usr/bin/env bash
# Compiles flannel's daemon into the folder $1.
set -euo pipefail
out=$1
module=github.com/flannel-io/flannel@v0.28.4
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cd "$work"

go mod download $module
cp -r --no-preserve=mode "$(go list -m -f '{{.Dir}}' $module)/." .
# VXLAN needs neither of these back ends. One links a cloud's SDK, and the other needs cgo.
sed -i -E '\,pkg/backend/(tencentvpc|udp)",d' main.go
CGO_ENABLED=0 go build -gcflags='all=-N -l -dwarf=false' -gcflags=std= -ldflags='-s -w' -o "$out/flannel" .
