#!/usr/bin/env bash
# Compiles flannel's daemon into the folder $1. Its UDP back end, which cannot be left out, needs cgo.
set -euo pipefail

../../hack/install-tools.sh gcc
GOBIN=$1 CGO_ENABLED=1 go install -gcflags='all=-N -l -dwarf=false' -gcflags=std= -ldflags='-s -w' \
	github.com/flannel-io/flannel@v0.28.4
