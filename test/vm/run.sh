#!/bin/bash
# Runs tests on another kernel, in a virtual machine with no network.
#
#   test/vm/run.sh [PACKAGE...]
#
# The default is every package whose tests use the sandbox, with the tests
# tagged vm. The guest sees this machine's files, and so its nft and iptables,
# through a read-only share; what it writes stays in its memory.
#
#   RUN         a pattern for -run
#   TESTFLAGS   more flags for the test binaries, such as -test.v
#   KERNEL_DEB  a Debian kernel package. The default is the one that
#               linux-image-amd64 depends on, which in Debian 12 is 6.1.
set -euo pipefail
cd "$(dirname "$0")/../.."
GO=${GO:-go}

die() { echo "test-oldkernel: $*" >&2; exit 1; }

for need in qemu-system-x86_64:qemu-system-x86 busybox:busybox-static depmod:kmod ipvsadm:ipvsadm ipset:ipset dpkg-deb:dpkg; do
	command -v "${need%:*}" >/dev/null || die "${need%:*} is missing: install the package ${need#*:}"
done
if ldd "$(command -v busybox)" >/dev/null 2>&1; then
	die "busybox is linked dynamically: install the package busybox-static"
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Sets $kernel to a folder with the unpacked package, and $release to its version.
unpack_kernel() {
	local deb=${KERNEL_DEB:-} name
	if [ -n "$deb" ]; then
		name=$(basename "$deb" .deb)
	else
		name=$(apt-cache depends linux-image-amd64 | awk '/Depends:/ { print $2; exit }') || true
		[ -n "$name" ] || die "apt knows no linux-image-amd64: run apt-get update, or set KERNEL_DEB"
	fi
	kernel=$PWD/.tools/kernels/$name
	if [ ! -e "$kernel/complete" ]; then
		if [ -z "$deb" ]; then
			(cd "$work" && apt-get download "$name")
			deb=$(echo "$work"/*.deb)
		fi
		mkdir -p "$kernel"
		dpkg-deb -x "$deb" "$kernel"
		[ -e "$kernel/lib" ] || ln -s usr/lib "$kernel/lib"
		depmod -b "$kernel" "$(ls "$kernel/lib/modules")"
		touch "$kernel/complete"
	fi
	release=$(ls "$kernel/lib/modules")
}

# Writes $work/tests, which the guest runs.
build_tests() {
	local package dir binary flags=("-test.run=${RUN:-}" -test.timeout=60m) more
	read -ra more <<<"${TESTFLAGS:-}"
	{
		printf 'export PATH=%q NFTPROXY_BIN=%q\n' "$PATH:/usr/sbin:/sbin" "$work/nftproxy"
		printf 'export KUBEBUILDER_ASSETS=%q\n' "${KUBEBUILDER_ASSETS:-}"
		echo 'status=0'
	} >"$work/tests"
	if [ -n "${NFTPROXY_BIN:-}" ]; then
		cp "$NFTPROXY_BIN" "$work/nftproxy"
	else
		CGO_ENABLED=0 "$GO" build -o "$work/nftproxy" ./cmd/proxy
	fi
	"$GO" list -tags vm -f '{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}} {{.Dir}}{{"\n"}}{{end}}' "$@" >"$work/packages"
	[ -s "$work/packages" ] || die "no tests in $*"
	while read -r package dir; do
		binary=$work/${package//\//_}.test
		CGO_ENABLED=0 "$GO" test -c -tags vm -o "$binary" "$package"
		printf 'if cd %q && %s; then echo ok %q; else echo FAIL %q; status=1; fi\n' \
			"$dir" "$(printf '%q ' "$binary" "${flags[@]}" "${more[@]}")" "$package" "$package" >>"$work/tests"
	done <"$work/packages"
	echo 'exit $status' >>"$work/tests"
}

# Writes $work/initramfs, with just enough to mount the share.
build_initramfs() {
	local root=$work/root module
	mkdir -p "$root/modules"
	cp "$(command -v busybox)" test/vm/init "$root"
	modprobe -d "$kernel" -S "$release" --show-depends -a virtio_pci 9pnet_virtio 9p overlay |
		awk '$1 == "insmod" && !seen[$2]++ { print $2 }' >"$work/modules"
	while read -r module; do
		cp "$module" "$root/modules"
		basename "$module" >>"$root/modules/order"
	done <"$work/modules"
	printf 'kernel=%q tests=%q\n' "$kernel" "$work/tests" >"$root/settings"
	(cd "$root" && find . | busybox cpio -o -H newc 2>/dev/null) >"$work/initramfs"
}

if [ $# = 0 ]; then
	mapfile -t packages < <("$GO" list -tags vm -f '{{.ImportPath}} {{.TestImports}} {{.XTestImports}}' ./... |
		awk '/test\/sandbox/ { print $1 }')
	set -- "${packages[@]}"
fi
unpack_kernel
build_tests "$@"
build_initramfs

echo "Booting Linux $release"
qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 4G -nodefaults -nic none -display none -no-reboot \
	-kernel "$kernel/boot/vmlinuz-$release" -initrd "$work/initramfs" \
	-append 'console=ttyS0 loglevel=3 panic=-1 mitigations=off' \
	-virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
	-serial stdio -serial "file:$work/status" </dev/null

# qemu's own status says nothing about the guest.
status=$(tr -dc 0-9 <"$work/status")
[ -n "$status" ] || die "the virtual machine stopped before the tests ended"
exit "$status"
