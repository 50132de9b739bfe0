#!/usr/bin/env bash
# Installs the programs that the tests and linters use, unless they are on PATH
# or in KUBEBUILDER_ASSETS already.
#
#   hack/install-tools.sh [PROGRAM...]    (default: all that .ci/run needs)
#
# System tools are installed with apt-get. Everything else goes to .tools/bin,
# where make looks, so that no server is installed as a system service.
#
# nft-debian11, -debian12 and -debian13 are that release's nft. Each brings the
# release's ip{,6}tables-{nft,legacy}{,-save,-restore}, with the same suffix.
#
# firewalls-root prints a folder with firewalld, ufw and all that they need. Tests
# run them there with chroot, so nothing can start them on the machine itself.
set -euo pipefail

hack=$(cd "$(dirname "$0")" && pwd)
tools=${hack%/*}/.tools
PATH=$PATH:/usr/sbin:/sbin${KUBEBUILDER_ASSETS:+:$KUBEBUILDER_ASSETS}:$tools/bin
kubernetes=1.34.3

# PROGRAM, and where it comes from: apt installs a Debian package, deb only
# unpacks one, suite unpacks the netfilter tools of a Debian release, firewalls
# its firewalls, and conda takes a package from conda-forge.
declare -A sources=(
	[make]=apt:make
	[gcc]=apt:build-essential
	[nsenter]=apt:util-linux
	[nft]=apt:nftables
	[conntrack]=apt:conntrack
	[iptables]=apt:iptables
	[ip]=apt:iproute2
	[ipset]=apt:ipset
	[sysctl]=apt:procps
	[curl]=apt:curl
	[runc]=apt:runc
	[umoci]=apt:umoci
	[etcd]=deb:etcd-server
	[shellcheck]=deb:shellcheck
	[promtool]=deb:prometheus
	[nft-debian11]=suite:11/bullseye
	[nft-debian12]=suite:12/bookworm
	[nft-debian13]=suite:13/trixie
	[firewalls-root]=firewalls:bookworm
	[kube-apiserver]=conda:kubernetes-server=$kubernetes
	[kube-proxy]=conda:kubernetes-node=$kubernetes
	[kubectl]=conda:kubernetes-client=$kubernetes
	[helm]=conda:kubernetes-helm=4.2.0
	[actionlint]=conda:actionlint=1.7.12
	[golangci-lint]=conda:golangci-lint=2.12.2
)
defaults=("${!sources[@]}")

# Only a release or a virtual machine needs these.
sources+=(
	[qemu-system-x86_64]=apt:qemu-system-x86
	[qemu-system-aarch64]=apt:qemu-system-arm
	[depmod]=apt:kmod
	[xz]=apt:xz-utils
	[cpio]=apt:cpio
	[ipvsadm]=apt:ipvsadm
	[goreleaser]=conda:goreleaser=2.11.2
	[syft]=conda:syft=1.44.0
)

die() {
	echo "install-tools: $*" >&2
	exit 1
}

have() { command -v "$1" >/dev/null; }

apt_get() {
	local sudo=()
	((EUID == 0)) || sudo=(sudo)
	"${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120 "$@" >/dev/null
}

install_apt() { apt_get install -y --no-install-recommends "$@"; }

install_deb() {
	mkdir -p "$tools/deb"
	(
		cd "$tools/deb"
		apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$@"
		for package in *.deb; do
			dpkg-deb -x "$package" .
			rm "$package"
		done
	)
}

# Each program runs on its own release's C library. nft comes last, as it stands for them all.
install_suite() {
	local release name root loader libraries program
	for release; do
		name=debian${release%/*}
		root=$tools/$name
		"$hack/unpack-debian.sh" "${release#*/}" "$root" nftables iptables
		loader=$(cd "$root" && find . -path '*-linux-gnu/ld-linux*' -print -quit)
		libraries=usr/lib/$(basename "${loader%/*}")
		mkdir -p "$root/loaders"
		for program in ip{,6}tables-{nft,legacy}{,-save,-restore} nft; do
			# The kernel names a process after the file that was run, and nftproxy logs who changed its rules.
			ln -sf "../$loader" "$root/loaders/$program"
			cat >"$tools/bin/$program-$name" <<-END
				#!/bin/sh
				self=\$(/bin/readlink -f "\$0")
				root=\${self%/bin/*}/$name
				export XTABLES_LIBDIR="\$root/$libraries/xtables"
				exec "\$root/loaders/$program" --library-path "\$root/${loader%/*}:\$root/$libraries" "\$root/usr/sbin/$program" "\$@"
			END
			chmod +x "$tools/bin/$program-$name"
		done
	done
}

install_firewalls() {
	local root=$tools/firewalls program
	"$hack/unpack-debian.sh" "$1" "$root" firewalld ufw netbase dash coreutils findutils grep sed
	find "$root" -type f -perm /6000 -exec chmod ug-s {} +
	mkdir -p "$root"/{dev,proc,run,tmp}
	for program in ip{,6}tables{,-save,-restore}; do
		ln -sf "/etc/alternatives/$program" "$root/usr/sbin/"
	done
	cat >"$tools/bin/firewalls-root" <<-'END'
		#!/bin/sh
		self=$(/bin/readlink -f "$0")
		echo "${self%/bin/*}/firewalls"
	END
	chmod +x "$tools/bin/firewalls-root"
}

install_conda() {
	local verb=create
	[[ -d $tools/conda/conda-meta ]] && verb=install
	micromamba "$verb" --quiet --yes --prefix "$tools/conda" --channel conda-forge "$@"
}

(($#)) || set -- "${defaults[@]}"
declare -A programs=() packages=()
for program; do
	[[ -v sources[$program] ]] || die "unknown program $program; known are: ${!sources[*]}"
	if ! have "$program"; then
		source=${sources[$program]}
		programs[${source%%:*}]+=" $program"
		packages[${source%%:*}]+=" ${source#*:}"
	fi
done
((${#programs[@]})) || exit 0

if [[ -v programs[conda] ]] && ! have micromamba; then
	die "missing${programs[conda]}: put them on PATH, or install micromamba and run this again"
fi
if [[ -v programs[apt] || -v programs[deb] || -v programs[suite] || -v programs[firewalls] ]]; then
	have apt-get || die "missing${programs[apt]-}${programs[deb]-}${programs[suite]-}${programs[firewalls]-}: install them yourself"
	apt_get update
fi

mkdir -p "$tools/bin"
for kind in "${!programs[@]}"; do
	echo "install-tools: installing${programs[$kind]}" >&2
	read -ra names <<<"${packages[$kind]}"
	"install_$kind" "${names[@]}"
	for program in ${programs[$kind]}; do
		case $kind in
		deb) ln -sf "../deb/usr/bin/$program" "$tools/bin/" ;;
		conda) ln -sf "../conda/bin/$program" "$tools/bin/" ;;
		esac
		have "$program" || die "${sources[$program]#*:} did not provide $program"
	done
done
