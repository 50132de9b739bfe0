#!/usr/bin/env bash
# Writes $1/images.tar, in the format of "docker save": stand-ins for the images that kubeadm and the specs ask for.
# DOWNLOADS and PROGRAMS are the folders that the scripts of those names filled.
set -euo pipefail
out=$1
debian=$DOWNLOADS/debian
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cd "$work"

# add LAYER FILE... copies Debian's files, and the libraries that they need, to the same paths in a layer.
add() {
	local layer=$1 libraries
	shift
	mkdir -p "$debian/dev" # ldd writes to /dev/null
	# ldd fails on files that are not programs.
	mapfile -t libraries < <(chroot "$debian" /usr/bin/ldd "$@" 2>&1 | grep -oP '\s\K/\S+(?= \(0x)' | sort -u)
	chroot "$debian" /bin/busybox tar -ch -C / "${@#/}" "${libraries[@]#/}" | tar -x -C "$layer"
}

# image NAME ENTRYPOINT CMD LAYER... adds an image to the archive.
entries=()
image() {
	local name=$1 entrypoint=$2 cmd=$3 config=${#entries[@]}.config ids=() files=() layer IFS=,
	shift 3
	for layer; do
		if [[ ! -e $layer.tar ]]; then
			tar -C "$layer" --mode=a+rX -cf "$layer.tar" .
			sha256sum "$layer.tar" >"$layer.sum"
		fi
		ids+=("\"sha256:$(head -c 64 "$layer.sum")\"")
		files+=("\"$layer.tar\"")
	done
	cat >"$config" <<-END
		{"architecture": "$(go env GOARCH)", "os": "linux", "rootfs": {"type": "layers", "diff_ids": [${ids[*]}]},
		"config": {"Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin"], "Entrypoint": $entrypoint, "Cmd": $cmd}}
	END
	entries+=("{\"Config\": \"$config\", \"RepoTags\": [\"$name\"], \"Layers\": [${files[*]}]}")
}

mkdir -p busybox/{bin,etc,tmp} tools proxy/usr/local/bin dns agnhost
chmod 1777 busybox/tmp
cp "$debian/bin/busybox" busybox/bin
for applet in $(busybox/bin/busybox --list | grep -vx busybox); do
	ln -s busybox "busybox/bin/$applet"
done
echo root:x:0:0::/:/bin/sh >busybox/etc/passwd

extensions=("$debian"/usr/lib/*/xtables/*.so)
add tools /bin/{bash,nc.openbsd,ss} /usr/bin/{curl,wget} /usr/sbin/{nft,conntrack,xtables-nft-multi} \
	/etc/{protocols,services} "${extensions[@]#"$debian"}"
for name in ip{,6}tables{,-save,-restore}; do
	ln -s xtables-nft-multi "tools/usr/sbin/$name"
done
# The specs need OpenBSD's nc, and busybox's shell prefers its own.
ln -s bash tools/bin/sh
ln -s nc.openbsd tools/bin/nc
# Busybox's wget crashes with -T. GNU's retries unless told not to.
echo tries=1 >tools/etc/wgetrc

cp "$DOWNLOADS/bin/kube-proxy" proxy/usr/local/bin
cp "$DOWNLOADS/conda/bin/coredns" dns
cp "$PROGRAMS"/bin/{agnhost,regression-issue-74839} agnhost

e2e=registry.k8s.io/e2e-test-images
image registry.k8s.io/pause:3.10.1 '["sh", "-c", "trap exit TERM INT; sleep 2147483647 & wait"]' null busybox
image $e2e/busybox:1.37.0-1 null '["sh"]' busybox
image $e2e/nginx:1.14-4 null '["/agnhost", "test-webserver"]' busybox tools agnhost
image $e2e/agnhost:2.56 '["/agnhost"]' '["pause"]' busybox tools agnhost
image $e2e/regression-issue-74839:1.2 '["/regression-issue-74839"]' null busybox tools agnhost
image registry.k8s.io/build-image/distroless-iptables:v0.7.13 null '["sh"]' busybox tools
image "registry.k8s.io/kube-proxy:v$KUBERNETES" null null busybox tools proxy
image registry.k8s.io/coredns/coredns:v1.12.1 '["/coredns"]' null dns

(IFS=, && echo "[${entries[*]}]") >manifest.json
tar -cf "$out/images.tar" manifest.json -- *.config *.tar
