"""The `selected` workloads time what they say, and a wrong choice of keys is caught."""

from dataclasses import replace

import pytest

from splitfuse.bench import ours
from splitfuse.bench.case import Case, requests
from splitfuse.bench.inputs import make_inputs
from splitfuse.bench.reference import Reference

SPARSE = Case(requests(3, 1, 900), 8, 1, 64, 32, values_in_keys=True, selected=40)
INDEXER = replace(SPARSE, value_dim=None, call="select_keys")


@pytest.mark.parametrize("case", [SPARSE, INDEXER], ids=["attention", "indexer"])
def test_the_checked_call_is_right_and_other_keys_are_not(case):
    inputs = make_inputs(case)
    run, reference = ours.prepare(inputs, copies=2), Reference(inputs)
    assert reference.error(run.output(run.calls[-1]())) <= case.promised_error
    other = run.calls[0]() // 2 if case.is_indexer else run.calls[0]()
    assert reference.error(run.output(other)) > 0.1


def test_the_least_work():
    assert (SPARSE.kv_bytes, SPARSE.operations) == (3 * 40 * 128, 2 * 3 * 40 * 8 * 96)
    assert (INDEXER.kv_bytes, INDEXER.operations) == (3 * 900 * 128, 2 * 3 * 900 * 8 * 64)
    with pytest.raises(ValueError, match="40 selected keys need"):
        replace(SPARSE, requests=requests(1, 2, 900))
