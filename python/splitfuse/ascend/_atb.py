"""The ATB attention operators. Their lengths are per request, and they fill `out`."""

import math
from typing import Any

import torch
from torch import Tensor

import splitfuse as sf
from splitfuse.ascend import _lengths, _limits
from splitfuse.ascend._blocks import table_rows, tokens_first_blocks
from splitfuse.ascend._fractal import FRACTAL, nz_corner
from splitfuse.ascend._keys import Keys
from splitfuse.ascend._layouts import count_kv_heads, dense_rows, require_shape, token_rows
from splitfuse.ascend._masks import COMPRESSED_SIDE, is_triangle, require_triangle, triangle
from splitfuse.ascend._operator import Integers, IntegerTensor, Output, operator
from splitfuse.ascend._settings import current

_SMALL_SIDE = 128


def _mask_corner(mask: Tensor, requests: int, rows: int, columns: int) -> Tensor:
    """The used part of an ND or NZ mask, as [requests or 1, rows, columns]."""
    shape = list(mask.shape)
    corner = mask[None] if len(shape) == 2 else mask
    if len(shape) == 4 and shape[3] == FRACTAL:
        corner = nz_corner(mask, rows, columns)
    elif corner.dim() == 3:
        corner = corner[:, :rows, :columns]
    if list(corner.shape) not in ([1, rows, columns], [requests, rows, columns]):
        raise ValueError(
            f"mask has shape {shape}, but must cover [{rows}, {columns}] in ND or NZ"
            + (f", once or for each of the {requests} requests" if requests > 1 else "")
        )
    return corner


def _flash_mask(mask: Tensor, lengths: list[int]) -> dict[str, Any]:
    """The core's keywords for a flash mask, which is added in float16 and a flag otherwise."""
    side = max(lengths, default=0)
    corner = _mask_corner(mask, len(lengths), side, side)
    additive = mask.dtype == torch.float16
    if not additive and bool((corner < 0).any()):
        raise ValueError(
            f"mask holds negative values, but in {mask.dtype} it must hold 1 to hide a key and 0 "
            "to keep it: only a float16 mask is added to the scores"
        )
    scores = corner if additive else corner.bool()
    # The usual mask is the causal one, which lets the core skip half of the work.
    causal = triangle(side, -math.inf if additive else 1, scores.dtype)
    if torch.equal(scores, causal.expand_as(scores)):
        return {"causal": True}
    if additive:
        return {"causal": False, "bias": scores[:, None]}
    return {"causal": False, "mask": ~scores[:, None]}


def _require_mask_type(mask_type: int, expected: int) -> None:
    if mask_type != expected:
        raise ValueError(f"mask_type is {mask_type}, but must be {expected}, the compressed mask")


