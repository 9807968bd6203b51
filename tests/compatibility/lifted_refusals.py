"""A pytest plug-in: the released tests that pinned a refusal which has since been lifted.

Each must now fail, so this list cannot hide a test that still passes or that no longer exists.
"""

import pytest

# The end of a test's file name and the start of its id, and what happens today.
LIFTED = {
    "test_prompt_files.py::test_what_cannot_be_read_is_explained[ \\x00": (
        "UTF-32 without a byte order mark is read"
    ),
}


def pytest_collection_modifyitems(items):
    for test, reason in LIFTED.items():
        matches = [item for item in items if test in item.nodeid]
        if not matches:
            raise pytest.UsageError(f"the release has no test {test}")
        for item in matches:
            item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
