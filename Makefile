GO      ?= go
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)

# hack/install-tools.sh puts what the machine lacks in .tools/bin.
export PATH := $(PATH):/usr/sbin:/sbin:$(CURDIR)/.tools/bin

# The race detector needs cgo, and so a C compiler.
RACE ?= $(shell [ "$$($(GO) env CGO_ENABLED)" = 1 ] && command -v "$$($(GO) env CC)" >/dev/null && echo -race)

# Tests that run the daemon take this binary, so that it is built only once.
WITH_BINARY = NFTPROXY_BIN=$(CURDIR)/bin/nftproxy

.DEFAULT_GOAL := build
.PHONY: build test lint e2e demo help

build: ## Build the static binary bin/nftproxy
	CGO_ENABLED=0 $(GO) build -ldflags '-X main.version=$(VERSION)' -o bin/nftproxy ./cmd/proxy

test: build ## Run the unit tests and the real-kernel tests, in namespaces
	@command -v nft >/dev/null || echo 'warning: nft is not installed (package nftables); the tests that list rules with it will fail' >&2
	$(WITH_BINARY) $(GO) test $(RACE) ./...

lint: ## Run golangci-lint, and go vet with every build tag
	@hack/install-tools.sh golangci-lint
	golangci-lint run ./...
	$(GO) vet ./...
	$(GO) vet -tags e2e,soak,vm ./...

e2e: build ## Run nftproxy and kube-proxy against a real API server, installing what is missing
	@hack/install-tools.sh
	$(WITH_BINARY) GO=$(GO) hack/test-tag.sh e2e

demo: build ## Show the daemon at work in throwaway namespaces
	@$(WITH_BINARY) CGO_ENABLED=0 $(GO) run ./test/demo

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  %-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)
