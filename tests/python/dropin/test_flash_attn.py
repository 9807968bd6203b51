"""`splitfuse.flash_attn` against the oracle, with the meaning that flash-attn documents."""

import importlib.util
import itertools
import math
import random
import sys
import types

import numpy as np
import pytest
import torch

import splitfuse.flash_attn as fa
from oracle import assert_close, assert_lse_close, attend
from splitfuse.flash_attn.bert_padding import pad_input, unpad_input
from splitfuse.flash_attn.layers.rotary import apply_rotary_emb


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32)


def cumulative(lengths):
    return ints(itertools.accumulate(lengths, initial=0))


class Draw:
    """Random heads and options."""

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16])
        self.count, self.kv_heads = rng.randint(1, 3), rng.randint(1, 2)
        self.heads, self.dim = self.kv_heads * rng.randint(1, 3), rng.choice([16, 40, 64])
        slopes = rng.choice([None, None, (self.heads,), (self.count, self.heads)])
        self.options = {
            "softmax_scale": rng.choice([None, 0.2]),
            "causal": rng.random() < 0.5,
            "window_size": rng.choice([(-1, -1), (-1, -1), (5, 0), (0, 3), (-1, 2), [9, -1]]),
            "softcap": rng.choice([0.0, 0.0, 2.0]),
            "alibi_slopes": slopes and torch.rand(slopes) / 4,
        }

    def length(self):
        return self.rng.choice([0, 1, 1, 3, 20, 45])

    def qkv(self, q_rows, kv_rows):
        """Values away from 0 do not cancel, which the accuracy promise exempts."""
        q, k, v = (
            torch.randn(*rows, heads, self.dim)
            for rows, heads in ((q_rows, self.heads), *[(kv_rows, self.kv_heads)] * 2)
        )
        if self.rng.random() < 0.2:
            q, k = (each.mT.contiguous().mT for each in (q, k))
        return q.to(self.dtype), k.to(self.dtype), (v + 1).to(self.dtype)

    def check(self, index, out, lse, q, k, v):
        """The results for one sequence."""
        options, slopes = self.options, self.options["alibi_slopes"]
        expected, expected_lse = attend(
            q,
            k,
            v,
            causal=options["causal"],
            window=[None if side == -1 else side for side in options["window_size"]],
            scale=options["softmax_scale"],
            softcap=options["softcap"] or None,
            alibi_slopes=None if slopes is None else slopes.expand(self.count, -1)[index],
        )
        assert (out.dtype, lse.dtype) == (self.dtype, torch.float32)
        assert_close(out, expected)
        assert_lse_close(lse.T, np.where(expected_lse == -np.inf, np.inf, expected_lse), self.dtype)


def in_blocks(rows, block_size):
    """[batch, tokens, ...] in shuffled blocks, with their table."""
    blocks = rows.reshape(-1, block_size, *rows.shape[2:])
    order = torch.randperm(len(blocks), generator=torch.Generator().manual_seed(0))
    return blocks[order.argsort()].contiguous(), order.view(len(rows), -1).int()


def rotated(x, cos, sin, positions, interleaved):
    """A pair of channels is a complex number. x is [tokens, heads, dim]."""
    half = cos.shape[1]
    pairs = torch.arange(2 * half)
    pairs = pairs.view(half, 2) if interleaved else pairs.view(2, half).T
    turn = torch.complex(cos.float(), sin.float())[positions][:, None]
    out = x.float().clone()
    out[..., pairs] = torch.view_as_real(torch.view_as_complex(out[..., pairs].contiguous()) * turn)
    return out.to(x.dtype)


def quarter_turns(length, half, dtype):
    """Rotations that round nothing, so that results can be held to the accuracy promise."""
    angles = torch.randint(0, 4, (length, half)) * math.pi / 2
    return angles.cos().round().to(dtype), angles.sin().round().to(dtype)


def test_padded_batches():
    for seed in range(120):
        draw = Draw(seed)
        q, k, v = draw.qkv((draw.count, draw.length()), (draw.count, draw.length()))
        out, lse, probs = fa.flash_attn_func(q, k, v, **draw.options, return_attn_probs=True)
        assert out.is_contiguous() and lse.is_contiguous() and probs.numel() == 0
        for index in range(draw.count):
            draw.check(index, out[index], lse[index], q[index], k[index], v[index])
        packed = fa.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), **draw.options)
        assert torch.equal(packed, out)


