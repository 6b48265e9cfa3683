BIN := $(CURDIR)/.bin
LINT_VERSION := v2.15.0
LINT := $(BIN)/golangci-lint-$(LINT_VERSION)
APIDIFF_VERSION := v0.0.0-20261211212107-2c960c75c82f
APIDIFF := $(BIN)/apidiff-$(APIDIFF_VERSION)
# The commit whose API every later one keeps.
RELEASE := c21d3e0
SERVERS := $(BIN)/etcd-3.4 $(BIN)/etcd-3.5 $(BIN)/kine
CLIENTS := $(BIN)/etcdctl $(BIN)/etcd3 $(BIN)/etcd3gw $(BIN)/kube-apiserver
CONTRACT := ./watchstream/internal/tests/contract
COMPARE := ./watchstream/internal/tests/compare
# The packages with tests whose names begin in a given way. Linking the others would take longer than the tests.
having = $(sort $(dir $(shell grep -rlE --include='*_test.go' '^func $(1)' ./cmd ./embedtest ./watchstream)))
# The tests of the contract that can run on any server, and so also through the proxy.
ON_ANY_SERVER := Keep|(Load)?OnAnyServer
ETCD37 := GOFLAGS="$(GOFLAGS) -modfile=$(CURDIR)/.ci/etcd37.mod"

# The race detector would sleep for a second at the end of each package, and makes garbage collection and
# password hashing slow. The hashing shares no memory, so nothing is lost if it goes unwatched.
RACE := GORACE=atexit_sleep_ms=0 GOGC=400 go test -race -gcflags=golang.org/x/crypto/blowfish=-race=false -timeout 20m
# Packages run side by side. If each had every core, a third of the time would go on waking idle threads.
CPU ?= $(shell echo $$(( ($$(getconf _NPROCESSORS_ONLN) + 1) / 2 )))

# How long `make compare` tries seeds, `make soak` runs each chaos test, and `make fuzz` the fuzzer.
COMPARE_FOR ?= 2m
SOAK ?= 20m
FUZZ ?= 1m
# Which benchmarks `make bench` runs.
BENCH ?= .

.PHONY: test test-load test-etcd37 test-proxy test-client35 test-footprint test-alerts lint compat bench stress compare soak fuzz interop tidy

# The contract takes longest, so it starts first. The race detector makes a cluster in virtual time eight times
# as slow, so it sees the long scenarios in test-load and test-etcd37.
test:
	$(RACE) -short -cpu $(CPU) -skip '^TestLong' $(CONTRACT) ./...
	go test -run '^TestLong' $(call having,TestLong)

# The model fleet has one goroutine, so the race detector would only slow it.
test-load:
	$(RACE) -run '^TestLo(ad|ng)' -skip '^TestLoadFleet' $(CONTRACT) $(call having,TestLo(ad|ng))
	go test -run '^TestLoadFleet' $(call having,TestLoadFleet)

test-etcd37:
	$(ETCD37) $(RACE) -short -cpu $(CPU) $(CONTRACT) ./...
	$(ETCD37) $(RACE) -run '^TestLoad.*Storm' $(call having,TestLoad.*Storm)

# The race detector makes the largest storm twenty times as slow. The chaos has storms too.
test-proxy:
	WATCHPROXY=1 $(RACE) -run '^Test($(ON_ANY_SERVER)|LoadChaosThroughWatchproxy)' -skip CancelStorm $(CONTRACT)
	WATCHPROXY=1 go test -run CancelStorm $(CONTRACT)

test-client35: $(BIN)/etcd-3.5
	.ci/client35 $<

test-footprint:
	.ci/footprint

test-alerts: $(BIN)/promtool
	.ci/alerts $<

lint: $(LINT)
	$(LINT) run ./...

compat: $(APIDIFF)
	.ci/compat $(APIDIFF) $(RELEASE)

bench: $(BIN)/etcd-3.5 $(BIN)/kube-apiserver
	go test -run '^$$' -bench '$(BENCH)' -benchtime 1x -timeout 90m ./watchstream/internal/tests/bench
	go test -p 1 -run '^$$' -bench '$(BENCH)' ./watchstream/internal/tests/informer ./watchstream/keyed ./embedtest
	INTEROP_BIN=$(BIN) go test -run '^$$' -bench '$(BENCH)' -benchtime 1x -tags interop ./cmd/watchproxy

stress:
	go run ./cmd/stress

compare:
	COMPARE_FOR=$(COMPARE_FOR) COMPARE_FROM=100 go test -count 1 -timeout 0 -run TestLongSeeds $(COMPARE)

soak:
	COMPARE_SEEDS=3000 COMPARE_FROM=1000 go test -count 1 -timeout 0 -run TestLongSeeds $(COMPARE)
	SCHEDULES=100000 go test -count 1 -v -timeout 0 -run TestSimulation ./watchstream/internal/tests/sim
	FLEET=10000 go test -count 1 -v -timeout 0 -run TestLoadFleet ./watchstream/internal/...
	SOAK=$(SOAK) go test -count 1 -v -timeout 0 -run 'TestSoak|TestLoadChaos$$' $(CONTRACT)
	SOAK=$(SOAK) go test -count 1 -v -timeout 0 -run Chaos ./watchstream/internal/tests/informer

fuzz:
	go test -run '^$$' -fuzz FuzzResponses -fuzztime $(FUZZ) ./watchstream/internal/engine

interop: $(SERVERS) $(CLIENTS)
	INTEROP_BIN=$(BIN) $(RACE) -count 1 -parallel 6 -tags interop -run '^Test($(ON_ANY_SERVER)|Interop)' $(CONTRACT) ./cmd/watchproxy
	INTEROP_BIN=$(BIN) WATCHPROXY=1 $(RACE) -count 1 -parallel 6 -tags interop -run '^TestKeep' $(CONTRACT)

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

$(SERVERS) $(CLIENTS) $(BIN)/promtool:
	.ci/install-server $@
