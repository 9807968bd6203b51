# `make test` traces the Ascend operators without generating code for them.

.PHONY: test-ascend-inductor

test-ascend-inductor: extension ## Every Ascend operator under torch.compile's default backend
	$(IN_VENV) SPLITFUSE_TEST_BACKEND=inductor pytest -q -p splitfuse.ascend.pytest_plugin \
		-o "pythonpath=tests/python tests/python/ascend" tests/python/ascend/installed/traced_operators.py