class _Step:
    """The query and the output of a call."""

    def __init__(
        self, query: Tensor, out: Tensor, num_heads: int, num_kv_heads: int, scale: float
    ) -> None:
        self.kv_heads = count_kv_heads("num_heads", num_heads, "num_kv_heads", num_kv_heads)
        self.query = dense_rows(token_rows("query", query, "num_heads", num_heads))
        self.out = token_rows("out", out, "num_heads", num_heads)
        self.scale = scale
        if len(out) != len(query):
            raise ValueError(f"out has {len(out)} tokens, but query has {len(query)}")

    def lengths(self, seq_len: Integers) -> list[int]:
        if current.strict:
            _limits.check_indices(seq_len=seq_len)
        return _lengths.per_request("seq_len", seq_len, "query", len(self.query))

    def attend_packed(self, key: Tensor, value: Tensor, lengths: list[int], **options: Any) -> None:
        key = token_rows("key", key, "num_kv_heads", self.kv_heads)
        value = token_rows("value", value, "num_kv_heads", self.kv_heads)
        require_shape("key", key, [len(key), self.kv_heads, self.query.shape[2]])
        require_shape("value", value, [len(key), self.kv_heads, self.out.shape[2]])
        _lengths.per_request("seq_len", lengths, "key", len(key))
        if current.strict:
            _limits.check_types(self.query, key=key, value=value, out=self.out)
        cache = sf.KVCache.wrap(dense_rows(key), dense_rows(value), "NHD")
        self._attend(cache, sf.Batch(lengths, lengths), options)

    def paged(
        self, key_cache: Tensor, value_cache: Tensor, block_table: Tensor, context_lens: Integers
    ) -> tuple[Keys, list[int]]:
        kv_lens = _lengths.integers("context_lens", context_lens)
        key = tokens_first_blocks("key_cache", key_cache, self.kv_heads, self.query.shape[2])
        value = tokens_first_blocks("value_cache", value_cache, self.kv_heads, self.out.shape[2])
        if not key_cache.is_floating_point() or value_cache.dtype != key_cache.dtype:
            raise TypeError(
                f"key_cache is {key_cache.dtype} and value_cache is {value_cache.dtype}, but they "
                "must be of one floating-point type"
            )
        table = table_rows("block_table", block_table, len(kv_lens))
        _lengths.require_at_most("context_lens", kv_lens, table.shape[1] * key.size, "block_table")
        keys = Keys(key, value, self.kv_heads, table)
        if current.strict:
            _limits.check_types(self.query, key_cache=key_cache, out=self.out)
            _limits.check_indices(block_table=block_table, context_lens=context_lens)
            _limits.check_paged(keys)
        return keys, kv_lens

    def attend_paged(
        self, keys: Keys, q_lens: list[int], kv_lens: list[int], **options: Any
    ) -> None:
        _lengths.require_same_count("seq_len", q_lens, "context_lens", kv_lens)
        cache, table = keys.open([0] * len(kv_lens), kv_lens)
        self._attend(cache, sf.Batch(q_lens, kv_lens, table), options)

    def _attend(self, cache: sf.KVCache, batch: sf.Batch, options: dict[str, Any]) -> None:
        sf.attention(self.query, cache, batch, scale=self.scale, out=self.out, **options)


@operator("atb", scale="scale_value")
def _npu_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    seq_len: IntegerTensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: Output,
) -> None:
    """Packed self-attention, causal only if `mask` is. Each request reads its top left corner."""
    step = _Step(query, out, num_heads, num_kv_heads, scale_value)
    lengths = step.lengths(seq_len)
    if current.strict:
        _limits.check_types(query, mask=mask)
    step.attend_packed(key, value, lengths, **_flash_mask(mask, lengths))


@operator("atb", scale="scale_value")
def _npu_flash_attention_v3(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    seq_len: IntegerTensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    *,
    mask_type: int = 3,
    out: Output,
) -> None:
    """Packed self-attention. `mask` is a fixed triangle for causal, or zeros for every key."""
    _require_mask_type(mask_type, 3)
    require_triangle("mask", mask, (COMPRESSED_SIDE, _SMALL_SIDE), fractal=True)
    causal = is_triangle(mask)
    if not causal and mask.any():
        raise ValueError(
            "mask must be all zeros, or non-zero above the diagonal and zero elsewhere"
        )
    step = _Step(query, out, num_heads, num_kv_heads, scale_value)
    step.attend_packed(key, value, step.lengths(seq_len), causal=causal)


@operator("atb", scale="scale_value")
def _npu_flash_attention_unpad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_len: IntegerTensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: Output,
) -> None:
    """Packed self-attention in which a token sees its whole request."""
    step = _Step(query, out, num_heads, num_kv_heads, scale_value)
    step.attend_packed(key, value, step.lengths(seq_len), causal=False)


