name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+", "v[0-9]+.[0-9]+.[0-9]+-*"]

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yaml

  release:
    needs: ci
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: write # the release
      packages: write # the image and the chart
      id-token: write # signatures, with no key to keep
    env:
      VERSION: ${{ github.ref_name }}
      CGO_ENABLED: "0"
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
          cache: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: sigstore/cosign-installer@v3

      - name: Build and test the release
        run: |
          repository=ghcr.io/${GITHUB_REPOSITORY,,}
          echo "REPOSITORY=$repository" >>"$GITHUB_ENV"
          echo "$PWD/.tools/bin" >>"$GITHUB_PATH"
          # Ubuntu keeps unprivileged user namespaces from mounting, which the tests' sandbox needs.
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
          make release VERSION="$VERSION" REPOSITORY="$repository" \
            DOWNLOADS="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$VERSION"

      - name: Push and sign the image and the chart
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          pushed=$(go run ./hack/image -version "$VERSION" -push "$REPOSITORY" dist/build/nftproxy_linux_*/nftproxy)
          cosign sign --yes --recursive "$REPOSITORY@${pushed##*@}"
          helm push dist/release/nftproxy-*.tgz "oci://$REPOSITORY/charts"
          cosign sign --yes "$REPOSITORY/charts/nftproxy:${VERSION#v}"

      - name: Sign and publish the files
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          cosign sign-blob --yes --bundle dist/release/checksums.txt.bundle dist/release/checksums.txt
          gh release create "$VERSION" dist/release/* --verify-tag --generate-notes \
            --prerelease=${{ contains(github.ref_name, '-') }}
