"""Memory stays alive for as long as the library can reach it, and no longer."""

import gc
import sys
import weakref

import numpy as np
import pytest
import torch
from core_support import FRAMEWORKS, Case, as_array

import splitfuse as sf

# 64 MiB: the allocator returns so much to the system at once, so a stale read would crash.
LARGE = (1024, 1, 128, 128)


def first_key(cache):
    return float(cache.read([0])[0][0, 0, 0])


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_cache_keeps_its_arrays(framework):
    pool = as_array(np.ones((2, 3, 1, 4, 8), "float32"), framework)
    cache = sf.KVCache.wrap(pool[0], pool[1])
    memory = weakref.ref(pool.untyped_storage() if framework == "torch" else pool)
    del pool
    gc.collect()
    assert memory() is not None and first_key(cache) == 1
    del cache
    assert memory() is None


@pytest.mark.parametrize("refcheck", [True, False])
def test_numpy_cannot_resize_wrapped_memory(refcheck):
    pool = np.ones((2, 3, 1, 4, 8), "float32")
    cache = sf.KVCache.wrap(pool[0], pool[1])
    with pytest.raises(ValueError, match="cannot resize"):
        pool.resize(LARGE, refcheck=refcheck)
    assert first_key(cache) == 1


def test_a_cache_outlives_a_tensors_change_of_storage():
    keys, values = torch.empty(LARGE), torch.empty(LARGE)
    keys[0] = 3
    cache = sf.KVCache.wrap(keys, values)
    keys.set_(torch.zeros(1))
    values.data = torch.zeros(1)
    assert first_key(cache) == 3


@pytest.mark.parametrize(
    "move",
    [
        lambda tensor: tensor.resize_(10_000),
        lambda tensor: tensor.untyped_storage().resize_(0),
        lambda tensor: tensor.share_memory_(),
    ],
)
def test_a_tensor_that_moved_is_refused(rng, move):
    case = Case(rng, framework="torch")
    plan = sf.Plan(case.batch, case.cache, case.num_q_heads)
    move(case.values)
    for use in (
        lambda: sf.attention(case.q, case.cache, case.batch),
        lambda: plan.run(case.q, case.cache),
        lambda: case.cache.write(case.k, case.v, case.slots),
        lambda: case.cache.read([0]),
        lambda: case.cache.copy_pages([0], [1]),
    ):
        with pytest.raises(ValueError, match="values was resized or moved"):
            use()


def test_a_batch_follows_tensors_that_move():
    q_lens, kv_lens = torch.tensor([1]), torch.tensor([1])
    batch = sf.Batch(q_lens, kv_lens)
    q_lens.resize_(1000).fill_(2)
    kv_lens.set_(torch.full((1000,), 2))
    del q_lens, kv_lens
    assert sf.Plan(batch, sf.CacheGeometry(1000, 2, 1, 8), 1).num_tokens == 2000


def test_a_plan_does_not_read_its_batch_again(rng):
    case = Case(rng)
    plan = sf.Plan(case.batch, case.cache, case.num_q_heads)
    case.batch.page_table[:] = case.batch.kv_lens[:] = 2**40
    case.check(plan.run(case.q, case.cache))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_calls_leak_no_references(rng, framework):
    case = Case(rng, framework=framework)
    watched = (case.q, case.keys, case.cache, case.batch, case.batch.q_lens)
    before = [sys.getrefcount(item) for item in watched]
    out = weakref.ref(sf.attention(case.q, case.cache, case.batch))
    sf.KVCache.wrap(case.keys, case.values)
    try:
        sf.attention(case.q, case.cache, case.batch, window=0)
    except ValueError:
        gc.collect()
    assert out() is None
    assert [sys.getrefcount(item) for item in watched] == before


def test_a_batch_that_was_used_still_sees_its_tensors_change():
    q_lens = torch.tensor([1, 5, 2, 7])[:2]
    batch = sf.Batch(q_lens, [9, 9])
    assert batch.num_tokens == 6
    q_lens.as_strided_((2,), (2,))
    assert batch.num_tokens == 3
    q_lens.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="q_lens reaches beyond its storage"):
        _ = batch.num_tokens
