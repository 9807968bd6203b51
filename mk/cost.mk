# A guard against slow-downs that needs no quiet machine.

.PHONY: test-instructions

test-instructions: build ## Instruction counts of small calls, under callgrind (GCC 12, AVX2)
	cmake --build $(BUILD) --target splitfuse_small_calls
	$(IN_VENV) SMALL_CALLS=$(BUILD)/tests/cpp/splitfuse_small_calls pytest -q tests/cost
