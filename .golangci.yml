version: "2"
run:
  timeout: 10m
  allow-parallel-runners: true
  build-tags: [e2e, metallb, release, soak, vm]
linters:
  default: standard
  enable: [bodyclose, copyloopvar, errorlint, gocritic, misspell, nolintlint, unconvert, unparam, usestdlibvars]
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/nftproxy/nftproxy]