@pytest.mark.parametrize("paged", [False, True])
def test_sequences_of_different_lengths(paged):
    for seed in range(100):
        draw = Draw(seed)
        q_lens, kv_lens = ([draw.length() for _ in range(draw.count)] for _ in range(2))
        q, k, v = draw.qkv((sum(q_lens),), (draw.count, 48))
        seen = torch.arange(48) < torch.tensor(kv_lens)[:, None]
        k[~seen] = v[~seen] = math.nan
        lengths = cumulative(q_lens), cumulative(kv_lens), max(q_lens), max(kv_lens)
        keys, values, table = k[seen], v[seen], None
        if paged:
            (keys, table), (values, _) = in_blocks(k, 16), in_blocks(v, 16)
        out, lse, _ = fa.flash_attn_varlen_func(
            q, keys, values, *lengths, **draw.options, return_attn_probs=True, block_table=table
        )
        parts = zip(out.split(q_lens), lse.split(q_lens, 1), q.split(q_lens), strict=True)
        for index, part in enumerate(parts):
            draw.check(index, *part, k[index, seen[index]], v[index, seen[index]])
        if not paged:
            kv = torch.stack([keys, values], 1)
            packed = fa.flash_attn_varlen_kvpacked_func(q, kv, *lengths, **draw.options)
            assert torch.equal(packed, out)


def test_packed_qkv_with_every_argument_by_position():
    qkv, slopes = torch.randn(2, 9, 3, 2, 16), torch.rand(2)
    options = {"softmax_scale": 0.1, "window_size": (3, 1), "softcap": 2.0, "alibi_slopes": slopes}
    out, lse, _ = fa.flash_attn_func(*qkv.unbind(2), **options, return_attn_probs=True)
    by_position = (0.0, 0.1, False, (3, 1), 2.0, slopes, True, True)
    padded = fa.flash_attn_qkvpacked_func(qkv, *by_position)
    torch.testing.assert_close(padded[:2], (out, lse))
    flat = fa.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), ints([0, 9, 18]), 9, *by_position)
    torch.testing.assert_close(flat[:2], (out.flatten(0, 1), torch.cat(list(lse), 1)))


@pytest.mark.parametrize(
    ("q_len", "kv_len", "means"), [(2, 5, [2.5, 3]), (5, 2, [0, 0, 0, 1, 1.5])]
)
def test_causality_is_aligned_bottom_right(q_len, kv_len, means):
    v = torch.arange(1.0, kv_len + 1).view(1, -1, 1, 1)
    out = fa.flash_attn_func(torch.zeros(1, q_len, 1, 1), v, v, causal=True)
    assert out.flatten().tolist() == pytest.approx(means)


def test_an_empty_batch():
    q = torch.zeros(0, 3, 2, 8)
    assert fa.flash_attn_func(q, q, q, alibi_slopes=torch.zeros(0, 2)).shape == q.shape
    rows = q.flatten(0, 1)
    assert fa.flash_attn_varlen_func(rows, rows, rows, *[ints([0])] * 2, 0, 0).shape == rows.shape


