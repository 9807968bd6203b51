import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import splitfuse as sf
from oracle import assert_close, attend

DIM = 16


def feed(sequences, cache, sequence, rows, parents=None, window=None):
    """One step whose Q, K and V are rows[:, 0], rows[:, 1] and rows[:, 2]."""
    step = sequences.extend([sequence], [len(rows)], parents)
    cache.copy_pages(*step.page_copies)
    cache.write(rows[:, 1], rows[:, 2], step.slots)
    return sf.attention(rows[:, 0], cache, step.batch, window=window)


def assert_attends_to(out, history, window=None):
    expected, _ = attend(history[-len(out) :, 0], history[:, 1], history[:, 2], window=window)
    assert_close(out, expected, "float32")


def draw(rng, count):
    return rng.standard_normal((count, 3, 1, DIM), dtype=np.float32)


def test_forks_and_prefix_hits_attend_to_their_own_history(rng):
    sequences, cache = sf.Sequences(8, 4), sf.KVCache(8, 4, 1, DIM, "float32")
    rows = draw(rng, 11)
    first = sequences.add()
    feed(sequences, cache, first, rows[:10])
    fork, new = sequences.fork(first, 6), draw(rng, 3)
    assert_attends_to(feed(sequences, cache, fork, new), np.concatenate([rows[:6], new]))
    assert_attends_to(feed(sequences, cache, first, rows[10:]), rows)

    sequences.keep_prefix(first, range(11))
    sequences.free(first)
    assert first not in sequences
    hit = sequences.add(torch.arange(11))
    assert sequences.length(hit) == sequences.find_prefix(np.arange(11)) == 8
    assert_attends_to(feed(sequences, cache, hit, new), np.concatenate([rows[:8], new]))


def test_a_windowed_request_verifies_trees_in_a_few_pages(rng):
    sequences, cache = sf.Sequences(6, 4, window=9), sf.KVCache(6, 4, 1, DIM, "float32")
    sequence, history = sequences.add(), draw(rng, 0)
    branches = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4]]
    for _ in range(60):
        rows, branch = draw(rng, 5), branches[rng.integers(5)]
        out = feed(sequences, cache, sequence, rows, [-1, 0, 0, 1, 2], window=9)
        copies = sequences.accept([sequence], branch[-1:])
        cache.copy_slots(copies.sources, copies.targets)
        history = np.concatenate([history, rows[branch]])
        assert_attends_to(out[branch], history, window=9)

    # A layer with a wider window must not read pages that now hold other tokens.
    with pytest.raises(ValueError, match="page_table"):
        feed(sequences, cache, sequence, draw(rng, 1))


def test_sharded_pages_merge_to_the_whole(rng):
    rows = draw(rng, 23)
    partials = []
    for rank in range(3):
        sequences = sf.Sequences(2, 4, shard=sf.Shard(rank, 3, 2))
        cache = sf.KVCache(2, 4, 1, DIM, "float32")
        step = sequences.extend([sequences.add()], [23])
        cache.write(rows[:, 1], rows[:, 2], step.slots)
        partials.append(sf.attention(rows[:, 0], cache, step.batch, return_lse=True))
    assert_attends_to(sf.merge(*zip(*partials, strict=True))[0], rows)


def test_out_of_pages_has_its_own_type_and_a_grown_copy_goes_on():
    sequences = sf.Sequences(2, 4)
    sequence = sequences.add()
    assert not sequences.fits([sequence], [9])
    with pytest.raises(sf.OutOfPages, match="needs 3, but 2") as caught:
        sequences.extend([sequence], [9])
    assert isinstance(caught.value, ValueError)

    grown = copy.deepcopy(sequences)
    grown.grow(3)
    assert grown.extend([sequence], [9]).batch.page_table.tolist() == [[0, 1, 2]]
    assert (sequences.length(sequence), sequences.num_free_pages) == (0, 2)


def test_a_steps_arrays_outlive_it_and_later_steps():
    sequences = sf.Sequences(64, 4)
    ids = [sequences.add(), sequences.add()]
    step = sequences.extend(ids, [4, 4])
    batch, slots = step.batch, step.slots
    del step
    gc.collect()
    for _ in range(20):
        sequences.extend(ids, [4, 4])
    assert batch.kv_lens.tolist() == [4, 4]
    assert slots.tolist() == list(range(8))


def test_threads_may_share_an_allocator():
    sequences = sf.Sequences(400, 1)

    def fill(_):
        sequence = sequences.add()
        return [sequences.extend([sequence], [1]).slots[0] for _ in range(100)]

    with ThreadPoolExecutor(4) as pool:
        assert sorted(np.concatenate(list(pool.map(fill, range(4))))) == list(range(400))


def test_bad_arguments_are_named():
    sequences = sf.Sequences(2, 4)
    with pytest.raises(ValueError, match="id is 7"):
        sequences.free(7)
    with pytest.raises(TypeError, match="q_lens"):
        sequences.extend([sequences.add()], [1.5])
    with pytest.raises(TypeError, match="prompt"):
        sequences.add(np.ones(3, np.float32))


def test_a_batch_reports_its_state_and_order():
    batch = sf.Batch([3, 1], [12, 5])
    assert batch.attention_state() is sf.AttentionState.CHUNKED_PREFILL
    assert batch.attention_state([2, 0]) is sf.AttentionState.SPEC_DECODING
    assert batch.attention_state(chunked_prefill=False) is sf.AttentionState.PREFILL_CACHE_HIT
    assert sf.Batch([5, 1, 9, 1, 1], [9] * 5).decode_first_order() == ([1, 3, 4, 0, 2], 3)


def test_an_idle_step_pads_to_a_bucket_and_runs():
    assert sf.bucket_for(25, sf.bucket_sizes(24)) is None
    idle = sf.Sequences(2, 4).extend([], [])
    step = idle.padded(sf.bucket_for(3, sf.bucket_sizes(24)), 2)
    assert (idle.slots.tolist(), step.slots.tolist()) == ([], [-1] * 4)
    assert step.batch.kv_lens.tolist() == [0, 0]

    cache = sf.KVCache(2, 4, 1, DIM, "float32")
    rows = np.full((4, 1, DIM), np.nan, np.float32)
    cache.copy_pages(*step.page_copies)
    cache.write(rows, rows, step.slots)
    assert not sf.attention(rows, cache, step.batch).any()
    assert not np.any(cache.read(range(8)))
