"""Cache writes, scatters, loads and gathers: exact copies, and nothing else touched."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from ascend_cases import Requests, ends, in_form, int32, poison, to_nz

from splitfuse import ascend

assert_same = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)


def stored(**options):
    return Requests([1, 1, 1], [37, 0, 16], dim=64, value_dim=32, **options)


@pytest.mark.parametrize("int8_values", [False, True])
@pytest.mark.parametrize(
    ("write", "arrange"),
    [
        (ascend._npu_reshape_and_cache, torch.clone),
        (ascend._npu_reshape_and_cache, to_nz),
        (partial(ascend.npu_scatter_pa_kv_cache, cache_mode="Norm"), torch.clone),
        (ascend.npu_scatter_pa_kv_cache, to_nz),
        (ascend.npu_scatter_pa_kv_cache, partial(in_form, form="nz")),
    ],
)
def test_writes_take_strided_input_and_skip_negative_slots(write, arrange, int8_values):
    case = stored()
    if int8_values:
        case.v = [(part * 30).to(torch.int8) for part in case.v]
    expected = [arrange(case.paged(parts)) for parts in (case.k, case.v)]
    caches = [poison(cache, *cache.shape) for cache in expected]
    key, value = (torch.cat([*parts, parts[0][:2]]).repeat(1, 1, 2) for parts in (case.k, case.v))
    slots = torch.cat([case.all_slots(), int32([-1, -5])]).repeat_interleave(2)[::2]
    assert write(key[..., :64], value[..., :32], *caches, slots) is None
    assert_same(caches, expected)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("slot_indices", {"slot_indices": int32([0, 32])}),
        ("value is torch.float32", {"value": torch.ones(2, 2, 8)}),
        ("value has shape", {"value": torch.ones(3, 2, 8).half()}),
    ],
)
def test_a_refused_write_changes_nothing(message, change):
    caches, tokens = torch.zeros(2, 2, 16, 2, 8).half(), torch.ones(2, 2, 8).half()
    arguments = {"key": tokens, "value": tokens, "slot_indices": int32([0, 1])} | change
    with pytest.raises(RuntimeError, match=message):
        ascend._npu_reshape_and_cache(key_cache=caches[0], value_cache=caches[1], **arguments)
    assert not caches.any()


def test_scatter_names_the_default_mode_when_the_cache_is_not_nz():
    cache, tokens = torch.zeros(2, 16, 2, 16), torch.ones(1, 2, 16)
    with pytest.raises(RuntimeError, match="does not fit cache_mode 'PA_NZ'"):
        ascend.npu_scatter_pa_kv_cache(tokens, tokens, cache, cache, int32([0]))


def test_scatter_nd_does_not_wrap_the_padding_slot_around():
    cache, slots = torch.zeros(5, 16, 3), int32([[3], [-1], [17]])
    indices = torch.cat([slots // 16, slots % 16], dim=1)
    updates = torch.arange(1.0, 10).view(3, 3)
    assert ascend.npu_scatter_nd_update_(cache, indices, updates) is cache
    expected = torch.zeros(80, 3)
    expected[[3, 17]] = updates[[0, 2]]
    assert_same(cache.flatten(0, 1), expected)
    with pytest.raises(RuntimeError, match=r"indices holds \[5, 0\]"):
        ascend.npu_scatter_nd_update_(cache, int32([[0, 0], [5, 0]]), updates[:2])
    assert_same(cache.flatten(0, 1), expected)


@pytest.mark.parametrize("cumsum", [False, True])
def test_load_allocates_packed_keys_and_values(cumsum):
    case = stored()
    lengths = int32([0, *ends(case.kv_lens)] if cumsum else case.kv_lens)
    caches = case.paged(case.k), case.paged(case.v)
    loaded = ascend.npu_paged_cache_load(*caches, case.table, lengths, cumsum=cumsum)
    assert_same(loaded, (torch.cat(case.k), torch.cat(case.v)))


def test_gather_rounds_its_start_down_to_a_block():
    case = stored()
    key, value = case.k[0].new_empty(24, 2, 64), case.v[0].new_empty(24, 2, 32)
    arguments = case.paged(case.k), case.paged(case.v), case.table, int32([20, 0, 4]), key, value
    assert ascend.npu_gather_pa_kv_cache(*arguments, seq_offset=int32([19, 0, 15])) is None
    assert_same((key, value), [torch.cat([x[0][16:36], x[2][:4]]) for x in (case.k, case.v)])


def test_load_from_an_nz_cache():
    case = stored()
    key, value = case.k[0].new_empty(53, 128), case.v[0].new_empty(53, 64)
    caches = to_nz(case.paged(case.k)), to_nz(case.paged(case.v))
    ascend.npu_paged_cache_load(*caches, case.table, int32(case.kv_lens), key=key, value=value)
    assert_same((key, value), [torch.cat(parts).flatten(1) for parts in (case.k, case.v)])


def test_load_does_not_wrap_a_padding_block_around():
    case = stored()
    with pytest.raises(RuntimeError, match="block_table names block -1"):
        ascend.npu_paged_cache_load(*[case.paged(case.k)] * 2, case.table, int32([1, 1, 1]))


def test_scatter_nd_update_on_a_copy():
    before, rows = torch.randn(3, 4, 8), torch.randn(2, 8)
    given, expected = before.clone(), before.clone()
    expected[2, 1] = rows[0]
    assert torch.equal(
        ascend.npu_scatter_nd_update(given, int32([[2, 1], [-1, 3]]), rows), expected
    )
    assert torch.equal(given, before)


HALF, INT8 = torch.float16, torch.int8


@pytest.mark.parametrize(
    ("chip", "key", "value", "block_size", "refusal"),
    [
        ("A2", ("ND", INT8, 64), ("ND", INT8, 32), 8, None),
        ("A2", ("NZ", HALF, 64), ("NZ", HALF, 32), 16, None),
        ("A2", ("NZ", INT8, 64), ("NZ", HALF, 64), 16, None),
        ("310P", ("NZ", HALF, 64), ("NZ", HALF, 64), 16, None),
        ("A2", ("ND", HALF, 64), ("NZ", HALF, 64), 16, "format of value_cache is FRACTAL_NZ"),
        ("A2", ("NZ", HALF, 64), ("NZ", HALF, 64), 8, "a multiple of 16"),
        ("A2", ("ND", INT8, 64), ("ND", HALF, 64), 16, "value_cache is torch.float16"),
        ("A2", ("NZ", INT8, 64), ("NZ", INT8, 64), 16, "value_cache is torch.int8"),
        ("310P", ("ND", HALF, 64), ("ND", HALF, 64), 16, "format of key_cache is ND"),
        ("310P", ("NZ", HALF, 64), ("ND", HALF, 64), 16, "format of value_cache is ND"),
        ("310P", ("NZ", HALF, 64), ("NZ", HALF, 32), 16, "width of value_cache"),
    ],
)
def test_the_caches_that_each_chip_writes(chip, key, value, block_size, refusal):
    tokens, caches = [], []
    for form, dtype, dim in (key, value):
        tokens.append(torch.ones(1, 3, dim, dtype=dtype))
        cache = torch.zeros(2, block_size, 3, dim, dtype=dtype)
        caches.append(to_nz(cache) if form == "NZ" else cache)
    outcome = pytest.raises(RuntimeError, match=refusal) if refusal else nullcontext()
    with ascend.settings(chip=chip, strict=True), outcome:
        ascend._npu_reshape_and_cache(*tokens, *caches, int32([5]))
    assert [cache.sum() for cache in caches] == [0 if refusal else x.numel() for x in tokens]
