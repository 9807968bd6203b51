"""`select_keys` and `selected` together, in both frameworks and as operators."""

import numpy as np
import pytest
import torch
from core_support import FRAMEWORKS, Case, as_array

import splitfuse as sf
import splitfuse.torch
from oracle import to_float64

COUNT = 6


def best_keys(case, weights, window):
    """For each token, the positions and the scores."""
    q, k, weights = (to_float64(array) for array in (case.q, case.k, weights))
    positions = np.full((len(q), 1, COUNT), -1)
    scores = np.full(positions.shape, -np.inf)
    ends = np.cumsum(case.kv_lens)
    requests = zip(case.q_lens, case.kv_lens, ends, strict=True)
    tokens = [(end - n, n - back) for q_len, n, end in requests for back in range(q_len, 0, -1)]
    for row, (first, position) in enumerate(tokens):
        seen = np.arange(max(position + 1 - window, 0), position + 1)
        score = weights[row] @ np.maximum(q[row] @ k[first + seen, 0].T, 0)
        best = np.sort(np.argsort(-score, kind="stable")[:COUNT])
        positions[row, 0, : len(best)], scores[row, 0, : len(best)] = seen[best], score[best]
    return positions, scores


def mask_of(selected, block=1):
    """[tokens, q_heads, keys]"""
    seen = (np.asarray(selected)[..., None] == np.arange(37) // block).any(2)
    return np.repeat(seen, 4 // seen.shape[1], axis=1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_attention_to_the_best_keys(rng, framework, dtype):
    case = Case(rng, framework=framework, dtype=dtype, num_kv_heads=1)
    weights = case.normal(26, 4)
    arguments = case.q, case.cache, case.batch, weights
    selected, scores = sf.select_keys(*arguments, count=COUNT, window=20, return_scores=True)
    assert type(selected) is type(scores) is type(case.q)
    expected, expected_scores = best_keys(case, weights, window=20)
    np.testing.assert_array_equal(selected, expected.astype(np.int32), strict=True)
    np.testing.assert_allclose(scores, expected_scores, atol=1e-4)

    out = as_array(np.zeros((26, 1, COUNT), np.int64), framework)
    assert sf.select_keys(*arguments, COUNT, window=20, out=out) is out
    results = sf.attention(case.q, case.cache, case.batch, selected=out, return_lse=True)
    case.check(*results, mask=mask_of(expected))


def test_blocks_for_each_kv_head(rng):
    case = Case(rng)
    selected = rng.integers(-1, 12, (26, 2, 3))
    plan = sf.Plan(case.batch, case.cache, 4)
    results = plan.run(case.q, case.cache, selected=selected, selected_block=3, return_lse=True)
    case.check(*results, mask=mask_of(selected, 3))


def test_select_keys_refuses_a_count_that_cannot_be(rng):
    case = Case(rng, num_kv_heads=1)
    arguments = case.q, case.cache, case.batch, case.normal(26, 4)
    for count in (0, -1, 2**40):
        with pytest.raises(ValueError, match=f"count is {count}"):
            sf.select_keys(*arguments, count)
    with pytest.raises(ValueError, match="count is 3, but must be the last size of out, 4"):
        sf.select_keys(*arguments, 3, out=np.zeros((26, 1, 4), np.int32))
    with pytest.raises(ValueError, match="q has shape"):
        sf.select_keys(case.q[:, 0], *arguments[1:], 3)


def test_operators(rng):
    case = Case(rng, framework="torch", num_kv_heads=1)
    keys, values, weights = case.keys.nan_to_num(), case.values.nan_to_num(), case.normal(26, 4)
    batch = *map(torch.tensor, (case.q_lens, case.kv_lens)), torch.tensor(case.batch.page_table)

    def layer(q):
        selected, _ = torch.ops.splitfuse.select_keys(q, keys, weights, COUNT, *batch, window=20)
        return torch.ops.splitfuse.attention(q, keys, values, *batch, selected=selected)

    results = torch.compile(layer, fullgraph=True, backend="aot_eager")(case.q)
    case.check(*results, mask=mask_of(best_keys(case, weights, window=20)[0]))
    arguments = case.q, keys, weights, COUNT, *batch
    torch.library.opcheck(torch.ops.splitfuse.select_keys.default, arguments, {"window_left": 3})


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_the_operator_takes_scaled_keys(rng, dtype):
    case = Case(rng, framework="torch", num_kv_heads=1)
    keys = torch.zeros(case.keys.shape, dtype=getattr(torch, dtype))
    options = {"key_scale": torch.ones(keys.shape[:3] if dtype == "int8" else 1), "rotate": True}
    cache = sf.KVCache.wrap(keys, keys, **options)
    cache.write(case.k, None, case.slots)
    weights = case.normal(26, 4)
    batch = *map(torch.tensor, (case.q_lens, case.kv_lens)), torch.tensor(case.batch.page_table)
    results = torch.ops.splitfuse.select_keys(case.q, keys, weights, COUNT, *batch, **options)
    expected = sf.select_keys(case.q, cache, case.batch, weights, COUNT, return_scores=True)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
