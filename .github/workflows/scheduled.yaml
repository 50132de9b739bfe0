name: Scheduled

# These take too long for every change.
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  slow:
    name: ${{ matrix.command }}
    strategy:
      fail-fast: false
      matrix:
        command:
          - make soak DURATION=1h
          - make test-oldkernel KERNEL=5.10
          - make test-oldkernel KERNEL=6.1
          - make test-oldkernel KERNEL=6.12
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    container:
      image: buildpack-deps:bookworm
      options: --privileged
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # for the released versions, which the tests upgrade from
          persist-credentials: false
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Test
        run: |
          git config --global --add safe.directory "$PWD"
          ${{ matrix.command }}
