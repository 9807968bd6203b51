# Each target sets up what it needs: system packages, .venv and the C++ build. `make help` lists them.

PYTHON ?= python3
VENV ?= $(CURDIR)/.venv
BUILD ?= build/release
JOBS ?= $(shell nproc)

.DEFAULT_GOAL := help
.DELETE_ON_ERROR:
.NOTPARALLEL:
.PHONY: help demo test test-cpp test-python test-approximation test-package lint format microbenchmarks stubs clean \
	fingerprint toolchain test-tools lint-tools extension build

# ---- Tools, for this file and mk/*.mk ----

# $(APT_INSTALL) PACKAGE... installs the Debian packages that are missing, or says how to.
APT_INSTALL := $(CURDIR)/mk/apt-install
# A rule that runs uv lists `| $(UV)` as a prerequisite.
UV := $(CURDIR)/build/uv/bin/uv
# `$(UV) pip install -p ENV $(EDITABLE) .` links python/ into an environment, and compiles nothing.
# Its extension comes from the target `extension`.
EDITABLE := --config-settings-package splitfuse:wheel.cmake=false \
	--config-settings-package splitfuse:editable.mode=inplace -e
VENV_READY := $(VENV)/.ready

# uv trusts only its built-in certificates unless it is shown the machine's.
ifneq ($(wildcard /etc/ssl/certs/ca-certificates.crt),)
export SSL_CERT_FILE ?= /etc/ssl/certs/ca-certificates.crt
endif
export UV_HTTP_TIMEOUT ?= 300
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(JOBS)
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CCACHE_BASEDIR ?= $(CURDIR)
endif

IN_VENV := PATH="$(VENV)/bin:$$PATH"
CONFIGURE := cmake -S . -G Ninja --log-level=WARNING -DSPLITFUSE_BUILD_PYTHON=ON \
	-DPython_EXECUTABLE=$(VENV)/bin/python
WITH_TESTS := -DSPLITFUSE_BUILD_TESTS=ON -DSPLITFUSE_BUILD_EXAMPLES=ON -DSPLITFUSE_WITH_MPI=ON
CPP_FILES = $(shell find benchmarks examples include integrations python/bindings src tests \
	-name '*.[ch]pp' -o -name '*.h')

help:
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | awk -F ':.*## ' '{printf "make %-17s %s\n", $$1, $$2}'

# ---- Set-up ----

toolchain:
	@$(APT_INSTALL) g++ cmake ninja-build
	@$(PYTHON) -c 'import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' \
		2>/dev/null || $(APT_INSTALL) python3-dev python3-venv

test-tools: toolchain
	@$(APT_INSTALL) libgtest-dev libgmock-dev libopenmpi-dev openmpi-bin valgrind

lint-tools: test-tools
	@$(APT_INSTALL) clang clang-format clang-tidy libomp-dev libbenchmark-dev

$(CURDIR)/build/uv/bin/uv: | toolchain
	$(PYTHON) -m venv build/uv
	build/uv/bin/pip install --quiet "uv>=0.9"

$(VENV_READY): pyproject.toml | toolchain $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(VENV)
	@echo "Installing PyTorch and the other Python packages into $(VENV) (about 6 GB the first time)"
	$(UV) pip install --quiet -p $(VENV) --group dev $(EDITABLE) '.[bench]'
	@touch $@

extension: $(VENV_READY)
	$(CONFIGURE) -B $(BUILD)
	cmake --build $(BUILD) --target _core splitfuse_ggml
	cmake --install $(BUILD) --component python --prefix $(CURDIR)/python

build: test-tools $(VENV_READY) ## Build the library, the extension, the tests and the examples
	$(CONFIGURE) -B $(BUILD) $(WITH_TESTS)
	cmake --build $(BUILD)
	cmake --install $(BUILD) --component python --prefix $(CURDIR)/python

# ---- Using and checking ----

demo: extension ## A model answers a question with stock attention and with splitfuse
	$(IN_VENV) python examples/demo.py

test: test-cpp test-python ## The C++ and Python tests

test-cpp: build
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error

test-python: extension
	$(IN_VENV) pytest -q

test-approximation: extension ## approximate=True on two real models at 8,000 tokens (about ten minutes)
	$(IN_VENV) pytest -q -s tests/approximation

test-package: $(VENV_READY) ## Install in every supported way, in new environments
	@$(APT_INSTALL) pkg-config
	$(IN_VENV) UV=$(UV) pytest -q tests/package

lint: lint-tools $(VENV_READY) ## clang-format, ruff, mypy and clang-tidy
	@clang-format --dry-run --Werror $(CPP_FILES)
	$(IN_VENV) ruff format --check
	$(IN_VENV) ruff check
	$(IN_VENV) mypy
	$(CONFIGURE) -B build/lint $(WITH_TESTS) -DSPLITFUSE_BUILD_BENCHMARKS=ON \
		-DCMAKE_CXX_COMPILER=clang++
	run-clang-tidy -quiet -j $(JOBS) -p build/lint -extra-arg=-Wno-unknown-warning-option \
		'^$(CURDIR)/(benchmarks|examples|integrations|python|src|tests)/'

format: $(VENV_READY) ## Format the C++ and the Python
	@$(APT_INSTALL) clang-format
	@clang-format -i $(CPP_FILES)
	$(IN_VENV) ruff check --select I --fix
	$(IN_VENV) ruff format

microbenchmarks: toolchain ## Time the micro-kernels with Google Benchmark
	@$(APT_INSTALL) libbenchmark-dev
	cmake -S . -B build/benchmarks -G Ninja --log-level=WARNING -DSPLITFUSE_BUILD_BENCHMARKS=ON
	cmake --build build/benchmarks
	build/benchmarks/benchmarks/splitfuse_microbenchmarks

fingerprint: build ## Hashes of results and caches, to compare across a change that should keep every bit
	cmake --build $(BUILD) --target splitfuse_fingerprint
	$(BUILD)/tests/cpp/splitfuse_fingerprint

stubs: extension ## Regenerate python/splitfuse/_core.pyi
	$(IN_VENV) python python/bindings/generate_stub.py python/splitfuse/_core.pyi

clean: ## Remove what was built, but not .venv
	rm -rf build dist python/splitfuse/*.so

include $(wildcard mk/*.mk)
