"""What each of 8 ranks does in test_ranks_gloo.py."""

import itertools

import numpy as np
import pytest
import torch
import torch.distributed as dist
from rank_support import communicators

import splitfuse as sf
from oracle import assert_close, assert_lse_close, attend
from splitfuse.distributed import CommunicationError, Grid, ParallelPlan, TorchCommunicator

Q_HEADS, KV_HEADS, DIM, VALUE_DIM, PAGE_SIZE = 8, 2, 48, 32, 32
GRIDS = [(2, 1), (1, 2), (2, 2), (3, 1), (2, 4)]
# Fresh prompts, one of them shorter than the ranks; then chunks, drafts and decodes.
STEPS = [[150, 2, 37], [3, 40, 1], [1, 1, 20]]
VARIANTS = [
    ("float32", "cheapest", None),
    ("bfloat16", "move_queries", 24),
    ("int8", "move_keys", None),
]


def matches_the_oracle(communicator, grid, dtype, route, window):
    rank, rng = communicator.rank, np.random.default_rng(0)
    own, group = grid.q_heads(rank, Q_HEADS), grid.group_q_heads(rank, Q_HEADS)
    slopes, logits = rng.uniform(0, 0.1, (2, Q_HEADS)).astype(np.float32)
    sink_keys = rng.standard_normal((3, KV_HEADS, DIM), np.float32)
    sinks = {"sink_keys": sink_keys, "sink_values": sink_keys[..., :VALUE_DIM], "softcap": 5.0}
    cache = sf.KVCache(16, PAGE_SIZE, KV_HEADS, DIM, dtype, value_dim=VALUE_DIM)
    single = sf.KVCache(3, 256, KV_HEADS, DIM, dtype, value_dim=VALUE_DIM)
    sequences = sf.Sequences(16, PAGE_SIZE, shard=grid.shard(rank))
    ids = [sequences.add() for _ in range(3)]
    for q_lens in STEPS:
        step = sequences.extend(ids, q_lens)
        requests = np.repeat(range(3), q_lens)
        q, k, v = (
            rng.standard_normal((sum(q_lens), *shape), np.float32)
            for shape in [(Q_HEADS, DIM), (KV_HEADS, DIM), (KV_HEADS, VALUE_DIM)]
        )
        single.write(k, v, 256 * requests + step.positions)
        options = {"window": window, "alibi_slopes": slopes, "sink_logits": logits, **sinks}
        results = [
            attend(q[requests == index], *single.read(256 * index + np.arange(length)), **options)
            for index, length in enumerate(step.batch.kv_lens)
        ]
        expected, expected_lse = (np.concatenate(parts) for parts in zip(*results, strict=True))

        plan = ParallelPlan(
            communicator,
            grid,
            step.batch,
            cache,
            len(own),
            window=window,
            decode_threshold=1,
            context_route=route,
        )
        rows = plan.row_tokens
        out, lse = plan.run(
            torch.from_numpy(q[rows][:, own].copy()),
            k[rows],
            v[rows],
            cache,
            alibi_slopes=slopes[group],
            sink_logits=logits[group],
            return_lse=True,
            **sinks,
        )
        assert not out[rows < 0].any()
        assert (plan.row_positions == np.where(rows < 0, 0, step.positions[rows])).all()
        assert_close(plan.gather(out), expected[:, own], dtype)
        assert_lse_close(plan.gather(lse), expected_lse[:, own], dtype)


