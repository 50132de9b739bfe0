#!/usr/bin/env bash
# Unpacks packages of any Debian release into a folder, with all that they depend on. It installs nothing.
#
#   hack/unpack-debian.sh SUITE FOLDER PACKAGE...    (a suite is like bullseye)
#
# They come from the mirror that apt uses. On another distribution, set DEBIAN_MIRROR and install
# debian-archive-keyring. DEBIAN_ARCH chooses another architecture than the machine's.
set -euo pipefail

usage="usage: hack/unpack-debian.sh SUITE FOLDER PACKAGE..."
suite=${1:?$usage}
folder=${2:?$usage}
shift 2

# shellcheck disable=SC2016 # apt expands it
mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)}
: "${mirror:?apt lists no Debian mirror: run apt-get update, or set DEBIAN_MIRROR}"

arch=${DEBIAN_ARCH:-$(dpkg --print-architecture)}
state=$(mktemp -d)
trap 'rm -r "$state"' EXIT
mkdir -p "$state"/{lists,archives}/partial "$folder"
touch "$state/status"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg target=Packages] $mirror $suite main" \
	>"$state/sources.list"

# Without the machine's hooks, which would act on the machine's own package cache.
cat >"$state/apt.conf" <<END
#clear APT::Update;
Dir::State "$state";
Dir::State::status "$state/status";
Dir::Cache "$state";
Dir::Etc::SourceList "$state/sources.list";
Dir::Etc::SourceParts "-";
APT::Sandbox::User "$(id -un)";
#clear APT::Architectures;
APT::Architecture "$arch";
APT::Architectures "$arch";
END
apt-get -qq -c "$state/apt.conf" update --error-on=any
apt-get -qq -c "$state/apt.conf" install --download-only --no-install-recommends "$@" >/dev/null
for package in "$state"/archives/*.deb; do
	dpkg-deb -x "$package" "$folder"
done
