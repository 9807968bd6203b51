"""The benchmark's own arithmetic: work counts, ratios, verdicts and samples."""

import itertools

import pytest

from splitfuse.bench import sweeps, workloads
from splitfuse.bench.case import Case, Request, requests
from splitfuse.bench.results import Result, Spread, Timing
from splitfuse.bench.targets import OverBaseline, OverPeer, ShareOfLimit


def result(ours, limit=None, baselines=(), **peers):
    return Result(
        "name",
        "shape",
        Timing(ours),
        {name: Timing(seconds) for name, seconds in peers.items()},
        baselines={name: Timing(seconds) for name, seconds in dict(baselines).items()},
        limit_seconds=limit or [],
    )


@pytest.mark.parametrize("window", [None, 1, 5, 100])
def test_work_counts_only_visible_pairs_and_keys(window):
    batch = (Request(1, 9), Request(7, 7), Request(4, 20))
    case = Case(batch, 6, 2, 16, 8, window=window, sinks=3)
    visible = [
        (request, key)
        for request, (q_len, kv_len) in enumerate(batch)
        for query in range(kv_len - q_len, kv_len)
        for key in range(query + 1)
        if window is None or query - key < window
    ]
    assert case.operations == 2 * (len(visible) + 12 * 3) * 6 * (16 + 8)
    assert case.kv_bytes == (len(set(visible)) + 3) * 2 * (16 + 8) * 2


def test_shared_bytes_count_once():
    assert Case(requests(3, 1, 20), 1, 1, 8, page_size=4, prefix=16).kv_bytes == (16 + 12) * 32
    assert Case(requests(1, 1, 10), 1, 1, 8, 4, values_in_keys=True).kv_bytes == 10 * 16
    assert Case(requests(1, 1, 10), 1, 1, 8, kv_dtype="int8").kv_bytes == 10 * (16 + 8)


def test_ratios_are_taken_round_by_round():
    # The machine slows tenfold after the first round, which is all that "dropped" ran.
    measured = result([1, 10, 10], steady=[2, 20, 30], dropped=[3])
    assert measured.fastest_peer == "steady"
    assert measured.speedup == Spread(2, 2, 2.5)


@pytest.mark.parametrize(
    ("target", "measured", "met"),
    [
        (OverPeer(2), result([1], a=[2.1], b=[9]), True),
        (OverPeer(2), result([1], a=[1.9], b=[9]), False),
        (OverPeer(2), result([1]), None),
        (OverPeer(1, "b"), result([1], a=[0.5], b=[9]), True),
        (OverPeer(1, "b"), result([1], a=[2]), None),
        (OverPeer(2), result([1], [0.86], a=[1.2]), True),
        (OverPeer(2), result([1], [0.84], a=[1.2]), False),
        (OverPeer(1), result([1], [0.9], a=[0.95]), False),
        (ShareOfLimit(0.75), result([1], [0.76]), True),
        (ShareOfLimit(0.75), result([1], [0.74]), False),
        (OverBaseline(1.4, "b"), result([1], baselines={"b": [1.3]}), False),
        (OverBaseline(1 / 11, "b"), result([10.9], baselines={"b": [1]}), True),
        (OverBaseline(1 / 11, "b"), result([11.1], baselines={"b": [1]}), False),
    ],
)
def test_verdicts(target, measured, met):
    assert target.judge(measured).met is met


def test_the_cliff_sample_is_seeded_and_covers_every_pair_of_values():
    axes = sweeps.CLIFF_AXES
    sample = sweeps.covering_sample(axes, 0, seed=1)
    assert len(sample) < 100
    for a, b in itertools.combinations(range(len(axes)), 2):
        assert {(p[a], p[b]) for p in sample} == set(itertools.product(axes[a], axes[b]))
    samples = [sweeps.covering_sample(axes[:3], 80, seed) for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]
    assert len(set(samples[0])) == 80


def test_a_family_selects_its_variants_once():
    chosen = workloads.select(["decode/page128", "decode", "tiny"])
    assert [each.name for each in chosen] == ["decode/page128", "decode/page16", "tiny"]


def test_another_shape_drops_the_targets():
    (verify,) = workloads.select(["verify"])
    assert workloads.reshape(verify, {"head_dim": 128}).targets
    assert not workloads.reshape(verify, {"head_dim": 64}).targets
