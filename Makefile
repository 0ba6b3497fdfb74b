# Everything that these need beyond Go, Python, make and a C compiler goes into .venv and .tools.
PYTHON ?= python3
GOLANGCI_LINT_VERSION := 2.12.2
# The oldest and the newest that docs/pytorch.md promises.
TORCH_RELEASES := 2.11 2.16
DIST ?= dist
ARCHITECTURES ?= amd64 arm64

release := $(shell sed -n 's/^const Release = "\(.*\)"/\1/p' internal/version/version.go)
UV ?= .tools/uv/bin/uv
venv := .venv/installed
frameworks := .tools/frameworks/installed
golangci_lint := .tools/golangci-lint-$(GOLANGCI_LINT_VERSION)/bin/golangci-lint

# So that builds, tests and linters share what Go has compiled.
export CGO_ENABLED := 0
# So that they share it with other checkouts too, such as the copy from which the tests build a wheel.
export GOFLAGS := $(filter-out -trimpath,$(shell go env GOFLAGS)) -trimpath

# A cached finding names a file of the checkout that made it. In another checkout, its nolint comment would not be found.
export GOLANGCI_LINT_CACHE := $(abspath .tools/lint-cache)

.PHONY: build native binaries dist test test-native test-go compile-race test-arm64-kernels test-arm64 test-python test-python-waiting test-python-rest test-slow test-frameworks lint format simulate fuzz fuzz-briefly bench gpu soak

build:
	go build -o bin/p2pd ./cmd/p2pd

native:
	$(MAKE) --no-print-directory -C native

binaries:
	for a in $(ARCHITECTURES); do \
		GOOS=linux GOARCH=$$a go build -trimpath -ldflags='-s -w' -o $(DIST)/p2pd-linux-$$a ./cmd/p2pd || exit; \
	done

machines_of = $(subst amd64,x86_64,$(subst arm64,aarch64,$1))
machines := $(call machines_of,$(ARCHITECTURES))
platforms := $(machines:%=manylinux_2_17_%) $(machines:%=musllinux_1_1_%)

# The released plugin is the wheel's, which needs no newer glibc than 2.17.
unpack_plugin = $(PYTHON) -c 'import sys, zipfile; sys.stdout.buffer.write(zipfile.ZipFile(sys.argv[1]).read(sys.argv[2]))' \
	$(DIST)/p2pd_tensor-*-manylinux_*_$(call machines_of,$1).whl p2pd/libnccl-net-p2pd.so >$(DIST)/libnccl-net-p2pd-linux-$1.so

# Needs dpkg-deb.
dist: binaries $(UV)
	rm -f $(DIST)/p2pd_*.deb $(DIST)/p2pd_tensor-*.whl
	for shell in bash zsh fish; do go run -trimpath ./cmd/p2pd completion $$shell >$(DIST)/p2pd.$$shell || exit; done
	for platform in $(platforms); do \
		P2PD_PLATFORM=$$platform GOFLAGS=-trimpath $(UV) build --quiet --wheel python --out-dir $(DIST) || exit; \
	done
	$(foreach a,$(ARCHITECTURES),$(call unpack_plugin,$a) &&) true
	for a in $(ARCHITECTURES); do deploy/debian/build $(DIST) $(release) $$a || exit; done
	cd $(DIST) && sha256sum p2pd* libnccl-net-p2pd-* >SHA256SUMS

# The C tests run beside those of Python, which leave the processor idle much of the time.
test: native $(venv)
	$(MAKE) --no-print-directory --jobs=3 test-python-waiting test-python-rest test-native
	$(MAKE) --no-print-directory test-go

# Their output comes in one piece.
test-native: build
	out=$$(nice $(MAKE) --silent --keep-going -C native test 2>&1); status=$$?; echo "$$out"; exit $$status

# `make lint` vets the code. Left to itself, `go test` would vet every dependency again for each kind of build.
go_test := go test -vet=off

# RACE=1 adds the race detector, which needs a C compiler. The tests of scale and of allocation run only without it.
without_race = $(shell grep -rlx --include='*_test.go' --exclude-dir='.?*' '//go:build !race' .)
# Each of them fills the processor, and together they take twice as long as one after another.
only_those = -p 1 -run '^($(shell grep -ho '^func Test[A-Za-z0-9]*' $(without_race) | cut -c6- | paste -sd'|'))$$' $(sort $(dir $(without_race)))
# So do the client's slowest, which would take the whole check past its 20 minutes. `go test -race ./client` includes them.
slowest := '^Test(CollectivesAlongATree|AFetchIntoAFolderOutlivesKills|KillsAtSeededMoments|ACopyWhoseVersionIsGone|ALongDescriptionIsChecked)'
# So do these simulations and leaves, which start no goroutine. Their code meets the detector in the tests with real daemons.
stepped := $(addprefix p2pd/internal/,collective elastic reduce safetensors schedule simulation stripe transfer)
watched = $(filter-out $(stepped),$(shell go list ./...))
# The detector does not watch the arithmetic of TLS handshakes, which shares nothing and would take most of its time.
arithmetic := edwards25519/... mlkem nistec/... sha3
race := -race $(arithmetic:%=-gcflags=crypto/internal/fips140/%=-race=false)
# Three packages at a time keep two cores busy, since many tests wait.
test-go:
	$(go_test) $(if $(RACE),$(only_those),./...)
	$(if $(RACE),$(go_test) -run $(slowest) ./client)
	$(if $(RACE),$(go_test) $(stepped))
	$(if $(RACE),CGO_ENABLED=1 $(go_test) $(race) -p 3 -skip $(slowest) $(watched))