def convolves_and_accepts_drafts(communicator):
    grid = Grid(communicator.size)
    cache = sf.KVCache(4, 16, 1, 8, "float32")
    sequences = sf.Sequences(
        4, 16, shard=grid.shard(communicator.rank), conv_width=3, num_state_rows=16, max_rollback=3
    )
    ids, state = [sequences.add()], np.zeros((16, 1), np.float32)
    weight = np.array([[1], [10], [100]], np.float32)

    def step_with(numbers, parents=None):
        step = sequences.extend(ids, [len(numbers)], parents=parents)
        plan = ParallelPlan(communicator, grid, step.batch, cache, 1, decode_threshold=1)
        x = np.array(numbers, np.float32)[plan.row_tokens, None]
        v = np.repeat(x[:, None], 8, axis=2)
        means = plan.gather(plan.run(0 * v, v, v, cache))[:, 0, 0]
        y = plan.convolve(x, weight, state, reads=step.state_reads, writes=step.state_writes)
        return plan, means, plan.gather(y)[:, 0].tolist()

    assert step_with([1, 2, 3, 4])[2] == [100, 210, 321, 432]
    plan, _, y = step_with([9, 5, 6], parents=[-1, -1, 1])
    assert y == [943, 543, 654]
    plan.copy_slots(cache, sequences.accept(ids, [2]))
    _, means, y = step_with([7])
    assert (means, y) == (pytest.approx([4]), [765])


def mistakes_reach_every_rank(communicator):
    is_odd = communicator.rank == 1
    grid, cache = Grid(communicator.size), sf.KVCache(1, 16, 1, 8, "float32")
    batch, rows = sf.Batch([2], [2], [[0]]), np.ones((2, 1, 8), np.float32)
    with pytest.raises(ValueError, match="the ranks disagree about the batch's kv_lens"):
        ParallelPlan(communicator, grid, sf.Batch([2], [2 + is_odd], [[0]]), cache, 1)
    with pytest.raises(TypeError if is_odd else ValueError):
        ParallelPlan(communicator, grid, None if is_odd else batch, cache, 1)

    plan = ParallelPlan(communicator, grid, batch, cache, 1)
    mistakes = [
        ({"q": rows.astype(np.float64)}, "float64"),
        ({"q": rows[:1]}, "q has 1 rows"),
        ({"scale": "é" * 400}, "incompatible function arguments"),
        ({"no_such_option": 1}, "incompatible function arguments"),
    ]
    for mistake, cause in mistakes:
        arguments = {"q": rows, "k": rows, "v": rows, "cache": cache} | (mistake if is_odd else {})
        words = cause if is_odd else f"rank 1 refused the call: .*{cause}"
        with pytest.raises((TypeError, ValueError), match=words):
            plan.run(**arguments)
    assert not cache.read([0, 1])[0].any()
    assert_close(plan.run(rows, rows, rows, cache), rows)


def serves_block_formats_and_a_scaled_bias(communicator, route):
    rng, grid = np.random.default_rng(0), Grid(communicator.size)
    q, k, v = rng.standard_normal((3, 96, 2, 32), np.float32)
    bias = rng.standard_normal((96, 96), np.float32)
    cache, whole = (sf.KVCache(1, 96, 2, 32, "q8_0", value_dtype="q4_0") for _ in range(2))
    whole.write(k, v, np.arange(96))
    expected = attend(q, *whole.read(np.arange(96)), bias=bias[:, None] * [[0.5], [2]])[0]
    for begin, end in [(0, 50), (50, 95), (95, 96)]:
        batch = sf.Batch([end - begin], [end], [[0]])
        plan = ParallelPlan(communicator, grid, batch, cache, 2, context_route=route)
        rows = [x[begin:end][plan.row_tokens] for x in (q, k, v)]
        out = plan.run(*rows, cache, bias=bias[begin:end], bias_scales=[0.5, 2])
        error = np.linalg.norm(plan.gather(out) - expected[begin:end], axis=-1)
        assert (error < 2**-7 * np.linalg.norm(expected[begin:end], axis=-1)).all()


