BIN := $(CURDIR)/.bin
LINT_VERSION := v2.15.0
LINT := $(BIN)/golangci-lint-$(LINT_VERSION)
APIDIFF_VERSION := v0.0.0-20261211212107-2c960c75c82f
APIDIFF := $(BIN)/apidiff-$(APIDIFF_VERSION)
# The commit whose API every later one keeps.
RELEASE := 11a6d9f
SERVERS := $(BIN)/etcd-3.4 $(BIN)/etcd-3.5 $(BIN)/kine
CLIENTS := $(BIN)/etcdctl $(BIN)/etcd3
CONTRACT := ./watchstream/internal/tests/contract
# The tests of the contract that take their server from eachTarget, and so can go through the proxy.
ON_ANY_SERVER = $(shell awk '/^func /{name = $$2; sub(/[^A-Za-z0-9_].*/, "", name)} name ~ /^Test/ && /(keep|eachTarget).t,/{print name}' $(CONTRACT)/*_test.go | paste -sd '|')

# How long `make soak` runs each chaos test, and `make fuzz` the fuzzer.
SOAK ?= 20m
FUZZ ?= 1m
# Which benchmarks `make bench` runs.
BENCH ?= .

.PHONY: test test-all test-etcd37 test-proxy test-client35 test-footprint lint compat bench stress soak fuzz interop tidy

# The contract takes longest, so it starts first.
test:
	go test -race -short -timeout 20m $(CONTRACT) ./...

test-all:
	go test -race -timeout 20m $(CONTRACT) ./...

test-etcd37:
	GOFLAGS="$(GOFLAGS) -modfile=$(CURDIR)/.ci/etcd37.mod" $(MAKE) test-all

test-proxy:
	WATCHPROXY=1 go test -race -timeout 20m -run '^($(ON_ANY_SERVER)|TestChaosThroughWatchproxy)$$' $(CONTRACT)

test-client35: $(BIN)/etcd-3.5
	.ci/client35 $<

test-footprint:
	.ci/footprint

lint: $(LINT)
	$(LINT) run ./...

compat: $(APIDIFF)
	.ci/compat $(APIDIFF) $(RELEASE)

bench:
	go test -run '^$$' -bench '$(BENCH)' -benchtime 1x -timeout 90m ./watchstream/internal/tests/bench

stress:
	go run ./cmd/stress

soak:
	FLEET=10000 go test -count 1 -v -run TestFleet ./watchstream/internal/tests/sim
	SOAK=$(SOAK) go test -count 1 -v -timeout 0 -run 'TestSoak|TestChaos$$' $(CONTRACT)
	SOAK=$(SOAK) go test -count 1 -v -timeout 0 -run Chaos ./watchstream/internal/tests/informer

fuzz:
	go test -run '^$$' -fuzz FuzzResponses -fuzztime $(FUZZ) ./watchstream/internal/engine

interop: $(SERVERS) $(CLIENTS)
	INTEROP_BIN=$(BIN) go test -race -count 1 -timeout 20m -tags interop -run '^($(ON_ANY_SERVER)|TestInterop.*)$$' $(CONTRACT) ./cmd/watchproxy
	INTEROP_BIN=$(BIN) WATCHPROXY=1 go test -race -count 1 -timeout 20m -tags interop -run '^TestKeep' $(CONTRACT)

# The second modfile is the first with etcd raised, so run this after any change of dependencies.
tidy:
	go mod tidy
	cp go.mod .ci/etcd37.mod
	cp go.sum .ci/etcd37.sum
	go get -modfile .ci/etcd37.mod $(foreach m,api client client/pkg etcdutl pkg server,go.etcd.io/etcd/$(m)/v3@v3.7.5)
	go mod tidy -modfile .ci/etcd37.mod

$(LINT):
	GOBIN=$(BIN) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)
	mv $(BIN)/golangci-lint $@

$(APIDIFF):
	GOBIN=$(BIN) go install golang.org/x/exp/cmd/apidiff@$(APIDIFF_VERSION)
	mv $(BIN)/apidiff $@

$(SERVERS) $(CLIENTS):
	.ci/install-server $@