# This does the compiling for RACE=1 ahead, without the linking that the tests would only repeat.
compile-race:
	CGO_ENABLED=1 go list $(race) -test -export $(watched) >/dev/null

# Both need qemu-user. The first takes the packages whose code differs between architectures.
kernels := ./chunk ./internal/reduce
test-arm64-kernels:
	GOARCH=arm64 go vet $(kernels)
	GOARCH=arm64 $(go_test) -exec qemu-aarch64 $(kernels)

test-arm64: test-arm64-kernels
	GOARCH=arm64 go vet ./...
	GOARCH=arm64 $(go_test) -exec qemu-aarch64 ./internal/schedule ./internal/collective

test-python: native $(venv)
	$(MAKE) --no-print-directory --jobs=2 test-python-waiting test-python-rest

# These mostly wait, on hosts of their own, so they run beside the rest. Their output comes in one piece.
waiting := $(patsubst %,python/tests/test_%.py,networks weights_slow_links pauses black_holes \
	doctor descriptors nat_links nat_members paths_reported relays weights_sites weights_newest)
test-python-waiting:
	out=$$(.venv/bin/pytest $(waiting) 2>&1); status=$$?; echo "$$out"; exit $$status

test-python-rest:
	.venv/bin/pytest python $(addprefix --ignore=,$(waiting))

# These import transformers and peft, so they skip in .venv.
test_real_models := .tools/frameworks/bin/python -m pytest -m slow -k 'language_model or peft or transformers' \
	python/tests/test_weights_torch.py python/tests/test_nested_weights.py

test-slow: build native $(venv) $(frameworks) test-arm64 $(addprefix test-torch-,$(TORCH_RELEASES))
	.venv/bin/pytest python -m slow
	$(test_real_models)
	P2PD_BINARY=$(abspath bin/p2pd) P2PD_BIND=127.0.0.1 .venv/bin/python python/tests/pytorch_suite.py

test-frameworks: native $(frameworks)
	.venv/bin/pytest python/tests/test_run_frameworks.py -m slow
	$(test_real_models)

# The backend's tests on one release of PyTorch, such as test-torch-2.13.
test-torch-%: $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .tools/torch-$*
	$(UV) pip install --quiet --python .tools/torch-$*/bin/python --editable 'python[test]' 'torch==$*.*'
	.tools/torch-$*/bin/pytest python/tests/test_torch_*.py

lint: $(venv) $(golangci_lint)
	$(golangci_lint) run
	go build -o .tools/gen ./internal/reduce/gen && cd .tools && ./gen && for f in loops_amd64.*; do cmp $$f ../internal/reduce/$$f || exit; done
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy --config-file python/pyproject.toml python/src python/*.py bench examples
	$(MAKE) --silent -C native lint

format: $(venv)
	.venv/bin/ruff format
	$(MAKE) --silent -C native format

simulate:
	go test ./internal/simulation -timeout 1h -seeds 100000
	go test ./internal/simulation -timeout 1h -run PlantedInTheDaemon -planted
	go test ./internal/elastic -timeout 1h -run NoStepHasTwoResults -seeds 100000
	go test ./rendezvous -timeout 1h -run 'Promises|Large' -seeds 100000 -nodes 1024

# Both need clang, for the C parsers.
fuzz-briefly:
	$(MAKE) --silent -C native fuzz-briefly

FUZZTIME ?= 20s
fuzz:
	$(MAKE) --silent -C native fuzz FUZZTIME=$(FUZZTIME)
	grep -rHo --include='*_test.go' '^func Fuzz[A-Za-z]*' . | while IFS=': ' read -r file _ name; do \
		go test "$$(dirname "$$file")" -run '^$$' -fuzz "^$$name$$" -fuzztime $(FUZZTIME) -fuzzminimizetime 1x || exit; \
	done

bench: build native $(venv)
	.venv/bin/uv pip install --quiet --python .venv/bin/python --requirements python/pyproject.toml --extra bench
	.venv/bin/python bench/compare.py $(CASES)

# The tests and figures that need a GPU. With none, it rehearses.
gpu: build native $(venv)
	cd bench && ../.venv/bin/python -m gpu $(GPU)

soak: build native $(venv)
	cd bench && ../.venv/bin/python -m soak $(SOAK)

# uv is here for its speed: PyTorch is large.
$(venv): python/pyproject.toml python/hatch_build.py python/editable.py
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet uv
	.venv/bin/uv pip install --quiet --python .venv/bin/python --editable 'python[test,lint]'
	touch $@

# This environment also sees the packages of .venv, so pip leaves PyTorch as it is. Only the slow tests need it.
packages_of = $$($1/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
$(frameworks): python/tests/frameworks/requirements.txt $(venv)
	$(PYTHON) -m venv --without-pip $(@D)
	echo "import site; site.addsitedir('$(call packages_of,.venv)')" >"$(call packages_of,$(@D))/shared.pth"
	DS_BUILD_OPS=0 $(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@

# Apart from .venv, so that a release does not fetch PyTorch.
.tools/uv/bin/uv:
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv

# Compiling it takes minutes.
$(golangci_lint):
ifneq ($(shell command -v micromamba),)
	micromamba create --quiet --yes --prefix $(abspath $(@D)/..) --channel conda-forge golangci-lint=$(GOLANGCI_LINT_VERSION)
else
	GOBIN=$(abspath $(@D)) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(GOLANGCI_LINT_VERSION)
endif
