"""Random requests in the operators' layouts, and what the float64 oracle makes of them."""

from itertools import accumulate

import numpy as np
import torch
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from oracle import assert_close, assert_lse_close, attend

COMPRESSED = torch.ones(2048, 2048, dtype=torch.int8).triu_(1)


# Whether row i, at position p among the keys, sees key j.
def everything(i, j, p):
    return j >= 0


def causal(i, j, p):
    return j <= p


def band(before, after):
    return lambda i, j, p: (p - before <= j) & (j <= p + after)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def ends(lengths):
    return list(accumulate(lengths))


def poison(like, *shape):
    """Memory that must not reach a result."""
    return like.new_full(shape, 99 if like.dtype == torch.int8 else torch.nan)


def padded(parts, rows=None, end=None):
    """[requests, rows, heads, dim], with each request first, or else ending at row `end`."""
    batch = poison(parts[0], len(parts), rows or max(map(len, parts)), *parts[0].shape[1:])
    for request, part in zip(batch, parts, strict=True):
        start = 0 if end is None else end - len(part)
        request[start : start + len(part)] = part
    return batch


def in_layout(rows, layout):
    """From [T, N, D] or [B, S, N, D]."""
    return {
        "TND": lambda: rows,
        "NTD": lambda: rows.transpose(0, 1),
        "BSND": lambda: rows,
        "BSH": lambda: rows.flatten(2),
        "SBH": lambda: rows.flatten(2).transpose(0, 1),
        "BNSD": lambda: rows.transpose(1, 2),
        "NBSD": lambda: rows.permute(2, 0, 1, 3),
        "NSD": lambda: rows[0].transpose(0, 1),
    }[layout]().contiguous()


def to_nz(cache):
    """[blocks, block_size, heads, dim] as [blocks, heads * dim / 16, block_size, 16]."""
    width = 32 if cache.dtype == torch.int8 else 16
    return torch.stack(cache.flatten(2).split(width, dim=2), dim=1)


def in_form(cache, form):
    """A cache [blocks, block_size, heads, dim] in one of the fused operators' three forms."""
    if form == "flat":
        return cache.flatten(2)
    if form == "heads first":
        return cache.transpose(1, 2).contiguous()
    return to_nz(cache).unflatten(1, (cache.shape[2], -1))


