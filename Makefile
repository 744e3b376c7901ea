LINTER_VERSION := v2.15.0
CACHE := $(or $(TAILRACE_CACHE),$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/tailrace)
LINTER := $(CACHE)/golangci-lint-$(LINTER_VERSION)/golangci-lint
# The race detector also checks each unsafe pointer, and SQLite, translated from C, has little else.
RACE := -race -gcflags=modernc.org/...=-d=checkptr=0

.PHONY: help test browser lint chaos fuzz bench interop dist

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "make %-7s %s\n", $$1, $$2 }' Makefile

test: ## Run every test with -race, on real brokers; ARGS go to go test
	scripts/with-brokers rabbitmq rabbitmq3 kafka nats redis postgres -- go test $(RACE) -count=1 -parallel 8 -timeout 15m $(or $(ARGS),./...)

browser: ## Test the console in headless Chromium, from PATH or TAILRACE_CHROMIUM; ARGS='-screenshots DIR' pictures every page
	scripts/with-brokers rabbitmq -- go test -C triage/console/browsertest -count=1 -timeout 15m . $(ARGS)

lint: $(LINTER) ## Run go vet and golangci-lint on all code
	go vet ./... && $(LINTER) run
	cd bench && go vet ./... && $(LINTER) run
	cd triage/console/browsertest && go vet ./... && $(LINTER) run

chaos: ## Run 100,000 messages and 50 faults on every durable broker; ARGS as in ARGS='-seed 7 -run SQLite'
	scripts/with-brokers -- go test -count=1 -v -parallel 4 -timeout 60m ./internal/chaos -messages 100000 -faults 50 $(ARGS)

fuzz: ## Fuzz the header readers; ARGS as in ARGS='-fuzztime 10m'
	go test ./deadletter -run '^$$' -fuzz FuzzReaders -fuzztime 10s -fuzzminimizetime 10x $(ARGS)

bench: ## Time Tailrace beside its peers; narrow it as in BROKERS=kafka ARGS='-only clean', or give ARGS=-untuned
	scripts/bench $(ARGS)

interop: ## Read and replay the dead letters of real Spring, Connect and Streams; ARGS=-capture renews the fixtures
	mvn --quiet --batch-mode --file interop/pom.xml compile
	scripts/with-brokers kafka rabbitmq -- go test -count=1 -v -timeout 15m ./interop -java $(ARGS)

dist: ## Build the command's archives into dist/; others as in TARGETS='linux/arm64 darwin/amd64 windows/arm64'
	scripts/dist $(TARGETS)

$(LINTER):
	GOBIN=$(dir $@) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINTER_VERSION)
