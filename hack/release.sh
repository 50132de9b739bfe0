#!/usr/bin/env bash
# Builds the files of a release in dist/release. It publishes nothing. "make release" runs it.
#
#   VERSION     what the programs call themselves, and the image's tag
#   REPOSITORY  where the image will be pushed, for the chart; if empty, the chart asks
#   DOWNLOADS   the URL under which the archives will be published, for the krew manifest
set -euo pipefail
cd "$(dirname "$0")/.."
out=dist/release

rm -rf "$out"
goreleaser release --snapshot --clean --timeout=2h
mkdir -p "$out"
mv dist/build/*.tar.gz dist/build/*.zip dist/build/*.spdx.json "$out"

go run ./hack/image -version "$VERSION" -archive "$out/nftproxy_${VERSION}_image.tar" dist/build/nftproxy_linux_*/nftproxy

# A chart's version must be semantic, which that of an untagged history is not.
chart_version=0.0.0-g$VERSION
if [[ $VERSION =~ ^v?[0-9]+\.[0-9]+\.[0-9]+ ]]; then
	chart_version=${VERSION#v}
fi
cp -R deploy/chart dist/build/chart
sed "s|^  repository: \"\"|  repository: \"${REPOSITORY-}\"|" deploy/chart/values.yaml >dist/build/chart/values.yaml
helm package dist/build/chart --version "$chart_version" --app-version "$VERSION" --destination "$out"

hack/krew.sh "v$chart_version" "${DOWNLOADS:-https://github.com/nftproxy/nftproxy/releases/download/$VERSION}" \
	"$out"/kubectl-nftproxy_*.{tar.gz,zip} >"$out/krew-nftproxy.yaml"

(cd "$out" && sha256sum -- *) >dist/build/checksums.txt
mv dist/build/checksums.txt "$out"
