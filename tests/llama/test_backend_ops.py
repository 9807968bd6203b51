"""llama.cpp's own test of the operator, which compares the hooked backend with a reference one."""

import re

import pytest
from llama_programs import BIN, THREADS, run, served_calls

OUR_TYPES = {"f32", "f16", "bf16", "q8_0", "q4_0"}

# Small cases of every type and option, and some of each special kind.
QUICK = "|".join(
    [
        r"hsk=(64|72),.*nr23=\[(1,1|4,3)\],kv=(96|113|128|512),nb=[123],",
        r"hsk=128,.*nr23=\[1,1\],kv=113,nb=(3|32),.*prec=f32",
        r"hsk=65,",
        r"hsk=576,.*kv=113,nb=[13],",
        r"kv=5003,nb=3,",
        r"sinks=1,.*mask_ne23",
        r"hs=64,.*n_cells=.*nb=[13],",
    ]
)


@pytest.mark.parametrize(
    "cases",
    [pytest.param(QUICK, id="quick"), pytest.param(".", id="all", marks=pytest.mark.extended)],
)
def test_every_case_of_our_types_is_served_and_passes(cases):
    options = ("-b", "CPU", "-o", "FLASH_ATTN_EXT", "-p", cases, "-j", THREADS)
    result = run(BIN / "test-backend-ops", *options)
    verdicts = re.findall(
        r"FLASH_ATTN_EXT\((.*)\): (.*)", re.sub(r"\x1b\[[\d;]*m", "", result.stdout)
    )
    types = [set(re.findall(r"type_(?:K|V|KV)=(\w+)", case)) for case, _ in verdicts]
    passed = [each for each, (_, verdict) in zip(types, verdicts, strict=True) if verdict == "OK"]
    num_ours = sum(each <= OUR_TYPES for each in types)

    assert set().union(*types) > OUR_TYPES
    assert sum(each <= OUR_TYPES for each in passed) == num_ours
    assert served_calls(result.stderr) == (num_ours, len(passed))
    print(f"served {num_ours} of the {len(passed)} cases that passed")
