"""flash-attn's options and results, in terms of a plan."""

import math
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

import splitfuse as sf
from splitfuse.flash_attn._arguments import require_numbers, with_contiguous_channels

_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


class Requests(NamedTuple):
    """The arguments of a `Batch`, so that one request can be taken out."""

    q_lens: list[int]
    kv_lens: list[int]
    page_table: Tensor | None = None
    kv_offsets: list[int] | None = None

    def batch(self, part: slice) -> sf.Batch:
        table, offsets = self.page_table, self.kv_offsets
        return sf.Batch(
            self.q_lens[part],
            self.kv_lens[part],
            None if table is None else table[part],
            kv_offsets=None if offsets is None else offsets[part],
        )


class Options(NamedTuple):
    softmax_scale: float | None
    causal: bool
    window_size: tuple[int, int]
    softcap: float
    alibi_slopes: Tensor | None


class Attention:
    """One call. Making it checks and plans, so that a cache is written only if `run` will work."""

    def __init__(self, q: Tensor, cache: sf.KVCache, requests: Requests, options: Options) -> None:
        self._cache, self._score_options = cache, _score_options(options)
        count, heads = len(requests.q_lens), q.shape[-2]
        slopes = _slopes_of_parts(options.alibi_slopes, count, heads)
        parts = rows = [slice(None)]
        if len(slopes) > 1:
            parts = rows = [slice(index, index + 1) for index in range(count)]
            if q.ndim == 3:
                starts = list(accumulate(requests.q_lens[:-1], initial=0))
                rows = list(map(slice, starts, [*starts[1:], None]))
        causal, window = bool(options.causal), _band(options.window_size)
        plans = [
            sf.Plan(requests.batch(part), cache, heads, causal=causal, window=window)
            for part in parts
        ]
        self._parts = list(zip(plans, rows, slopes, strict=True))

    def run(self, q: Tensor, *, with_lse: bool) -> tuple[Tensor, Tensor | None]:
        """The LSE has its heads before its tokens, and +inf for a row that sees no key."""
        q = with_contiguous_channels(q)
        out = q.new_empty(*q.shape[:-1], self._cache.value_dim)
        lse = q.new_empty(q.shape[:-1], dtype=torch.float32) if with_lse else None
        for plan, rows, slopes in self._parts:
            plan.run(
                q[rows],
                self._cache,
                alibi_slopes=slopes,
                out=out[rows],
                lse=None if lse is None else lse[rows],
                **self._score_options,
            )
        if lse is not None:
            lse = lse.masked_fill_(lse == -math.inf, math.inf).transpose(-1, -2).contiguous()
        return out, lse


def _band(window_size: tuple[int, int]) -> tuple[int | None, int | None] | None:
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise ValueError(f"window_size is {window_size!r}, but must be a pair (left, right)")
    left, right = (None if side < 0 else side for side in window_size)
    return None if left is None and right is None else (left, right)


def _score_options(options: Options) -> dict[str, Any]:
    scale = None if options.softmax_scale is None else float(options.softmax_scale)
    if scale is not None and not abs(scale) <= _LARGEST_FLOAT32:
        raise ValueError(f"softmax_scale is {scale}, but must be finite in float32")
    softcap = float(options.softcap)
    if not (softcap <= 0 or 1e-30 <= softcap <= 1e30):
        raise ValueError(f"softcap is {softcap}, but must be 0 for none, or from 1e-30 to 1e30")
    return {"scale": scale, "softcap": softcap if softcap > 0 else None}


def _slopes_of_parts(slopes: Tensor | None, count: int, heads: int) -> list[Tensor | None]:
    """A plan takes one slope for each head, so sequences with their own are run apart."""
    if slopes is None:
        return [None]
    is_shared = getattr(slopes, "ndim", 1) == 1
    require_numbers("alibi_slopes", slopes, *([heads] if is_shared else [count, heads]))
    if is_shared:
        return [slopes]
    if count == 0:
        return [None]
    return [slopes[0]] if (slopes == slopes[0]).all() else list(slopes)
