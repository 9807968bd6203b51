"""Instruction counts of small calls. Unlike times, they are the same on a busy machine."""

import os
import re
import subprocess

import pytest

# With GCC 12 and the avx2 kernels. After a change that is meant to move one, write the new count.
COUNTS = {
    "overhead": 30_200,
    "decode": 542_000,
    "decode-int8": 676_000,
    "verify": 1_950_000,
    "prefill": 13_140_000,
    "prefill-float32": 14_060_000,
}


@pytest.mark.parametrize(("call", "expected"), COUNTS.items())
def test_a_call_takes_as_many_instructions_as_before(call, expected, tmp_path):
    profile = tmp_path / "callgrind.out"
    callgrind = ["valgrind", "-q", "--tool=callgrind", "--instr-atstart=no"]
    program = os.environ["SMALL_CALLS"]
    subprocess.run([*callgrind, f"--callgrind-out-file={profile}", program, call], check=True)
    counted = int(re.search(r"^totals: (\d+)", profile.read_text(), re.MULTILINE)[1])
    assert counted == pytest.approx(expected, rel=0.05), f"see callgrind_annotate {profile}"
