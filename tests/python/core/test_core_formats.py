import pickle

import numpy as np
import pytest
import torch

import splitfuse as sf
import splitfuse.torch
from oracle import assert_close, attend

PAIRS = [
    ("q8_0", None),
    ("q8_0", "q4_0"),
    ("float16", "q8_0"),
    ("q4_0", "int8"),
    ("int8", "int4"),
    ("float8_e4m3fn", "float8_e5m2"),
]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.mark.parametrize(("dtype", "value_dtype"), PAIRS)
def test_a_cache_attends_to_what_it_stored_and_is_copied_whole(rng, dtype, value_dtype):
    q, k, v = rng.standard_normal((3, 40, 2, 64), np.float32)
    center = k.mean(0)
    cache = sf.KVCache(6, 16, 2, 64, dtype, value_dtype=value_dtype, rotate=True, key_center=center)
    assert cache.rotate and np.array_equal(cache.key_center, center)
    assert (cache.dtype, cache.value_dtype) == (dtype, value_dtype or dtype)
    cache.write(k, v, np.arange(40))
    stored = cache.read(np.arange(40))
    assert np.abs(np.array(stored) - [k, v]).max() < 0.5
    cache.copy_pages([0, 1, 2], [5, 4, 3])
    out = sf.attention(q, pickle.loads(pickle.dumps(cache)), sf.Batch([40], [40], [[5, 4, 3]]))
    expected = attend(q, *stored)[0]
    assert (
        np.linalg.norm(out - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    ).max() < 2**-7


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_is_written_and_read_as_pytorch_converts_it(dtype):
    every_half = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()
    k = torch.cat([every_half, every_half.nextafter(2 * every_half)]).view(-1, 1, 128)
    keys, values = torch.zeros(2, *k.shape, dtype=dtype)
    cache = sf.KVCache.wrap(keys, values, "NHD", value_scale=0.25)
    assert cache.dtype == cache.value_dtype == str(dtype).removeprefix("torch.")
    assert not cache.rotate and cache.key_center is None
    cache.write(k, k / 4, torch.arange(len(k)))
    expected = k.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).float()
    read_keys, read_values = cache.read(torch.arange(len(k)))
    for numbers in (keys.float(), values.float(), read_keys, 4 * read_values):
        torch.testing.assert_close(numbers, expected, rtol=0, atol=0, equal_nan=True)


def test_bytes_need_the_name_of_their_format():
    blocks = torch.zeros(2, 1, 1, 4, 32, dtype=torch.uint8)
    assert sf.KVCache.wrap(*blocks, dtype=torch.float8_e5m2).dtype == "float8_e5m2"
    assert sf.KVCache.wrap(*blocks.numpy(), dtype="float8_e4m3fn").value_dim == 32
    mixed = sf.KVCache.wrap(blocks[0].view(torch.float8_e5m2), blocks[1].float())
    assert (mixed.dtype, mixed.value_dtype) == ("float8_e5m2", "float32")
    for formats in ({}, {"dtype": "int8", "key_scale": 1, "value_scale": 1}):
        with pytest.raises(TypeError, match=r"keys is torch\.uint8"):
            sf.KVCache.wrap(*blocks, **formats)
    with pytest.raises(TypeError, match=r"keys is float8_e5m2.*float8_e4m3fn"):
        sf.KVCache.wrap(*blocks.view(torch.float8_e5m2), dtype="float8_e4m3fn")


def test_the_operators_take_blocks_in_a_compiled_graph():
    q, k, v = torch.randn(3, 5, 2, 64, generator=torch.Generator().manual_seed(0))
    keys, values = (torch.zeros(1, 2, 8, width, dtype=torch.int8) for width in (68, 36))
    formats, lengths = {"dtype": "q8_0", "value_dtype": "q4_0"}, torch.tensor([5])
    formats |= {"rotate": True, "key_center": k.mean(0)}

    @torch.compile(backend="aot_eager", fullgraph=True)
    def layer():
        torch.ops.splitfuse.write(keys, values, k, v, torch.arange(5), **formats)
        out = torch.ops.splitfuse.attention(q, keys, values, lengths, lengths, **formats)[0]
        return out + torch.zeros(64)

    out, cache = layer(), sf.KVCache.wrap(keys, values, **formats)
    assert (cache.head_dim, cache.num_bytes) == (64, 16 * (68 + 36))
    assert torch.equal(out, sf.attention(q, cache, sf.Batch([5], [5]))) and out.any()


def test_heads_scale_a_bias_that_they_share(rng):
    q, k, v = rng.standard_normal((3, 9, 2, 16), np.float32)
    bias, cache = rng.standard_normal((9, 1, 9), np.float32), sf.KVCache.wrap(k, v, "NHD")
    out = sf.attention(q, cache, sf.Batch([9], [9]), bias=bias, bias_scales=[0.5, 3])
    assert_close(out, attend(q, k, v, bias=bias * np.array([[0.5], [3]]))[0])


def test_a_sketch_is_wrapped_saved_and_given_to_the_operators(tmp_path):
    generator = torch.Generator().manual_seed(0)
    k, v = torch.randn(2, 3000, 1, 64, generator=generator)
    q, lengths = 4 * torch.randn(1, 2, 64, generator=generator), torch.tensor([[1], [3000]])
    keys, values = torch.zeros(2, 1, 1, 3000, 64)
    sketch = torch.zeros(1, 1, 3008, 36, dtype=torch.uint8)
    torch.ops.splitfuse.write(keys, values, k, v, torch.arange(3000), sketch=sketch)
    sf.reset_stats()
    out = torch.ops.splitfuse.attention(q, keys, values, *lengths, sketch=sketch, skip_mass=0.02)[0]
    assert list(sf.stats()) == ["sketch"]

    sf.KVCache.wrap(keys, values, sketch=sketch).save(tmp_path / "cache")
    loaded = sf.KVCache.load(tmp_path / "cache")
    assert loaded.has_sketch and loaded.num_bytes == 3000 * 512 + 3008 * 36
    assert torch.equal(out, sf.attention(q, loaded, sf.Batch(*lengths), skip_mass=0.02))
    with pytest.raises(ValueError, match="products is 'int4'"):
        sf.attention(q, loaded, sf.Batch(*lengths), products="int4")
