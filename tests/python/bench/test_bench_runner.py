"""Every contender computes the workload's attention, and one that does not is caught."""

import math
from dataclasses import replace

import pytest
import torch

import splitfuse as sf
from oracle import attend
from splitfuse import _core
from splitfuse.bench import ours, sweeps, workloads
from splitfuse.bench.case import Case, requests
from splitfuse.bench.ceilings import Ceilings
from splitfuse.bench.contender import RefusedError, Run
from splitfuse.bench.inputs import empty_cache, make_inputs, spans
from splitfuse.bench.peers import PEERS, load_peers
from splitfuse.bench.reference import Reference
from splitfuse.bench.runner import Runner
from splitfuse.bench.timing import Entrant, Method
from splitfuse.bench.workloads import Workload

QUICK = Method(rounds=2, turn_seconds=0, rotation_bytes=1 << 18)
CASES = {
    "decode": Case(requests(3, 1, 150), 6, 2, 64, page_size=16),
    "prefill": Case(requests(2, 40, 40), 4, 2, 64, dtype="float32", layout="NHD"),
    "verify": Case(requests(2, 4, 150), 3, 3, 80, dtype="float16"),
    "mixed": Case(requests(1, 20, 90) + requests(2, 1, 33) + requests(1, 1, 140), 4, 2, 64),
    "window": Case(requests(2, 9, 300), 4, 2, 64, window=50, page_size=16),
    "sinks": Case(requests(2, 1, 300), 4, 2, 96, 64, window=33, sinks=5),
    "mla": Case(requests(2, 1, 70), 16, 1, 576, 512, values_in_keys=True),
    "prefix": Case(requests(3, 1, 150), 4, 2, 64, prefix=128, share_prefixes=True),
    "int8": Case(requests(2, 1, 150), 4, 2, 64, kv_dtype="int8"),
    "int8-nhd": Case(requests(2, 1, 150), 4, 2, 64, kv_dtype="int8", layout="NHD"),
    "rotated": Case(requests(2, 1, 150), 4, 2, 64, kv_dtype="int4", rotate=True),
    "fp8-nhd": Case(requests(2, 1, 150), 4, 2, 64, kv_dtype="float8_e4m3fn", layout="NHD"),
    "pair-nhd": Case(
        requests(2, 1, 150), 4, 2, 64, kv_dtype="q8_0", value_dtype="int4", layout="NHD"
    ),
    "peaked": Case(requests(2, 8, 150), 4, 2, 64, values="peaked", call="attention"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_reference_and_splitfuse_agree_with_the_oracle(name):
    case = CASES[name]
    inputs = make_inputs(case)
    sinks = {"sink_keys": inputs.sink_k, "sink_values": inputs.sink_v} if case.sinks else {}
    outs = []
    for span in spans(case):
        q, rows = inputs.q[span.tokens], inputs.key_rows(span)
        outs.append(attend(q, *inputs.stored(rows), window=case.window, **sinks)[0])
    expected = torch.cat([torch.as_tensor(out) for out in outs])
    reference = Reference(inputs)
    assert reference.error(expected) < 1e-12

    for call in ours.prepare(inputs, copies=2).calls:
        errors = (call().double() - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.max() <= case.promised_error

    expected[-1, -1, 0] = math.nan
    assert reference.error(expected) == math.inf


@pytest.mark.parametrize("name", CASES)
def test_the_bytes_to_read_are_those_of_the_cache(name):
    case = replace(CASES[name], requests=requests(1, 1, 16), sinks=0, prefix=0)
    assert case.kv_bytes == empty_cache(case, 1, 16).num_bytes


@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_an_approximation_reaches_the_library(layout):
    def run(case):
        sf.reset_stats()
        ours.prepare(make_inputs(case), copies=1).calls[0]()
        return str(sf.stats())  # It names the kernel, or why that did not serve.

    decode = Case(requests(1, 1, 2500), 2, 1, 64, layout=layout, values="peaked")
    assert "sketch" in run(replace(decode, skip_mass=0.02))
    assert "sketch" not in run(decode)
    prefill = Case(requests(1, 128, 600), 2, 1, 64, layout=layout)
    assert "int8" in run(replace(prefill, products="int8"))
    assert "int8" not in run(prefill)


@pytest.mark.parametrize("name", PEERS)
def test_every_form_of_a_peer_is_right(name):
    peers, missing = load_peers([name])
    if missing:
        pytest.skip(missing[name])
    checked = 0
    for case in (each for each in CASES.values() if not each.is_quantized):
        inputs = make_inputs(case)
        plain = inputs.simplified()
        try:
            forms = peers[name].forms(plain.case)
        except RefusedError:
            continue
        for form_name, form in forms.items():
            run = form(plain, 2)
            error = Reference(inputs).error(run.output(run.calls[1]()))
            assert error < 0.02, (case.describe(), form_name)
            checked += 1
    assert checked >= 4


class FaultyPeer:
    version = "0"

    def __init__(self, *forms):
        self._forms = forms

    def forms(self, case):
        return {form.__name__: form for form in self._forms}


def returns_the_query(inputs, copies):
    return Run([lambda: inputs.q], lambda out: out)


def raises(inputs, copies):
    raise RuntimeError("no kernel\nand a long trace")


def test_wrong_and_failing_peers_are_named_and_never_timed():
    peers = {
        "wrong": FaultyPeer(returns_the_query),
        "failing": FaultyPeer(raises),
        "partly": FaultyPeer(returns_the_query, raises, ours.prepare),
    }
    result = Runner(peers, QUICK, None).measure(Workload("decode", CASES["decode"]))
    assert "wrong answer" in result.skipped["wrong"]
    assert result.skipped["failing"] == "fails: no kernel"
    assert list(result.peers) == ["partly"]
    assert result.peers["partly"].form == "prepare"
    assert len(result.peers["partly"].seconds) == len(result.ours.seconds) == 2
    assert result.rotated_bytes >= QUICK.rotation_bytes


def test_a_broken_accuracy_promise_is_a_missed_target(monkeypatch):
    monkeypatch.setattr(ours, "prepare", returns_the_query)
    (verdict,) = Runner({}, QUICK, None).measure(Workload("decode", CASES["decode"])).verdicts
    assert "error" in verdict.target
    assert verdict.met is False


def test_a_copy_is_never_read_again_before_all_the_others():
    order = []
    entrant = Entrant([lambda copy=copy: order.append(copy) for copy in range(3)])
    for _ in range(3):
        entrant.take_turn(0)
    assert [copy for copy in order if copy != 2] == [0, 1] * 3
    assert len(entrant.timing.seconds) == 3


def shrunk(case):
    lengths = {(min(q_len, 20), min(kv_len, 200)): None for q_len, kv_len in case.requests[:3]}
    batch = tuple(each for pair in lengths for each in requests(2, *pair))
    return replace(case, requests=batch, prefix=min(case.prefix, 128))


@pytest.mark.parametrize("workload", [*workloads.STANDARD, *sweeps.scaling()], ids=lambda w: w.name)
def test_every_workload_reaches_a_verdict_on_each_target(workload):
    targets = tuple(
        replace(target, cases=tuple(map(shrunk, target.cases)))
        if hasattr(target, "cases")
        else target
        for target in workload.targets
    )
    small = replace(workload, case=shrunk(workload.case), targets=targets)
    method = replace(QUICK, rounds=1)
    result = Runner(load_peers(["sdpa"])[0], method, Ceilings(1 << 18, {})).measure(small)
    assert [verdict.target for verdict in result.verdicts if verdict.met is None] == []
    assert len(result.verdicts) == len(targets)


def test_the_limit_follows_the_types_and_where_the_cache_lies():
    ceilings = Ceilings(1 << 18, {})
    assert set(ceilings.limits(CASES["prefill"])) == {"float32"}
    assert set(ceilings.limits(CASES["verify"])) == {"float32", "memory"}
    pairs = "pairs" if _core.measure_peak(pairs=True) else "float32"
    assert set(ceilings.limits(CASES["decode"])) == {pairs, "memory"}
    float32_query = replace(CASES["decode"], dtype="float32", kv_dtype="bfloat16")
    assert set(ceilings.limits(float32_query)) == {pairs, "memory"}
