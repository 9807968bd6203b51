"""A pytest plug-in: the released tests that pinned a refusal which has since been lifted.

Each must now fail, so this list cannot hide a test that still passes or that no longer exists.
"""

import os

import pytest

# The end of a test's file name and the start of its id, and what happens today.
LIFTED = {
    "test_prompt_files.py::test_what_cannot_be_read_is_explained[ \\x00": (
        "UTF-32 without a byte order mark is read"
    ),
    "test_bench_runner.py::test_the_reference_and_splitfuse_agree_with_the_oracle[int8": (
        "the benchmark's private inputs are rounded by the cache, and no longer beforehand"
    ),
    "test_ascend_fused.py::test_packed_fusion_attention": (
        "softmax_max is the largest score, as on an NPU, and no longer the LSE"
    ),
}

# The same for the tests that this released test runs in a pytest of its own.
STARTS_PYTEST = "test_code_written_for_an_npu"
LIFTED_IN_CHILD = {
    "stand_ins.py::test_what_is_out_of_scope_is_refused_by_name": "NPU graphs are captured",
}


@pytest.fixture(autouse=True)
def reach_the_child(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.node.name == STARTS_PYTEST:
            patch.setenv("PYTEST_PLUGINS", __name__)
        yield


def pytest_collection_modifyitems(items):
    is_child = os.environ.get("PYTEST_PLUGINS") == __name__
    for test, reason in (LIFTED_IN_CHILD if is_child else LIFTED).items():
        matches = [item for item in items if test in item.nodeid]
        if not matches:
            raise pytest.UsageError(f"the release has no test {test}")
        for item in matches:
            item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
