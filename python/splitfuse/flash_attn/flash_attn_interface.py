"""flash-attn's attention functions. Causality is aligned bottom right.

`deterministic` concerns only a backward pass, and the `max_seqlen` arguments only size a GPU's
grid, so neither changes a result.
"""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import splitfuse as sf
from splitfuse.flash_attn._arguments import (
    lengths_of,
    require_indices,
    require_keys,
    require_numbers,
    with_contiguous_channels,
)
from splitfuse.flash_attn._attention import Attention, Options, Requests
from splitfuse.flash_attn._kvcache import flash_attn_with_kvcache

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attends q [batch, seqlen, nheads, headdim] to k and v [batch, seqlen_k, nheads_k, headdim].

    With `return_attn_probs` it returns the output, the LSE [batch, nheads, seqlen] and an empty
    tensor, as flash-attn does without dropout.
    """
    require_numbers("q", q, "batch", "seqlen", "nheads", "headdim")
    count = len(q)
    require_keys(q, k, v, count, "seqlen_k")
    own_pages = torch.arange(count, device="cpu")[:, None]
    requests = Requests([q.shape[1]] * count, [k.shape[1]] * count, own_pages)
    options = Options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, requests, options, dropout_p, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """As `flash_attn_func`, on sequences that lie end to end: q is [total_q, nheads, headdim].

    With `block_table`, k and v are [blocks, tokens, nheads_k, headdim]. The LSE is
    [nheads, total_q].
    """
    require_numbers("q", q, "total_q", "nheads", "headdim")
    q_lens = lengths_of("cu_seqlens_q", cu_seqlens_q, "batch + 1", len(q))
    if block_table is None:
        require_keys(q, k, v, "total_k")
        kv_lens = lengths_of("cu_seqlens_k", cu_seqlens_k, len(cu_seqlens_q), len(k))
        requests = Requests(q_lens, kv_lens, kv_offsets=list(accumulate(kv_lens, initial=0))[:-1])
    else:
        require_keys(q, k, v, "blocks", "tokens")
        require_indices("block_table", block_table, len(q_lens), "blocks")
        kv_lens = lengths_of("cu_seqlens_k", cu_seqlens_k, len(cu_seqlens_q), None)
        requests = Requests(q_lens, kv_lens, block_table)
    options = Options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, requests, options, dropout_p, return_attn_probs)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    requests: Requests,
    options: Options,
    dropout_p: float,
    return_attn_probs: bool,
) -> Any:
    if dropout_p != 0:
        raise ValueError(f"dropout_p is {dropout_p}, but must be 0: put the model in eval() mode")
    cache = sf.KVCache.wrap(with_contiguous_channels(k), with_contiguous_channels(v), "NHD")
    out, lse = Attention(q, cache, requests, options).run(q, with_lse=return_attn_probs)
    return (out, lse, q.new_empty(0)) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on qkv [batch, seqlen, 3, nheads, headdim]."""
    q, k, v = _unpack("qkv", qkv, "batch", "seqlen", 3)
    options = Options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return flash_attn_func(q, k, v, dropout_p, *options, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on kv [batch, seqlen_k, 2, nheads_k, headdim]."""
    k, v = _unpack("kv", kv, "batch", "seqlen_k", 2)
    options = Options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return flash_attn_func(q, k, v, dropout_p, *options, deterministic, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on qkv [total, 3, nheads, headdim]."""
    q, k, v = _unpack("qkv", qkv, "total", 3)
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    options = Options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    arguments = *lengths, dropout_p, *options, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, *arguments)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on kv [total_k, 2, nheads_k, headdim]."""
    k, v = _unpack("kv", kv, "total_k", 2)
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = Options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    arguments = *lengths, dropout_p, *options, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, *arguments)


def _unpack(name: str, packed: Tensor, *axes: int | str) -> tuple[Tensor, ...]:
    require_numbers(name, packed, *axes, "nheads", "headdim")
    return packed.unbind(-3)
