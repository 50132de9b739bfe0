#!/usr/bin/env bash
# Runs a command as root of new user, network, mount, PID, UTS, IPC and cgroup namespaces.
# It has no link to the machine's network, and all its processes end with it.
set -euo pipefail

# Machine-wide sysctls and cgroup files check only the real user ID, and kubelet tries to write some. So the cluster's
# root is an unused ID, above the ranges that useradd and systemd hand out.
first_id=2000000000

# Pods use many user IDs. Root can write such a map itself, without newuidmap and /etc/subuid.
unshare --user sleep infinity &
holder=$!
disown
trap 'kill -KILL $holder $(jobs -p) 2>/dev/null' EXIT
while [[ /proc/$holder/ns/user -ef /proc/$$/ns/user ]]; do
	sleep 0.05
done
echo "0 $first_id 65536" >/proc/$holder/uid_map
echo "0 $first_id 65536" >/proc/$holder/gid_map
install -d -o $first_id -g $first_id "$OUT"

settings=()
for name in CNI FOCUS IMAGE KUBERNETES MODE NODES OUT PROCS STAGE; do
	settings+=("$name=${!name}")
done
cd "$STAGE"
env -i HOME=/run/home PATH="$STAGE/bin:/usr/sbin:/usr/bin:/sbin:/bin" "${settings[@]}" \
	nsenter --target $holder --user \
	unshare --net --mount --pid --uts --ipc --cgroup --fork --kill-child --mount-proc "$@" &
wait $!
