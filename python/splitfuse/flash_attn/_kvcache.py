"""`flash_attn_with_kvcache`: rotate the new tokens, append them, and attend."""

from typing import Any

import torch
from torch import Tensor

import splitfuse as sf
from splitfuse.flash_attn._arguments import (
    per_sequence,
    require_indices,
    require_keys,
    require_numbers,
    with_contiguous_channels,
)
from splitfuse.flash_attn._attention import Attention, Options, Requests
from splitfuse.flash_attn._rotation import rotate


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Attends q [batch, seqlen, nheads, headdim] to caches [rows or blocks, tokens, nheads_k, dim].

    `k` and `v` are first written after each sequence's `cache_seqlens` tokens, which count its left
    padding. A call that is refused leaves the caches as they were.
    """
    require_numbers("q", q, "batch", "seqlen", "nheads", "headdim")
    require_keys(q, k_cache, v_cache, "blocks", "tokens", names=("k_cache", "v_cache"))
    cache, (count, q_len) = sf.KVCache.wrap(k_cache, v_cache, "NHD"), q.shape[:2]
    table = _page_table(cache, count, cache_batch_idx, block_table)
    capacity = table.shape[1] * cache.page_size

    num_new = 0
    if k is not None or v is not None:
        if k is None or v is None or cache_seqlens is None:
            raise ValueError("to append to the caches, give all of k, v and cache_seqlens")
        require_numbers("k", k, count, "seqlen_new", cache.num_kv_heads, cache.head_dim)
        require_numbers("v", v, *k.shape[:-1], cache.value_dim)
        require_keys(q, k, v, count, "seqlen_new")
        num_new = k.shape[1]
    if num_new > capacity:
        raise ValueError(f"k has {num_new} tokens, but the caches hold {capacity} for a sequence")
    cached = capacity if cache_seqlens is None else cache_seqlens
    ends = per_sequence("cache_seqlens", cached, count, capacity - num_new)
    pads = _left_pads(cache_leftpad, ends)
    kv_lens = [end - pad + num_new for end, pad in zip(ends, pads, strict=True)]
    options = Options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    attention = Attention(q, cache, Requests([q_len] * count, kv_lens, table, pads), options)

    if k is not None and v is not None:
        first = torch.tensor(ends, dtype=torch.int64, device="cpu")[:, None]
        positions = first + torch.arange(num_new, device="cpu")
        if rotary_cos is not None or rotary_sin is not None:
            angles = ("rotary_cos", rotary_cos), ("rotary_sin", rotary_sin)
            k = rotate(k, *angles, positions, rotary_interleaved)
            # Queries that see every key all count as the first new token.
            is_ordered = causal or max(window_size) >= 0
            steps = torch.arange(q_len if is_ordered else 1, device="cpu")
            q = rotate(q, *angles, first + steps, rotary_interleaved)
        k, v = (with_contiguous_channels(each.flatten(0, 1)) for each in (k, v))
        cache.write(k, v, _slots(cache, table, positions))
    elif rotary_cos is not None or rotary_sin is not None:
        raise ValueError("rotary_cos and rotary_sin apply only where k and v are given")
    out, lse = attention.run(q, with_lse=return_softmax_lse)
    return (out, lse) if return_softmax_lse else out


def _page_table(
    cache: sf.KVCache, count: int, cache_batch_idx: Tensor | None, block_table: Tensor | None
) -> Tensor:
    """Without a block table, a row of the caches is one long page."""
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx must be left out when block_table is given")
        require_indices("block_table", block_table, count, "blocks")
        return block_table
    if cache_batch_idx is not None:
        per_sequence("cache_batch_idx", cache_batch_idx, count, cache.num_pages - 1)
        return cache_batch_idx[:, None]
    if cache.num_pages < count:
        raise ValueError(f"k_cache has {cache.num_pages} rows, but q has {count} sequences")
    return torch.arange(count, device="cpu")[:, None]


def _left_pads(cache_leftpad: Tensor | None, ends: list[int]) -> list[int]:
    if cache_leftpad is None:
        return [0] * len(ends)
    require_indices("cache_leftpad", cache_leftpad, len(ends))
    pads: list[int] = cache_leftpad.tolist()
    for index, (pad, end) in enumerate(zip(pads, ends, strict=True)):
        if not 0 <= pad <= end:
            raise ValueError(
                f"cache_leftpad[{index}] is {pad}, but must be from 0 to its cache_seqlens, {end}"
            )
    return pads


def _slots(cache: sf.KVCache, table: Tensor, positions: Tensor) -> Tensor:
    pages = table.gather(1, positions // cache.page_size).long()
    if len(wrong := pages[(pages < 0) | (pages >= cache.num_pages)]):
        raise ValueError(
            f"block_table puts a new token in block {wrong[0]}, but the blocks are "
            f"0 to {cache.num_pages - 1}"
        )
    return (pages * cache.page_size + positions % cache.page_size).flatten()
