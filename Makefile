# Everything that these need beyond Go, Python and make goes into .venv and .tools.
PYTHON ?= python3
GOLANGCI_LINT_VERSION := v2.15.0

venv := .venv/installed
golangci_lint := .tools/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint

.PHONY: build test test-go test-arm64 test-python test-slow lint simulate fuzz bench

build:
	CGO_ENABLED=0 go build -o bin/p2pd ./cmd/p2pd

test: test-go test-python

# RACE=1 adds the race detector, which needs a C compiler. The tests of scale and of allocation run only without it.
test-go:
	go test ./...
	$(if $(RACE),go test -race ./...)

# Needs qemu-user.
test-arm64:
	GOARCH=arm64 go test -exec qemu-aarch64 ./chunk ./internal/reduce ./internal/schedule ./internal/collective

test-python: $(venv)
	.venv/bin/pytest python

test-slow: build $(venv)
	.venv/bin/pytest python -m slow
	P2PD_BINARY=$(abspath bin/p2pd) P2PD_BIND=127.0.0.1 .venv/bin/python python/tests/pytorch_suite.py

lint: $(venv) $(golangci_lint)
	$(golangci_lint) run
	GOARCH=arm64 go vet ./...
	go build -o .tools/gen ./internal/reduce/gen && cd .tools && ./gen && for f in loops_amd64.*; do cmp $$f ../internal/reduce/$$f || exit; done
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy --config-file python/pyproject.toml python/src python/hatch_build.py bench examples

simulate:
	go test ./internal/simulation -timeout 1h -seeds 100000

FUZZTIME ?= 20s
fuzz:
	grep -rHo --include='*_test.go' '^func Fuzz[A-Za-z]*' . | while IFS=': ' read -r file _ name; do \
		go test "$$(dirname "$$file")" -run '^$$' -fuzz "^$$name$$" -fuzztime $(FUZZTIME) || exit; \
	done

bench: build $(venv)
	.venv/bin/python bench/compare.py $(CASES)

# uv is here for its speed: PyTorch is large.
$(venv): python/pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet uv
	.venv/bin/uv pip install --quiet --python .venv/bin/python --editable 'python[test,lint]'
	touch $@

$(golangci_lint):
	GOBIN=$(abspath $(@D)) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)
