import numpy as np
import pytest
import torch
from core_support import FLOATS, FRAMEWORKS, as_array, normal

import splitfuse as sf
from oracle import to_float64


def test_properties():
    cache = sf.KVCache(5, 16, 2, 64, torch.bfloat16, value_dim=32)
    sizes = (cache.num_pages, cache.page_size, cache.num_kv_heads, cache.head_dim, cache.value_dim)
    assert sizes == (5, 16, 2, 64, 32)
    assert (cache.dtype, cache.num_bytes) == ("bfloat16", 5 * 16 * 2 * (64 + 32) * 2)
    assert {cache.geometry} == {sf.CacheGeometry(*sizes)}
    assert cache.geometry != sf.CacheGeometry(*sizes[:4])
    assert cache.geometry != sizes
    for value in (cache.geometry, sf.Shard(1, 4, 2)):
        assert eval(repr(value), vars(sf)) == value


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_rows_survive_writing_copying_and_reading(rng, framework, dtype):
    k, v = (normal(rng, 3, 2, dim, framework=framework, dtype=dtype) for dim in (24, 8))
    cache = sf.KVCache(3, 4, 2, 24, k.dtype, value_dim=8)
    cache.write(k[..., :16], v, [1, 2, 3], k_rope=k[..., 16:])
    cache.copy_pages([0], [2])
    cache.copy_slots([11], [4])
    read_k, read_v = cache.read(as_array([9, 10, 4], framework), dtype=dtype)
    assert type(read_k) is type(k) and read_k.dtype == k.dtype
    assert (read_k == k).all() and (read_v == v).all()


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_wrapped_cache_is_the_callers_memory(rng, framework):
    pool = as_array(np.zeros((2, 3, 4, 2, 8), "float32"), framework)
    cache = sf.KVCache.wrap(pool[0], pool[1], "NHD")
    k, v = normal(rng, 2, 2, 2, 8, framework=framework)
    cache.write(k, v, [6, -1])
    assert (pool[0, 1, 2] == k[0]).all() and (pool[1, 1, 2] == v[0]).all()
    assert (pool != 0).sum() == 2 * 2 * 8
    assert type(cache.read([6])[0]) is type(pool)


def test_values_in_keys(rng):
    k = normal(rng, 2, 1, 24)
    cache = sf.KVCache(1, 2, 1, 24, "float32", value_dim=16, values_in_keys=True)
    cache.write(k, None, [0, 1])
    assert (cache.read([0, 1])[1] == k[..., :16]).all()


@pytest.mark.parametrize(
    "half",
    [0.5, [0.5] * 4, [[0.5]], np.float32(0.5), torch.tensor(0.5), np.full(4, 0.5, "float32")],
)
def test_static_int8_scales(half):
    cache = sf.KVCache(
        1, 1, 1, 4, "int8", key_scale=half, value_scale=2, key_offset=1, value_offset=-3
    )
    row = np.array([[[2, 4, -6, 20]]], "float32")
    cache.write(row, row, [0])
    stored_k, stored_v = cache.read([0], dtype="int8")
    assert stored_k.ravel().tolist() == [3, 7, -13, 39]
    assert stored_v.ravel().tolist() == [4, 5, 0, 13]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_write_fills_wrapped_dynamic_scales(rng, framework):
    keys, values = as_array(np.zeros((2, 1, 1, 2, 32), "int8"), framework)
    scales = as_array(np.zeros((2, 1, 1, 2), "float32"), framework)
    cache = sf.KVCache.wrap(keys, values, key_scale=scales[0], value_scale=scales[1])
    rows = normal(rng, 2, 2, 1, 32)
    cache.write(*rows, [0, 1])
    for stored, scale, written in zip((keys, values), to_float64(scales), rows, strict=True):
        error = to_float64(stored)[0, 0] * scale[0].T - written[:, 0]
        assert (np.abs(error) <= 0.501 * scale[0].T).all()
