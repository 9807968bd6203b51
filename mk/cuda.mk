# The CUDA back end, with a GPU and without: see docs/cuda.md.

.PHONY: test-cuda-emulated test-cuda-faults check-cuda-layouts test-cuda bench-cuda \
	cuda-extension

CUDA_BUILD := build/cuda
# nvcc comes from PATH, or else from NVIDIA's Python packages.
NVCC_PACKAGES := $(CURDIR)/build/nvcc
PACKAGED_NVCC := $(NVCC_PACKAGES)/nvidia/cu13/bin/nvcc
NVCC ?= $(or $(shell command -v nvcc),$(PACKAGED_NVCC))
# On a GPU machine: a Python that has PyTorch, nanobind, pytest, Typer and Rich.
CUDA_PYTHON ?= $(or $(wildcard $(VENV)/bin/python),$(shell command -v $(PYTHON)))
CUDA_STRICT := OFF
HAS_GOOGLETEST = $(shell echo | $(CXX) -x c++ -E -include gtest/gtest.h - >/dev/null 2>&1 && echo ON)

# $(call PACKAGE_IN,FOLDER,MODULE) makes FOLDER/splitfuse: today's Python files with that extension.
PACKAGE_IN = rm -rf $(1) && mkdir -p $(1) && cp -r python/splitfuse $(1) && \
	rm -f $(1)/splitfuse/_core*.so && cp $(2) $(1)/splitfuse && \
	cp tests/cuda/prefer_this_package.py $(1)/sitecustomize.py
WITH_CUDA := PYTHONPATH=$(CURDIR)/$(CUDA_BUILD)/package
CUDA_PYTEST = $(CUDA_PYTHON) -m pytest -q -p no:cacheprovider

$(PACKAGED_NVCC): | $(VENV_READY) $(UV)
	$(UV) pip install --quiet -p $(VENV) --target $(NVCC_PACKAGES) \
		'cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]==13.0.2'
	ln -s lib $(NVCC_PACKAGES)/nvidia/cu13/lib64  # Where nvcc looks.

# The CPU only serves the self-check here, so its vector targets are left out.
cuda-extension: | $(filter $(PACKAGED_NVCC),$(NVCC))
	cmake -S . -B $(CUDA_BUILD) -G Ninja --log-level=WARNING -DSPLITFUSE_WITH_CUDA=ON \
		-DSPLITFUSE_CUDA_STRICT=$(CUDA_STRICT) -DCMAKE_CUDA_COMPILER=$(NVCC) -DSPLITFUSE_SKIP_TARGETS='avx|amx' \
		-DSPLITFUSE_BUILD_PYTHON=ON -DPython_EXECUTABLE=$(CUDA_PYTHON) \
		-DSPLITFUSE_BUILD_TESTS=$(or $(HAS_GOOGLETEST),OFF)
	cmake --build $(CUDA_BUILD) --target _core $(if $(HAS_GOOGLETEST),splitfuse_cuda_tests)
	$(call PACKAGE_IN,$(CUDA_BUILD)/package,$(CUDA_BUILD)/python/bindings/_core*.so)

# ---- Without a GPU ----

test-cuda-emulated: build ## The CUDA tests on the emulator, and nvcc for sm_80 and sm_90 without spills
	cmake --build $(BUILD) --target splitfuse_emulated_tests splitfuse_emulated_core
	$(BUILD)/tests/cuda/splitfuse_emulated_tests --gtest_brief=1
	$(call PACKAGE_IN,$(BUILD)/emulated,$(BUILD)/tests/cuda/_core*.so)
	PYTHONPATH=$(abspath $(BUILD))/emulated $(CUDA_PYTEST) tests/cuda/python
	$(MAKE) cuda-extension CUDA_STRICT=ON
	$(WITH_CUDA) CUDA_VISIBLE_DEVICES= $(CUDA_PYTEST) tests/cuda/test_without_gpu.py

test-cuda-faults: build ## Plant faults in the CUDA back end, and see that the emulator's tests catch each
	cmake --build $(BUILD) --target splitfuse_planted_tests
	$(IN_VENV) python tests/cuda/planted_faults.py run $(BUILD)/tests/cuda/splitfuse_planted_tests

CUTLASS := $(CURDIR)/build/cutlass
check-cuda-layouts: | $(VENV_READY) $(UV) $(filter $(PACKAGED_NVCC),$(NVCC)) ## Compare the emulator's fragments and our PTX with CuTe's
	$(UV) pip install --quiet -p $(VENV) --target $(CUTLASS) --no-deps nvidia-cutlass==4.2.0.0
	$(IN_VENV) python tests/cuda/compare_with_cute.py $(NVCC) $(CUTLASS)/cutlass_library/source/include

# ---- On a GPU. These download and install nothing. ----

# Without PyTorch's pool, each tensor ends where its allocation does.
SANITIZED = $(WITH_CUDA) PYTORCH_NO_CUDA_MEMORY_CACHING=1 SPLITFUSE_TEST_SCALE=0.05 compute-sanitizer \
	--error-exitcode 1 --report-api-errors no --kernel-name kns=splitfuse --tool $(1) \
	$(CUDA_PYTEST) tests/cuda/python/test_promises.py tests/cuda/python/test_caches.py

test-cuda: cuda-extension ## On a GPU: build, test, run compute-sanitizer, and time
	$(WITH_CUDA) $(CUDA_PYTEST) tests/cuda/python
	$(if $(HAS_GOOGLETEST),$(CUDA_BUILD)/tests/cuda/splitfuse_cuda_tests --gtest_brief=1, \
		@echo "The C++ tests are left out: there is no GoogleTest")
	$(call SANITIZED,memcheck)
	$(call SANITIZED,racecheck)
	$(MAKE) bench-cuda

# Options for it, such as `BENCH="prefill --markdown"`.
BENCH ?=
bench-cuda: cuda-extension ## On a GPU: splitfuse bench --device cuda
	$(WITH_CUDA) $(CUDA_PYTHON) -m splitfuse bench --device cuda $(BENCH)
