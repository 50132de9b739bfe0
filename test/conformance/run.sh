#!/usr/bin/env bash
# Runs each of the named scripts of cases/ in a new, sealed cluster. README.md lists the settings.
#
#   run.sh [CASE...]    (with no case, it only fills the cache)
set -euo pipefail
here=$(dirname "$(realpath "$0")")
# shellcheck source=cases/lib.sh
. "$here/cases/lib.sh"
umask 022

export MODE=${MODE:-iptables} CNI=${CNI:-ptp} PROCS=${PROCS:-8} FOCUS=${FOCUS:-}
proxy=${PROXY:-nftproxy}
cache=$(realpath -m "${CONFORMANCE_CACHE:-/var/cache/nftproxy-conformance}")
repository=${here%/test/conformance}

for name; do
	[[ -x $here/cases/$name.sh ]] || die "no case is named $name: see $here/cases"
done
[[ $MODE =~ ^(iptables|nftables)$ ]] || die "MODE is $MODE, not iptables or nftables"
[[ $CNI =~ ^(ptp|bridge|flannel)$ ]] || die "CNI is $CNI, not ptp, bridge or flannel"
[[ $proxy =~ ^(nftproxy|kube-proxy)$ ]] || die "PROXY is $proxy, not nftproxy or kube-proxy"
[[ ${NODES:-2} =~ ^[2-9]$ ]] || die "NODES is $NODES, not 2 to 9"
((EUID == 0)) || die "only root can give the cluster its user IDs"
"$repository/hack/install-tools.sh" nft iptables conntrack ip nsenter sysctl curl

# cached PART INPUT... prints the folder that build/PART.sh fills. Its name is a hash of the script and of the files
# that it reads, so a change to any of them makes a new one.
cached() {
	local part=$1 key folder
	shift
	key=$(cd "$here" && find "build/$part.sh" "$@" -type f -exec sha256sum {} + | LC_ALL=C sort | sha256sum)
	folder=$cache/$part-${key:0:16}
	(
		flock 9
		if [[ ! -e $folder/complete ]]; then
			log "building $folder"
			rm -rf "$folder"
			mkdir "$folder"
			(cd "$here" && "build/$part.sh" "$folder" >&2) || die "build/$part.sh failed"
			chmod -R a+rX "$folder"
		fi
		touch "$folder" "$folder/complete"
	) 9>"$cache/$part.lock" || exit
	echo "$folder"
}

mkdir -p "$cache"
find "$cache" -maxdepth 1 -type d -regextype egrep -regex '.*/(run\..{6}|[a-z]+-[0-9a-f]{16})' -mtime +14 \
	-exec rm -rf {} +
KUBERNETES=$(awk '$1 == "k8s.io/kubernetes" { print substr($2, 2) }' "$here/go.mod")
export KUBERNETES
download_inputs=(go.mod ../../hack/unpack-debian.sh)
program_inputs=(go.mod go.sum cmd e2e)
image_inputs=(build/{downloads,programs}.sh "${download_inputs[@]}" "${program_inputs[@]}")
downloads=$(cached downloads "${download_inputs[@]}")
programs=$(cached programs "${program_inputs[@]}")
images=$(DOWNLOADS=$downloads PROGRAMS=$programs cached images "${image_inputs[@]}")
(($#)) || exit 0

# The cluster's root is a stranger to this machine, who may be unable to read the checkout. It gets a copy.
run=$(mktemp -d "$cache/run.XXXXXX")
export STAGE=$run/stage
trap 'rm -rf "$STAGE"' EXIT
mkdir -p "$STAGE"/{bin,images}
cp -r "$here"/{cases,cluster} "$repository"/{deploy,docs} "$STAGE"
ln -s "$downloads"/bin/* "$programs"/bin/* "$STAGE/bin"
ln -s "$downloads/debian/usr/lib/cni" "$STAGE/cni"
ln -s "$images/images.tar" "$STAGE/images"
CGO_ENABLED=0 go build -C "$here" -o "$STAGE/bin/" ./steady ./graceful
if [[ $CNI == flannel ]]; then
	flannel=$(cached flannel)
	ln -s "$flannel/flannel" "$STAGE/bin"
fi
if [[ $proxy == nftproxy ]]; then
	export IMAGE=localhost/nftproxy:conformance
	# Without -trimpath, the packages compiled for bin/nftproxy are used again.
	make -s -C "$repository" image ARCHS="$(go env GOARCH)" IMAGE_BUILD_FLAGS= VERSION=conformance BASE= PUSH= \
		DIST="$STAGE/images"
	CGO_ENABLED=0 go build -C "$repository" -o "$STAGE/bin/" ./cmd/kubectl-nftproxy
else
	export IMAGE=registry.k8s.io/kube-proxy:v$KUBERNETES
fi
chmod -R a+rX "$run"

failed=()
for name; do
	script=$STAGE/cases/$name.sh
	nodes=${NODES:-$(sed -n 's/^# nodes: //p' "$script")}
	log "case $name: $proxy in $MODE mode, with $CNI; logs are in $run/$name"
	NODES=${nodes:-2} OUT=$run/$name "$STAGE/cluster/seal.sh" "$STAGE/cluster/cluster.sh" "$script" || failed+=("$name")
done
((${#failed[@]} == 0)) || die "failed: ${failed[*]}"
log "passed: $*"
