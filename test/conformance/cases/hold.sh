#!/usr/bin/env bash
# Keeps a cluster with the image under test for an hour, to be looked at by hand.
set -euo pipefail
. cases/lib.sh

swap_in
export -p >"$OUT/env"
log "enter it with: nsenter --all --target \"\$(pgrep -f '^bash $STAGE/cluster/cluster.sh')\" bash --rcfile $OUT/env"
sleep 1h