def selects_keys_in_a_small_cache(communicator, grid, dtype, route):
    """Without a page table, after 5 slots of padding. No token selects the keys that are NaN."""
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 96, 2, 32), np.float32)
    v += 1
    k[8:12] = v[8:12] = np.nan
    selected = rng.choice([-1, 0, 1, *range(3, 24)], (96, 1, 6))
    mask = (selected[..., None] == np.arange(96) // 4).any(axis=2)
    options = {"rotate": True, "key_center": np.ones((2, 32), np.float32), "sketch": True}
    cache, whole = (sf.KVCache(1, 96, 2, 32, dtype, **options) for _ in range(2))
    whole.write(k, v, np.arange(96))
    expected = attend(q, *whole.read(np.arange(96)), mask=mask)[0]
    assert np.isfinite(expected).all()
    own = grid.q_heads(communicator.rank, 2)
    for begin, end in [(0, 50), (50, 95), (95, 96)]:
        batch = sf.Batch([end - begin], [end], kv_offsets=[5])
        plan = ParallelPlan(communicator, grid, batch, cache, len(own), context_route=route)
        *rows, entries = (x[begin:end][plan.row_tokens] for x in (q[:, own], k, v, selected))
        out = plan.run(*rows, cache, selected=entries, selected_block=4)
        assert_close(plan.gather(out), expected[begin:end, own], "int8")


def only_reads_the_cache(communicator, route):
    grid = Grid(communicator.size)
    q, k, v = np.random.default_rng(0).standard_normal((3, 90, 2, 32), np.float32)
    expected = attend(q, k, v)[0]
    shard = [x[communicator.rank : 60 : communicator.size] for x in (k, v)]
    for array in shard:
        array.flags.writeable = False
    cache = sf.KVCache.wrap(*shard, "NHD")

    earlier = sf.Batch([40], [60], q_starts=[7])
    plan = ParallelPlan(communicator, grid, earlier, cache, 2, context_route=route)
    out = plan.run(q[plan.row_positions], None, None, cache)
    assert_close(plan.gather(out), expected[7:47])

    for end in (61, 90):
        batch = sf.Batch([end - 60], [end])
        plan = ParallelPlan(
            communicator, grid, batch, cache, 2, separate_new_kv=True, context_route=route
        )
        rows = plan.row_positions
        out = plan.run(q[rows], None, None, cache, new_keys=k[rows], new_values=v[rows])
        assert_close(plan.gather(out), expected[60:end])


def gives_up_on_a_silent_rank(group):
    communicator = TorchCommunicator(group, timeout=0.2)
    arguments = (Grid(2), sf.Batch([1], [1], [[0]]), sf.KVCache(1, 16, 1, 8, "float32"), 1)
    with pytest.raises(CommunicationError, match="rank 1 did not answer within 0.2 s"):
        ParallelPlan(communicator, *arguments)
    with pytest.raises(CommunicationError, match="out of step"):
        ParallelPlan(communicator, *arguments)


def main():
    dist.init_process_group("gloo")
    by_size = communicators(2, 3, 4, 8)
    for index, (pcp, dcp) in enumerate(GRIDS):
        variants = itertools.islice(itertools.cycle(VARIANTS), index, None)
        for interleave, variant in zip([1, 16, PAGE_SIZE], variants, strict=False):
            if communicator := by_size[pcp * dcp]:
                matches_the_oracle(communicator, Grid(pcp, dcp, interleave=interleave), *variant)
    if communicator := by_size[3]:
        convolves_and_accepts_drafts(communicator)
        mistakes_reach_every_rank(communicator)
        for route in ("move_keys", "move_queries"):
            serves_block_formats_and_a_scaled_bias(communicator, route)
            only_reads_the_cache(communicator, route)
    if communicator := by_size[4]:
        for dtype, route in [("int4", "move_keys"), ("float8_e4m3fn", "move_queries")]:
            selects_keys_in_a_small_cache(communicator, Grid(2, 2), dtype, route)
    pair = dist.new_group([0, 1])
    if dist.get_rank() == 0:
        gives_up_on_a_silent_rank(pair)
    dist.barrier()
    print(f"rank {dist.get_rank()} passed\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
