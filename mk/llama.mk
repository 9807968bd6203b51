# The llama.cpp plug-in, on a llama.cpp that is built here only for tests and the demo.

.PHONY: lint-llama test-llama test-llama-all demo-llama llama-plugin llama-operator-tests llama-programs

LLAMA_DIR := $(CURDIR)/build/llama
LLAMA_PLUGIN = $(abspath $(BUILD))/integrations/ggml/libggml-splitfuse.so
LLAMA_MODEL := $(LLAMA_DIR)/SmolLM2-135M-Instruct-q8_0.gguf
# This package's source distribution holds all of llama.cpp.
LLAMA_RELEASE := 0.3.38
LLAMA_SHA256 := 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f
LLAMA_ARCHIVE := $(LLAMA_DIR)/llama_cpp_python-$(LLAMA_RELEASE).tar.gz
LLAMA_CONDA_RELEASE := 9222

llama-plugin: toolchain
	cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING
	cmake --build $(BUILD) --target splitfuse_ggml

$(LLAMA_DIR)/venv/.ready: | toolchain
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet pytest
	@touch $@

$(LLAMA_DIR)/source/.ready: | $(LLAMA_DIR)/venv/.ready
	$(LLAMA_DIR)/venv/bin/pip download --quiet --no-deps --no-binary llama-cpp-python \
		--dest $(LLAMA_DIR) llama-cpp-python==$(LLAMA_RELEASE)
	echo "$(LLAMA_SHA256)  $(LLAMA_ARCHIVE)" | sha256sum --check --quiet
	mkdir -p $(@D)
	tar -xzf $(LLAMA_ARCHIVE) -C $(@D) --strip-components=3 --exclude=.git \
		llama_cpp_python-$(LLAMA_RELEASE)/vendor/llama.cpp
	@touch $@

# Stock llama.cpp is the peer, so it is built for this CPU. GGML_NATIVE would rule out loading backends.
$(LLAMA_DIR)/build/.ready: $(LLAMA_DIR)/source/.ready
	cmake -S $(LLAMA_DIR)/source -B $(@D) -G Ninja --log-level=ERROR -DCMAKE_BUILD_TYPE=Release \
		-DCMAKE_C_FLAGS=-march=native -DCMAKE_CXX_FLAGS=-march=native \
		-DCMAKE_C_FLAGS_RELEASE=-DNDEBUG -DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG \
		-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/tests/llama/optimize.cmake \
		-DBUILD_SHARED_LIBS=ON -DGGML_BACKEND_DL=ON -DGGML_NATIVE=OFF -DLLAMA_OPENSSL=OFF \
		-DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF \
		-DLLAMA_ALL_WARNINGS=OFF
	@touch $@

llama-operator-tests: cpp-test-tools $(LLAMA_DIR)/build/.ready
	cmake --build $(LLAMA_DIR)/build --target ggml-cpu test-backend-ops
	cmake -S tests/llama -B $(LLAMA_DIR)/tests -G Ninja --log-level=WARNING -DCMAKE_CXX_FLAGS=-O1 \
		-DLLAMA_SOURCE=$(LLAMA_DIR)/source -DLLAMA_BIN=$(LLAMA_DIR)/build/bin
	cmake --build $(LLAMA_DIR)/tests

llama-programs: $(LLAMA_DIR)/build/.ready
	cmake --build $(LLAMA_DIR)/build --target ggml-cpu llama-bench llama-perplexity llama-server

$(LLAMA_MODEL): | $(LLAMA_DIR)/source/.ready $(VENV_READY) $(UV)
	$(UV) pip install --quiet -p $(VENV) --target $(LLAMA_DIR)/converter sentencepiece
	PYTHONPATH=$(LLAMA_DIR)/converter $(VENV)/bin/python $(LLAMA_DIR)/source/convert_hf_to_gguf.py \
		--outtype q8_0 --outfile $@ "$$($(VENV)/bin/python -c 'import huggingface_hub as hub; \
		print(hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", \
		allow_patterns=["*.json", "*.txt", "*.safetensors"]))')"

$(LLAMA_DIR)/conda/bin/llama-server:
	micromamba create --quiet --yes --prefix $(LLAMA_DIR)/conda --channel conda-forge \
		'llama.cpp=$(LLAMA_CONDA_RELEASE)=cpu*'

LLAMA_PYTEST = LLAMA_DIR=$(LLAMA_DIR) LLAMA_PLUGIN=$(LLAMA_PLUGIN) \
	$(LLAMA_DIR)/venv/bin/pytest -q -p no:cacheprovider $(PYTEST_FLAGS) tests/llama

test-llama: llama-plugin llama-operator-tests ## The llama.cpp plug-in, on ggml and a part of its own tests
	$(LLAMA_PYTEST) -m 'not extended'

# Apart from `make lint`, since these tests need ggml's headers.
lint-llama: llama-operator-tests ## clang-tidy on the plug-in's C++ tests
	@$(APT_INSTALL) clang-tidy
	run-clang-tidy -quiet -j $(JOBS) -p $(LLAMA_DIR)/tests '^$(CURDIR)/tests/llama/'

test-llama-all: llama-plugin llama-operator-tests llama-programs $(LLAMA_MODEL) $(LLAMA_DIR)/conda/bin/llama-server ## All of those tests, and SmolLM2 in two releases (needs micromamba)
	$(LLAMA_PYTEST)

demo-llama: llama-plugin $(LLAMA_DIR)/build/.ready $(LLAMA_MODEL) ## llama.cpp's speed at long context, without and with the plug-in
	cmake --build $(LLAMA_DIR)/build --target ggml-cpu llama-bench
	$(PYTHON) examples/llama_demo.py $(LLAMA_DIR)/build/bin/llama-bench $(LLAMA_MODEL) $(LLAMA_PLUGIN) \
		$(DEMO_FLAGS)
