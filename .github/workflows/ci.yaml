name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call: # a release runs it first

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the version comes from the tags
          persist-credentials: false
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # Ubuntu keeps unprivileged user namespaces from mounting, which the tests' sandbox needs.
      - name: Lint and test
        run: sudo --preserve-env env "PATH=$PATH" .ci/run