@operator("atb", scale="scale_value")
def _npu_flash_attention_unpad_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_len: IntegerTensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    *,
    kernel_type: int | None = 0,
    out: Output,
) -> None:
    """The same with a choice between two kernels of the NPU. Both are exact here."""
    if kernel_type not in (0, 2, None):
        raise ValueError(f"kernel_type is {kernel_type}, but must be 0 or 2")
    step = _Step(query, out, num_heads, num_kv_heads, scale_value)
    step.attend_packed(key, value, step.lengths(seq_len), causal=False)


@operator("atb", scale="scale_value")
def _npu_flash_attention_qlens(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    mask: Tensor,
    seq_len: IntegerTensor,
    context_lens: IntegerTensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    out: Output,
) -> None:
    """Paged causal attention with a fixed [128, 128] triangle for `mask`."""
    require_triangle("mask", mask, (_SMALL_SIDE,), fractal=True)
    step = _Step(query, out, num_heads, num_kv_heads, scale_value)
    q_lens = step.lengths(seq_len)
    keys, kv_lens = step.paged(key_cache, value_cache, block_table, context_lens)
    if current.strict:
        _limits.check_qlens(keys, q_lens, kv_lens)
    step.attend_paged(keys, q_lens, kv_lens, causal=True)


@operator("atb", scale="scale_value")
def _npu_paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: IntegerTensor,
    out: Output,
    *,
    workspace: Tensor | None = None,
) -> None:
    """One query row per request over all its keys. Without keys, its row of `out` is kept."""
    step = _Step(query, out, num_heads, num_kv_heads, scale_value)
    keys, kv_lens = step.paged(key_cache, value_cache, block_table, context_lens)
    if len(kv_lens) > len(query):
        raise ValueError(f"context_lens has {len(kv_lens)} requests, but query has {len(query)}")
    kept = {row: out[row].clone() for row, length in enumerate(kv_lens) if length == 0}
    step.attend_paged(keys, [1] * len(kv_lens), kv_lens, causal=False)
    for row, values in kept.items():
        out[row] = values


@operator("atb")
def _npu_paged_attention_get_workspace(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: IntegerTensor,
    out: Tensor,
) -> Tensor:
    """A token workspace: the core keeps its own scratch."""
    return query.new_empty(1, dtype=torch.uint8)


@operator("atb", scale="scale_value")
def _npu_paged_attention_splitfuse(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: IntegerTensor,
    mask: Tensor,
    seq_len: IntegerTensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    out: Output,
) -> None:
    """Paged attention with `mask` [tokens, keys] added to the scores."""
    step = _Step(query, out, num_heads, num_kv_heads, scale_value)
    q_lens = step.lengths(seq_len)
    keys, kv_lens = step.paged(key_cache, value_cache, block_table, context_lens)
    if not mask.is_floating_point():
        raise TypeError(
            f"mask is {mask.dtype}, but is added to the scores, so it must be of a floating-point "
            "type: this operator takes no compressed mask"
        )
    bias = _mask_corner(mask, 1, sum(q_lens), max(kv_lens, default=0))[0]
    if current.strict:
        _limits.check_types(query, mask=mask)
        _limits.check_splitfuse(keys)
    step.attend_paged(keys, q_lens, kv_lens, causal=False, bias=bias)


@operator("atb", scale="scale_value")
def _npu_paged_attention_splitfuse_v2(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: IntegerTensor,
    mask: Tensor,
    seq_len: IntegerTensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    *,
    mask_type: int = 5,
    out: Output,
) -> None:
    """The 310P's paged causal attention, with a fixed [2048, 2048] triangle for `mask`."""
    if current.strict:
        _limits.check_chip("310P")
    _require_mask_type(mask_type, 5)
    require_triangle("mask", mask, (COMPRESSED_SIDE,), fractal=True)
    step = _Step(query, out, num_heads, num_kv_heads, scale_value)
    keys, kv_lens = step.paged(key_cache, value_cache, block_table, context_lens)
    step.attend_paged(keys, step.lengths(seq_len), kv_lens, causal=True)
