import time

import numpy as np
from core_support import Case

import splitfuse as sf


def test_each_kernel_counts_its_share_of_a_mixed_batch(rng, isa):
    case = Case(rng, q_lens=(1, 64, 1), kv_lens=(50, 100, 30), page_size=16)
    sf.reset_stats()
    start = time.perf_counter()
    for _ in range(3):
        sf.attention(case.q, case.cache, case.batch)
    elapsed = time.perf_counter() - start

    stats, per_key = sf.stats(), 2 * (24 + 16) * 4
    counts = {name: (s["calls"], s["tokens"], s["bytes_read"]) for name, s in stats.items()}
    assert counts == {"streaming": (3, 6, 3 * 80 * per_key), "matrix": (3, 192, 300 * per_key)}
    assert 0 < stats["streaming"]["seconds"] < stats["matrix"]["seconds"] < elapsed
    assert bool(stats["matrix"]["slow_paths"]) == (isa == "portable")
    sf.reset_stats()
    assert sf.stats() == {}


def test_a_window_is_all_that_is_read_and_a_strided_mask_is_named(rng):
    case = Case(rng, q_lens=(1,), kv_lens=(500,))
    sf.reset_stats()
    sf.attention(case.q, case.cache, case.batch, window=10, mask=np.ones((1, 1000), bool)[:, ::2])
    (stats,) = sf.stats().values()
    assert stats["bytes_read"] == 10 * 2 * (24 + 16) * 4
    assert [("mask" in reason, calls) for reason, calls in stats["slow_paths"].items()] == [(1, 1)]