class Requests:
    """`q`, `k` and `v` hold a tensor [tokens, heads, dim] per request. Blocks are shuffled, and
    block 0 belongs to nobody."""

    def __init__(
        self,
        q_lens,
        kv_lens,
        *,
        heads=4,
        kv_heads=2,
        dim=32,
        value_dim=None,
        dtype=torch.bfloat16,
        block_size=16,
    ):
        torch.manual_seed(0)
        self.q_lens, self.kv_lens, self.dtype = q_lens, kv_lens, dtype
        self.heads, self.kv_heads, self.block_size = heads, kv_heads, block_size
        self.scale = 0.9 * dim**-0.5  # Not the core's default.
        self.q = [randn(count, heads, dim, dtype=dtype) for count in q_lens]
        self.k = [randn(count, kv_heads, dim, dtype=dtype) for count in kv_lens]
        self.v = [randn(count, kv_heads, value_dim or dim, dtype=dtype) for count in kv_lens]
        counts = [-(-length // block_size) for length in kv_lens]
        self.num_blocks = sum(counts) + 1
        self.table = torch.full((len(counts), max(counts) + 1), -1, dtype=torch.int32)
        shuffled = (torch.randperm(sum(counts)) + 1).split(counts)
        for row, blocks in zip(self.table, shuffled, strict=True):
            row[: len(blocks)] = blocks

    def slots(self, request):
        positions = torch.arange(self.kv_lens[request])
        blocks = self.table[request, positions // self.block_size]
        return (blocks * self.block_size + positions % self.block_size).int()

    def all_slots(self):
        return torch.cat([self.slots(request) for request in range(len(self.kv_lens))])

    def paged(self, parts):
        """[blocks, block_size, heads, dim]"""
        cache = poison(parts[0], self.num_blocks * self.block_size, *parts[0].shape[1:])
        cache[self.all_slots()] = torch.cat(parts)
        return cache.unflatten(0, (self.num_blocks, self.block_size))

    def fused(self, layout, form=None, **changes):
        """Arguments of `npu_fused_infer_attention_score`, paged if a `form` of cache is given."""
        axes = layout.partition("_")[0]
        packed = "T" in axes
        join = torch.cat if packed else padded
        arguments = {
            "query": in_layout(join(self.q), axes),
            "input_layout": layout,
            "num_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "scale": self.scale,
            "actual_seq_lengths": ends(self.q_lens) if packed else self.q_lens,
            "actual_seq_lengths_kv": ends(self.kv_lens) if packed and not form else self.kv_lens,
        }
        for name, parts in (("key", self.k), ("value", self.v)):
            arguments[name] = (
                in_form(self.paged(parts), form) if form else in_layout(join(parts), axes)
            )
        if form:
            arguments |= {"block_table": self.table, "block_size": self.block_size}
        return arguments | changes

    def fused_v2(self, layout, form=None, **changes):
        names = {
            "num_heads": "num_query_heads",
            "scale": "softmax_scale",
            "actual_seq_lengths": "actual_seq_qlen",
            "actual_seq_lengths_kv": "actual_seq_kvlen",
        }
        arguments = self.fused(layout, form)
        return {names.get(name, name): value for name, value in arguments.items()} | changes

    def atb(self, *, paged, nz=False, **changes):
        """Arguments that the ATB operators share."""
        query = torch.cat(self.q)
        arguments = {
            "query": query,
            "num_heads": self.heads,
            "num_kv_heads": self.kv_heads,
            "scale_value": self.scale,
            "out": poison(query, len(query), self.heads, self.v[0].shape[-1]),
        }
        if not paged:
            return arguments | {"key": torch.cat(self.k), "value": torch.cat(self.v)} | changes
        for name, parts in (("key_cache", self.k), ("value_cache", self.v)):
            arguments[name] = to_nz(self.paged(parts)) if nz else self.paged(parts)
        return (
            arguments | {"block_table": self.table, "context_lens": int32(self.kv_lens)} | changes
        )

    def expect(self, sees=everything, *, hidden=None, bias=None, **options):
        """Packed (out, lse). `hidden` and `bias` give a request's [Lq, Lk] or [Lq, N, Lk]."""
        results = []
        for request, (q, k, v) in enumerate(zip(self.q, self.k, self.v, strict=True)):
            i, j = np.indices((len(q), len(k)))
            mask = sees(i, j, i + len(k) - len(q))
            if hidden is not None:
                mask = mask & ~hidden(request)[: len(q), : len(k)].bool().numpy()
            if bias is not None:
                options["bias"] = bias(request)[: len(q), ..., : len(k)]
            results.append(attend(q, k, v, causal=False, mask=mask, scale=self.scale, **options))
        return tuple(np.concatenate(parts) for parts in zip(*results, strict=True))

    def check(self, result, expected, layout="TND", *, end=None):
        """Compares an output, or (output, LSE), in `layout` with what `expect` returned."""
        out, lse = result if isinstance(result, tuple) else (result, None)
        layout = layout.rpartition("_")[2]
        want, want_lse = (torch.from_numpy(part) for part in expected)
        want_lse = want_lse[..., None].masked_fill(want_lse[..., None] == -np.inf, np.inf)
        if "T" not in layout:
            rows = out.shape[layout.index("S")]
            want = padded(want.split(self.q_lens), rows, end).nan_to_num(0)
            want_lse = padded(want_lse.split(self.q_lens), rows, end).transpose(1, 2)
            want_lse = want_lse.masked_fill(want_lse.isnan(), np.inf)
        dim, want = want.shape[-1], in_layout(want, layout)
        assert (out.shape, out.dtype) == (want.shape, self.dtype)
        assert_close(out.reshape(-1, dim), want.reshape(-1, dim), self.dtype)
        if lse is not None and lse.shape != (0,):
            assert lse.dtype == torch.float32
            assert_lse_close(lse, want_lse, self.dtype)


def largest_scores(case, sees, bias=lambda request: 0):
    """Each row's largest visible score in float64, packed as [tokens, heads]. `sees` also takes
    the request."""
    rows = []
    for request, (q, k) in enumerate(zip(case.q, case.k, strict=True)):
        keys = k.double().repeat_interleave(case.heads // case.kv_heads, dim=1)
        scores = case.scale * torch.einsum("ihd,jhd->ihj", q.double(), keys) + bias(request)
        i, j = np.indices((len(q), len(k)))
        hidden = ~torch.as_tensor(sees(request, i, j, i + len(k) - len(q)))[:, None]
        rows.append(pad(scores.masked_fill(hidden, -np.inf), (0, 1), value=-np.inf).amax(-1))
    return torch.cat(rows)


def rotate_pairs(x, angles):
    """Neighbouring channels as complex numbers in float64, turned by `angles`."""
    return (
        torch.view_as_complex(x.double().unflatten(-1, (-1, 2)).contiguous()) * (1j * angles).exp()
    )


def in_halves(pairs):
    return torch.cat([pairs.real, pairs.imag], dim=-1)


def cos_and_sin(angles, dtype=torch.float32):
    """One angle for each pair of channels, as the operators take it: once for each half."""
    return [torch.cat([part, part], dim=-1).to(dtype) for part in (angles.cos(), angles.sin())]


def rms_norm(x, gamma, epsilon):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt() * gamma.double()


def on_device(arguments):
    """After `install()`: the same arguments, with copies of their tensors on the device."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.npu(), arguments)
