#!/usr/bin/env bash
# Prints the plugin's krew manifest: https://krew.sigs.k8s.io/docs/developer-guide/plugin-manifest/
#
#   krew.sh vSEMVER URL ARCHIVE...    each archive is named *_OS_ARCH.tar.gz or .zip, and will be under URL
set -euo pipefail

cat <<END
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: nftproxy
spec:
  version: $1
  homepage: https://github.com/nftproxy/nftproxy
  shortDescription: Find out why a Service does not answer
  description: |
    Asks nftproxy, a replacement for kube-proxy, on every node what it does with
    a Service's connections, and follows real ones from a client to a pod.
  caveats: |
    For shell completion, link or copy kubectl-nftproxy to a folder on your PATH
    as kubectl_complete-nftproxy.
  platforms:
END
for archive in "${@:3}"; do
	if [[ ! $archive =~ _([a-z]+)_([a-z0-9]+)\.(tar\.gz|zip)$ ]]; then
		echo "$archive names no system" >&2
		exit 1
	fi
	sum=$(sha256sum <"$archive")
	program=kubectl-nftproxy
	if [[ ${BASH_REMATCH[1]} == windows ]]; then
		program+=.exe
	fi
	cat <<END
    - selector:
        matchLabels: {os: ${BASH_REMATCH[1]}, arch: ${BASH_REMATCH[2]}}
      uri: $2/${archive##*/}
      sha256: "${sum%% *}"
      bin: $program
END
done
