#!/bin/bash
# Runs tests on another kernel, in a virtual machine with no network.
#
#   test/vm/run.sh [PACKAGE...]
#
# The default is every package whose tests use the sandbox, with the tests
# tagged vm. The guest sees this machine's files through a read-only share;
# what it writes stays in its memory. The tests write their own rules with this
# machine's nft, and list ours with 0.9.8 and others too, as they do here.
#
#   RUN         a pattern for -run
#   TESTFLAGS   more flags for the test binaries, such as -test.v
#   KERNEL      5.10, 6.1 (the default) or 6.12: that of Debian 11, 12 or 13
#   ARCH        amd64 (the default) or arm64. An arm64 guest has Debian 13's
#               kernel and programs, and no API server or kube-proxy.
set -euo pipefail
cd "$(dirname "$0")/../.."
GO=${GO:-go}
arch=${ARCH:-amd64}

die() { echo "test-oldkernel: $*" >&2; exit 1; }

packages=("linux-image-$arch" busybox-static)
case $arch in
amd64)
	version=${KERNEL:-6.1} console=ttyS0 emulator=qemu-system-x86_64
	machine=(-cpu max)
	;;
arm64)
	version=${KERNEL:-6.12} console=ttyAMA0 emulator=qemu-system-aarch64
	machine=(-machine virt -cpu cortex-a72)
	packages+=(bash dash coreutils util-linux procps kmod iproute2 nftables iptables conntrack ipset ipvsadm)
	[ "$version" = 6.12 ] || die "an arm64 guest runs only KERNEL=6.12"
	;;
*) die "ARCH must be amd64 or arm64" ;;
esac
declare -A suites=([5.10]=bullseye [6.1]=bookworm [6.12]=trixie)
[[ -v suites[$version] ]] || die "KERNEL must be one of ${!suites[*]}"

hack/install-tools.sh "$emulator" depmod xz cpio ipvsadm
hack/install-tools.sh # what the tests use

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Sets $kernel to a folder with the unpacked packages, and $release to the kernel's version.
unpack_kernel() {
	kernel=$(realpath -m ".tools/kernels/$version-$arch")
	if [ ! -e "$kernel/complete" ]; then
		rm -rf "$kernel"
		DEBIAN_ARCH=$arch hack/unpack-debian.sh "${suites[$version]}" "$kernel" "${packages[@]}"
		[ -e "$kernel/lib" ] || ln -s usr/lib "$kernel/lib"
		depmod -b "$kernel" "$(ls "$kernel/lib/modules")"
		touch "$kernel/complete"
	fi
	release=$(ls "$kernel/lib/modules")
}

# Writes $work/tests, which the guest runs.
build_tests() {
	local package dir binary flags=("-test.run=${RUN:-}" -test.timeout=120m) more
	read -ra more <<<"${TESTFLAGS:-}"
	CGO_ENABLED=0 "$GO" test -count=1 -run '^$' ./test/dropin >/dev/null
	{
		printf 'export PATH=%q NFTPROXY_BIN=%q\n' "$PATH:/usr/sbin:/sbin" "$work/nftproxy"
		printf 'export KUBEBUILDER_ASSETS=%q\n' "${KUBEBUILDER_ASSETS:-}"
		# The guest has no network, and would take minutes to build the releases. The TestMain of test/dropin leaves them here.
		printf 'export NFTPROXY_RELEASES=%q\n' "${NFTPROXY_RELEASES:-${XDG_CACHE_HOME:-$HOME/.cache}/nftproxy-tests}"
		echo 'status=0'
	} >"$work/tests"
	if [ -n "${NFTPROXY_BIN:-}" ] && [ "$arch" = "$("$GO" env GOHOSTARCH)" ]; then
		cp "$NFTPROXY_BIN" "$work/nftproxy"
	else
		CGO_ENABLED=0 GOARCH=$arch "$GO" build -o "$work/nftproxy" ./cmd/proxy
	fi
	"$GO" list -tags vm -f '{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}} {{.Dir}}{{"\n"}}{{end}}' "$@" >"$work/packages"
	[ -s "$work/packages" ] || die "no tests in $*"
	while read -r package dir; do
		binary=$work/${package//\//_}.test
		CGO_ENABLED=0 GOARCH=$arch "$GO" test -c -tags vm -o "$binary" "$package"
		printf 'if cd %q && %s; then echo ok %q; else echo FAIL %q; status=1; fi\n' \
			"$dir" "$(printf '%q ' "$binary" "${flags[@]}" "${more[@]}")" "$package" "$package" >>"$work/tests"
	done <"$work/packages"
	echo 'exit $status' >>"$work/tests"
}

# Writes $work/initramfs, with just enough to mount the share.
build_initramfs() {
	local root=$work/root module
	mkdir -p "$root/modules"
	cp "$(find "$kernel/" -path '*/bin/busybox' -type f -print -quit)" test/vm/init "$root"
	modprobe -d "$kernel" -S "$release" --show-depends -a virtio_pci 9pnet_virtio 9p overlay |
		awk '$1 == "insmod" && !seen[$2]++ { print $2 }' >"$work/modules"
	while read -r module; do
		xz --decompress --stdout --force "$module" >"$root/modules/$(basename "$module" .xz)"
		basename "$module" .xz >>"$root/modules/order"
	done <"$work/modules"
	printf 'arch=%q kernel=%q tests=%q\n' "$arch" "$kernel" "$work/tests" >"$root/settings"
	(cd "$root" && find . | cpio --quiet -o -H newc) >"$work/initramfs"
}

if [ $# = 0 ]; then
	mapfile -t tested < <("$GO" list -tags vm -f '{{.ImportPath}} {{.TestImports}} {{.XTestImports}}' ./... |
		awk '/test\/sandbox/ { print $1 }')
	set -- "${tested[@]}"
fi
unpack_kernel
build_tests "$@"
build_initramfs

echo "Booting Linux $release"
share=security_model=none,readonly=on,multidevs=remap
# With a thread for each CPU, qemu 7.2 can run code that the kernel has since patched, which ends in "Oops: int3".
"$emulator" "${machine[@]}" -accel tcg,thread=single -smp 2 -m 4G -nodefaults -nic none -display none -no-reboot \
	-kernel "$kernel/boot/vmlinuz-$release" -initrd "$work/initramfs" \
	-append "console=$console loglevel=3 panic=-1 mitigations=off" \
	-virtfs "local,path=/,mount_tag=host,$share" -virtfs "local,path=$kernel,mount_tag=debian,$share" \
	-serial stdio </dev/null | tee "$work/console"

# qemu's own status says nothing about the guest.
status=$(sed -n 's/^The tests ended with status \([0-9]*\).*/\1/p' "$work/console")
[ -n "$status" ] || die "the virtual machine stopped before the tests ended"
exit "$status"
