"""Bad input is refused by name, and nothing is written."""

import numpy as np
import pytest
import torch
from core_support import Case

import splitfuse as sf

Q_SHAPE = (26, 4, 24)


def odd_strides():
    return np.zeros(Q_SHAPE[:2], [("row", "float32", 24), ("tag", "int8")])["row"]


def unaligned():
    return np.zeros(4 * np.prod(Q_SHAPE) + 1, "uint8")[1:].view("float32").reshape(Q_SHAPE)


def without_storage():
    tensor = torch.zeros(2, *Q_SHAPE)[1]
    tensor.untyped_storage().resize_(0)
    return tensor


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("make_q", "error", "message"),
    [
        (lambda: np.zeros(Q_SHAPE).tolist(), TypeError, "q is of type list"),
        (lambda: np.zeros(Q_SHAPE), TypeError, "q is float64"),
        (lambda: np.zeros(Q_SHAPE, "uint16"), TypeError, "q is uint16"),
        (lambda: np.zeros(Q_SHAPE, "int32"), TypeError, "q is int32"),
        (lambda: np.zeros(Q_SHAPE, object), TypeError, "q is object"),
        (lambda: np.zeros(Q_SHAPE, ">f4"), TypeError, "q is >f4.*byte order"),
        (lambda: np.ma.zeros(Q_SHAPE, "float32"), TypeError, "q is a masked array"),
        (lambda: np.zeros((), "float32"), ValueError, "q has no axes"),
        (lambda: np.zeros(24, "float32"), ValueError, "q has"),
        (lambda: np.zeros((1, 1, *Q_SHAPE), "float32"), ValueError, "q has 5 axes"),
        (lambda: np.zeros((25, 4, 24), "float32"), ValueError, "q has"),
        (lambda: np.zeros(Q_SHAPE, "float32", order="F"), ValueError, "q has stride"),
        (odd_strides, ValueError, "q has a stride of 97 bytes"),
        (unaligned, ValueError, "q is not aligned"),
        (lambda: torch.zeros(Q_SHAPE, dtype=torch.float64), TypeError, "q is torch.float64"),
        (lambda: torch.zeros(Q_SHAPE, dtype=torch.uint8), TypeError, "q is torch.uint8"),
        (lambda: torch.zeros(Q_SHAPE, device="meta"), TypeError, "q is on meta"),
        (lambda: torch.zeros(Q_SHAPE).to_sparse(), TypeError, "q must be a dense tensor"),
        (lambda: torch.zeros(Q_SHAPE)._neg_view(), ValueError, "q is lazily negated"),
        (lambda: torch.zeros(Q_SHAPE, requires_grad=True), ValueError, "q requires grad"),
        (without_storage, ValueError, "q reaches beyond its storage"),
    ],
)
def test_arrays(rng, make_q, error, message):
    case = Case(rng)
    with pytest.raises(error, match=f"^{message}"):
        sf.attention(make_q(), case.cache, case.batch)


def test_a_parameter_is_fine_without_grad_mode(rng):
    case = Case(rng, framework="torch")
    with torch.no_grad():
        case.check(sf.attention(torch.nn.Parameter(case.q), case.cache, case.batch))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"causal": "yes"}, TypeError, "causal has 'yes'"),
        ({"causal": [True, 2, True, True]}, TypeError, "causal has 2"),
        ({"causal": [True]}, ValueError, "causal"),
        ({"window": 0}, ValueError, "window"),
        ({"window": 2.5}, TypeError, "window has 2.5"),
        ({"window": True}, TypeError, "window has True"),
        ({"window": 2**70}, ValueError, "window has .* 64 bits"),
        ({"window": (1, 2, 3)}, ValueError, r"window is \(1, 2, 3\)"),
        ({"scale": float("nan")}, ValueError, "scale"),
        ({"alibi_slopes": [1, 2, 3, "4"]}, TypeError, "alibi_slopes has '4'"),
        ({"sink_logits": [0.0]}, ValueError, "sink_logits"),
        ({"mask": np.array(False)}, ValueError, "mask has no axes"),
        ({"mask": np.ones((26, 37), "float32")}, TypeError, "mask"),
        ({"out_dtype": "float64"}, TypeError, "out_dtype is 'float64'"),
        ({"out_dtype": float}, TypeError, "out_dtype is <class 'float'>"),
        ({"out_dtype": "float16"}, TypeError, "out_dtype is float16"),
        ({"lse": read_only(np.zeros((26, 4), "float32"))}, ValueError, "lse is read-only"),
        ({"lse": torch.zeros(4).expand(26, 4)}, ValueError, "lse"),
    ],
)
def test_options(rng, options, error, message):
    case = Case(rng)
    out = np.full((26, 4, 16), 7, "float32")
    with pytest.raises(error, match=message):
        sf.attention(case.q, case.cache, case.batch, out=out, **options)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        ((1, [4], [[0]]), TypeError, "q_lens has 1 where it must have a list"),
        (("1", [4], [[0]]), TypeError, "q_lens has '1'"),
        (([1.0], [4], [[0]]), TypeError, "q_lens has 1.0"),
        (([-1], [4], [[0]]), ValueError, "q_lens"),
        (([1], np.ones(1, "float32"), [[0]]), TypeError, "kv_lens is float32"),
        (([1], [4, 4], [[0]]), ValueError, "kv_lens"),
        (([1], [4], [0]), TypeError, "page_table has 0"),
        (([1], [4], [[99]]), ValueError, "page_table"),
        (([1], [4], [[2**32]]), ValueError, "page_table"),
        (([1, 1], [8, 8], [[0, 1], [2]]), ValueError, "page_table"),
    ],
)
def test_batches(batch, error, message):
    with pytest.raises(error, match=message):
        sf.Plan(sf.Batch(*batch), sf.CacheGeometry(3, 4, 1, 8), 1)