@pytest.mark.parametrize("layout", ["rows", "chosen rows", "paged"])
def test_with_a_cache(layout):
    for seed in range(80):
        draw = Draw(seed)
        rng, count = draw.rng, draw.count
        q_len = rng.choice([1, 1, 4, 18])
        num_new = rng.choice([0, q_len, q_len, 7])
        q, k, v = draw.qkv((count, q_len), (count, num_new))
        _, keys, values = (each.contiguous() for each in draw.qkv((0,), (count, 64)))
        ends = [rng.choice([0, 15, 16, 37, 64 - num_new]) for _ in range(count)]
        pads = [rng.randint(0, end) * (seed % 2) for end in ends]
        unused = (torch.arange(64) < ints(pads)[:, None]) | (
            torch.arange(64) >= ints(ends)[:, None]
        )
        keys[unused] = values[unused] = math.nan

        options = {"cache_seqlens": ints(ends), "cache_leftpad": ints(pads) if seed % 2 else None}
        rotary, interleaved = num_new and rng.random() < 0.6, rng.random() < 0.5
        if num_new:
            options |= {"k": k, "v": v}
        if rotary:
            cos, sin = quarter_turns(90, rng.choice([8, draw.dim // 2]), draw.dtype)
            options |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}

        def stored(rows, options=options):
            if layout == "paged":
                rows, options["block_table"] = in_blocks(rows, 16)
            elif layout == "chosen rows":
                options["cache_batch_idx"] = ints(range(len(rows), 0, -1))
                rows = torch.cat([torch.zeros_like(rows[:1]), rows.flip(0)])
            return rows.clone()

        caches = [stored(keys), stored(values)]
        out, lse = fa.flash_attn_with_kvcache(
            q, *caches, **options, **draw.options, return_softmax_lse=True
        )

        is_ordered = draw.options["causal"] or draw.options["window_size"] != (-1, -1)
        for index, (pad, end) in enumerate(zip(pads, ends, strict=True)):
            queries, new_keys = q[index], k[index]
            if rotary:
                positions = end + torch.arange(q_len) * is_ordered
                queries = rotated(queries, cos, sin, positions, interleaved)
                new_keys = rotated(new_keys, cos, sin, end + torch.arange(num_new), interleaved)
            keys[index, end : end + num_new], values[index, end : end + num_new] = (
                new_keys,
                v[index],
            )
            own = index, slice(pad, end + num_new)
            draw.check(index, out[index], lse[index], queries, keys[own], values[own])
        expected = [stored(keys), stored(values)]
        torch.testing.assert_close(caches, expected, atol=0, rtol=0, equal_nan=True)


def test_cache_seqlens_may_be_one_number_or_left_out():
    q, k, v = torch.randn(2, 1, 2, 16), *torch.randn(2, 2, 30, 2, 16)
    assert torch.equal(fa.flash_attn_with_kvcache(q, k, v), fa.flash_attn_func(q, k, v))
    shorter = fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=11)
    assert torch.equal(shorter, fa.flash_attn_func(q, k[:, :11], v[:, :11]))


ANGLES = torch.ones(32, 8)
BAD_APPENDS = [
    ({"cache_seqlens": ints([3, 31])}, r"cache_seqlens\[1\] is 31, but must be from 0 to 30"),
    ({"cache_seqlens": -1}, r"cache_seqlens\[0\] is -1"),
    ({"cache_seqlens": ints([3])}, r"cache_seqlens has shape \[1\], but must be \[2\]"),
    ({"cache_seqlens": torch.ones(2)}, "cache_seqlens is torch.float32"),
    ({"cache_seqlens": None}, "all of k, v and cache_seqlens"),
    ({"v": None}, "all of k, v and cache_seqlens"),
    ({"v": torch.ones(2, 3, 2, 16)}, "v has shape"),
    ({"k": torch.ones(2, 2, 2, 16).half()}, "k is torch.float16"),
    ({"q": torch.ones(2, 2, 3, 16)}, "k_cache has 2 heads, which must divide the 3"),
    ({"q": torch.ones(2, 2, 4, 8)}, "k_cache has shape"),
    ({"q": torch.ones(3, 2, 4, 16)}, "k_cache has 2 rows, but q has 3"),
    ({"q": torch.ones(2, 2, 4, 16).double()}, "q is torch.float64"),
    ({"q": torch.ones(2, 2, 4, 16, device="meta")}, "q is on meta"),
    ({"q": torch.ones(2, 2, 4, 16, requires_grad=True)}, "q requires grad"),
    ({"cache_batch_idx": ints([0, 2])}, r"cache_batch_idx\[1\] is 2"),
    ({"cache_leftpad": ints([0, 6])}, r"cache_leftpad\[1\] is 6"),
    ({"block_table": ints([[0], [2]])}, "page_table"),
    ({"block_table": ints([[0], [1]]), "cache_batch_idx": ints([0, 1])}, "must be left out"),
    (
        {"block_table": ints([[0, 0], [-1, 1]]), "cache_seqlens": 31, "window_size": (0, 0)}
        | {"q": torch.ones(2, 1, 4, 16)},
        "block_table puts a new token in block -1",
    ),
    ({"rotary_cos": ANGLES}, "must be given together"),
    ({"rotary_cos": ANGLES[:6], "rotary_sin": ANGLES[:6]}, "must reach position 6"),
    ({"rotary_cos": ANGLES.T, "rotary_sin": ANGLES.T}, "turns 64 channels"),
    ({"rotary_cos": ANGLES, "rotary_sin": ANGLES, "k": None, "v": None}, "only where k and v"),
    ({"softmax_scale": math.inf}, "softmax_scale is inf"),
    ({"softcap": math.nan}, "softcap is nan"),
    ({"window_size": 4}, "window_size is 4"),
    ({"alibi_slopes": torch.ones(3, 4)}, "alibi_slopes has shape"),
]


@pytest.mark.parametrize(("change", "message"), BAD_APPENDS, ids=[text for _, text in BAD_APPENDS])
def test_a_refused_append_writes_nothing(change, message):
    caches, new = torch.zeros(2, 2, 32, 2, 16), torch.ones(2, 2, 2, 16)
    good = {"q": torch.ones(2, 2, 4, 16), "k": new, "v": new, "cache_seqlens": 5}
    with torch.enable_grad(), pytest.raises((ValueError, TypeError), match=message):
        fa.flash_attn_with_kvcache(k_cache=caches[0], v_cache=caches[1], **good | change)
    assert not caches.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dropout_p": 0.1}, "dropout_p is 0.1, but must be 0"),
        ({"cu_seqlens_q": ints([2, 5, 9])}, "cu_seqlens_q starts with"),
        ({"cu_seqlens_q": ints([0, 5, 4])}, "cu_seqlens_q falls from 5 to 4"),
        ({"cu_seqlens_k": ints([0, 5, 10])}, "cu_seqlens_k ends at 10"),
        ({"cu_seqlens_k": ints([0, 9])}, r"cu_seqlens_k has shape \[2\], but must be \[3\]"),
        ({"cu_seqlens_k": [0, 4, 9]}, "cu_seqlens_k is of type list"),
        ({"block_table": ints([[0], [1]])}, r"k has shape .* must be \[blocks, tokens"),
    ],
)
def test_bad_sequences_are_refused_by_name(change, message):
    good = dict.fromkeys("qkv", torch.ones(9, 2, 8)) | {"max_seqlen_q": 5, "max_seqlen_k": 5}
    good |= dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], ints([0, 4, 9]))
    with pytest.raises((ValueError, TypeError), match=message):
        fa.flash_attn_varlen_func(**good | change)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_rotary_embedding(interleaved):
    x, angles, offsets = torch.randn(2, 5, 3, 20), torch.randn(12, 8), ints([7, 2])
    tables = angles.cos(), angles.sin()
    expected = torch.stack(
        [rotated(x[row], *tables, offsets[row] + torch.arange(5), interleaved) for row in (0, 1)]
    )
    out = apply_rotary_emb(x, *tables, interleaved, seqlen_offsets=offsets)
    torch.testing.assert_close(out, expected)
    rows = x.flatten(0, 1)
    assert apply_rotary_emb(rows, *tables, interleaved, True, offsets, ints([0, 5, 10]), 5) is rows
    torch.testing.assert_close(x, expected)


