# Programs keep working: the released tests and examples, run against today's library.

.PHONY: test-compatibility

RELEASED := 8d1ae62
RELEASED_DIR := $(CURDIR)/build/released
# The slowest tests. While they are as released, `make test` runs the very same ones.
REAL_MODELS := tests/python/huggingface/test_real_models.py
SKIP_UNCHANGED = $(shell git diff --quiet $(RELEASED) -- $(REAL_MODELS) && echo --ignore=$(REAL_MODELS))

test-compatibility: build ## The Python tests and C++ examples of the last release, on today's library
	rm -rf $(RELEASED_DIR) && mkdir -p $(RELEASED_DIR)
	git archive $(RELEASED) README.md LICENSE pyproject.toml benchmarks cmake docs examples tests/python \
		| tar -x -C $(RELEASED_DIR)
	ln -s $(CURDIR)/python $(RELEASED_DIR)/python
	cmake --install $(BUILD) --prefix $(RELEASED_DIR)/prefix >/dev/null
	cmake -S tests/compatibility -B $(RELEASED_DIR)/build -G Ninja --log-level=WARNING \
		-DRELEASED=$(RELEASED_DIR) -DCMAKE_PREFIX_PATH=$(RELEASED_DIR)/prefix
	cmake --build $(RELEASED_DIR)/build
	ctest --test-dir $(RELEASED_DIR)/build --output-on-failure --no-tests=error
	cd $(RELEASED_DIR) && $(IN_VENV) PYTHONPATH=$(CURDIR)/tests/compatibility \
		pytest -q -p lifted_refusals $(SKIP_UNCHANGED) $(PYTEST_FLAGS)
