import pytest

pytest.register_assert_rewrite("llama_programs")


def pytest_configure(config):
    config.addinivalue_line("markers", "extended: left to `make test-llama-all`")