@pytest.mark.parametrize("slots", [[0, 10**6], [0, -2], [0, 0.5], [0], np.zeros(2, "uint8")])
def test_a_refused_write_changes_nothing(rng, slots):
    case = Case(rng)
    before = case.keys.copy()
    with pytest.raises((TypeError, ValueError), match="slots"):
        case.cache.write(case.k[:2], case.v[:2], slots)
    np.testing.assert_array_equal(case.keys, before)


@pytest.mark.parametrize("name", ["keys", "values", "key_scale", "value_scale"])
def test_a_read_only_array_is_never_written(name):
    arrays = {name: np.ones((2, 1, 1, 8), "int8") for name in ("keys", "values")}
    arrays |= {name: np.ones((2, 1, 1), "float32") for name in ("key_scale", "value_scale")}
    read_only(arrays[name])
    cache = sf.KVCache.wrap(**arrays)
    row = np.zeros((1, 1, 8), "float32")
    for change in (
        lambda: cache.write(row, row, [0]),
        lambda: cache.copy_pages([0], [1]),
        lambda: cache.copy_slots([0], [1]),
    ):
        with pytest.raises(ValueError, match="read.only"):
            change()
    assert all((array == 1).all() for array in arrays.values())
    assert (sf.attention(row, cache, sf.Batch([1], [1], [[0]])) == 1).all()


ROWS = np.zeros((2, 1, 8), "float32")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sf.KVCache(1, 1, 1, 8, "float8"), TypeError, "dtype is 'float8'"),
        (lambda: sf.KVCache(1, 1, 1, 8, "int32"), TypeError, "dtype"),
        (lambda: sf.KVCache(1, 1, 1, 8, "int8", value_dim=0), ValueError, "value_dim is 0"),
        (lambda: sf.KVCache(1, 1, 1, 8, "int8", key_scale=[[1], [1, 2]]), ValueError, "key_scale"),
        (lambda: sf.KVCache(2**30, 2**10, 2**4, 2**10, "float32"), MemoryError, None),
        (lambda: sf.KVCache.wrap(ROWS, ROWS, "BSHD"), ValueError, "layout is 'BSHD'"),
        (lambda: sf.Plan(sf.Batch([], []), ROWS, 1), TypeError, "cache is of type"),
        (lambda: sf.Shard(2, 2), ValueError, "index is 2"),
        (lambda: sf.Shard(0, 0), ValueError, "count is 0"),
        (lambda: sf.Shard().owner(-1), ValueError, "position is -1"),
        (lambda: sf.merge([], []), ValueError, "outs is empty"),
        (lambda: sf.merge([None], [None]), TypeError, "outs has None"),
        (lambda: sf.merge([ROWS, ROWS], [ROWS[..., 0]]), ValueError, "lses"),
        (lambda: sf.set_num_threads(-1), ValueError, "num_threads is -1"),
        (lambda: sf.set_isa("mmx"), ValueError, "mmx"),
    ],
)
def test_other_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()
