# The archives and their SBOMs. "make release" runs this, and adds the image, the chart and the checksums.
version: 2
project_name: nftproxy
dist: dist/build

snapshot:
  version_template: "{{ .Env.VERSION }}"

builds:
  - &build
    id: nftproxy
    binary: nftproxy
    main: ./cmd/proxy
    goos: [linux]
    goarch: [amd64, arm64]
    env: [CGO_ENABLED=0]
    flags: [-trimpath]
    ldflags: ["-s -w -X main.version={{ .Version }}"]
    mod_timestamp: "{{ .CommitTimestamp }}"
  - <<: *build
    id: kubectl-nftproxy
    binary: kubectl-nftproxy
    main: ./cmd/kubectl-nftproxy
    goos: [linux, darwin, windows]

archives:
  - id: nftproxy
    ids: [nftproxy]
    name_template: &name "{{ .Binary }}_{{ .Version }}_{{ .Os }}_{{ .Arch }}"
    files: [LICENSE, README.md, CHANGELOG.md, docs/*, examples/*.yaml, deploy/nftproxy.yaml, deploy/kube-proxy-*.yaml, deploy/swap-*.yaml, deploy/upgrade.yaml]
  - id: kubectl-nftproxy
    ids: [kubectl-nftproxy]
    name_template: *name
    files: [LICENSE]
    format_overrides: [{goos: windows, formats: [zip]}]

sboms:
  - artifacts: archive
    documents: ["{{ .ArtifactName }}.spdx.json"]
    args: [$artifact, --output, spdx-json=$document]
    env: [SYFT_CHECK_FOR_APP_UPDATE=false]

checksum:
  disable: true
release:
  disable: true