def test_padding_is_removed_and_restored():
    x, mask = torch.randn(2, 4, 3), torch.tensor([[0, 1, 1, 1], [1, 0, 0, 0]])
    rows, indices, cu_seqlens, longest, used = unpad_input(x, mask)
    assert torch.equal(rows, x[mask.bool()])
    assert (cu_seqlens.tolist(), longest, used.tolist()) == ([0, 3, 4], 3, [3, 1])
    assert cu_seqlens.dtype == used.dtype == torch.int32
    assert torch.equal(pad_input(rows, indices, 2, 4), x * mask[..., None])
    _, _, cu_seqlens, longest, used = unpad_input(x, mask, 1 - mask)
    assert (cu_seqlens.tolist(), longest, used.tolist()) == ([0, 4, 8], 4, [3, 1])


@pytest.fixture
def uninstall():
    def remove():
        for name in [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]:
            del sys.modules[name]

    remove()
    yield
    remove()


def test_install_makes_the_imports_work(uninstall):
    fa.install()
    fa.install()
    import flash_attn.bert_padding
    from flash_attn.flash_attn_interface import flash_attn_varlen_func
    from flash_attn.layers.rotary import apply_rotary_emb_func

    assert flash_attn.flash_attn_func is fa.flash_attn_func
    assert flash_attn.bert_padding.pad_input is pad_input
    assert flash_attn_varlen_func is fa.flash_attn_varlen_func
    assert apply_rotary_emb_func is apply_rotary_emb
    assert importlib.util.find_spec("flash_attn") is not None
    with pytest.raises(ModuleNotFoundError):
        import flash_attn.ops


def test_install_leaves_an_imported_flash_attn_alone(uninstall):
    real = sys.modules["flash_attn"] = types.ModuleType("flash_attn")
    with pytest.raises(RuntimeError, match="already imported"):
        fa.install()
    assert sys.modules["flash_attn"] is real
