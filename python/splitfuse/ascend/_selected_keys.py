"""Sparse attention: the indexer that selects each token's keys, and attention to those alone."""

import math
from typing import Any

import torch
from torch import Tensor

import splitfuse as sf
from splitfuse.ascend import _limits
from splitfuse.ascend._arguments import Call
from splitfuse.ascend._attend import attend, largest_scores, softmax_statistics
from splitfuse.ascend._inputs import Inputs, read_inputs
from splitfuse.ascend._layouts import Layout, dense_rows, require_shape
from splitfuse.ascend._operator import Operator, OptionalIntegerTensor, operator, refuse_given
from splitfuse.ascend._settings import current
from splitfuse.ascend._sparse import CAUSAL, DEFAULT, Visibility

_NO_BAND = 2**63 - 1
_PAGED = "PA_BSND"
_SHARED_NAMES = {
    "actual_seq_lengths": "actual_seq_lengths_query",
    "input_layout": "layout_query",
    "num_key_value_heads": "the number of key heads",
}


def _read(call: Call, layout_kv: str) -> Inputs:
    """Checks what both operators share, and completes `call` as a fused call with one KV head."""
    layout = call.input_layout
    if layout not in ("BSND", "TND"):
        raise ValueError(f"layout_query is {layout!r}, but must be 'BSND' or 'TND'")
    if layout_kv not in (layout, _PAGED):
        raise ValueError(f"layout_kv is {layout_kv!r}, but must be {layout!r} or {_PAGED!r}")
    if call.sparse_mode not in (DEFAULT, CAUSAL):
        raise ValueError(f"sparse_mode is {call.sparse_mode}, but must be 0 or 3")
    for name in ("pre_tokens", "next_tokens"):
        if getattr(call, name) != _NO_BAND:
            raise ValueError(f"{name} is {getattr(call, name)}, but must be its default, 2^63 - 1")
    if call.query.dim() != len(layout):
        raise ValueError(f"query has shape {list(call.query.shape)}, but must be {layout}")
    if not call.key.is_floating_point():
        raise TypeError(f"key is {call.key.dtype}, but must be float16, bfloat16 or float32")
    if layout_kv != _PAGED:
        refuse_given(f"it needs layout_kv {_PAGED}", block_table=call.block_table)
    elif call.block_table is None:
        raise ValueError(f"layout_kv {_PAGED} needs block_table")
    else:
        for name in ("key", "value", "key_rope"):
            if (cache := getattr(call, name)) is None:
                continue
            if cache.dim() != 4 or cache.shape[2] != 1:
                raise ValueError(
                    f"{name} has shape {list(cache.shape)}, but {_PAGED} is "
                    "[blocks, block_size, 1, dim]"
                )
            setattr(call, name, cache[:, :, 0])
    call.num_heads, call.num_key_value_heads = call.query.shape[-2], 1
    call.has_decode_kernel = False
    return read_inputs(call, Layout(layout), padded=True)


@operator(
    "npu",
    actual_seq_lengths_kv="actual_seq_lengths_key",
    layout_kv="layout_key",
    count="sparse_count",
    **_SHARED_NAMES,
)
def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: OptionalIntegerTensor = None,
    actual_seq_lengths_key: OptionalIntegerTensor = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = _NO_BAND,
    next_tokens: int = _NO_BAND,
    return_value: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each token's best `sparse_count` positions, best first and then -1, and perhaps their scores.

    A key's score is the sum over the heads of weight * max(0, q·k).
    """
    call = Call(
        query,
        key,
        key,
        actual_seq_lengths=actual_seq_lengths_query,
        actual_seq_lengths_kv=actual_seq_lengths_key,
        block_table=block_table,
        input_layout=layout_query,
        sparse_mode=sparse_mode,
        pre_tokens=pre_tokens,
        next_tokens=next_tokens,
    )
    inputs = _read(call, layout_key)
    require_shape("weights", weights, list(query.shape[:-1]))
    if current.strict:
        _limits.check_indexer(call, weights)
    cache, table = inputs.keys.open([0] * len(inputs.kv_lens), inputs.kv_lens)
    positions, scores = sf.select_keys(
        inputs.query,
        cache,
        sf.Batch(inputs.q_lens, inputs.kv_lens, table),
        dense_rows(weights),
        sparse_count,
        causal=sparse_mode == CAUSAL,
        return_scores=True,
    )
    # The core's positions ascend, so a stable sort puts the lower of two equal ones first.
    scores, order = scores.sort(dim=-1, descending=True, stable=True)
    values = scores.to(query.dtype) if return_value else query.new_empty(0)
    return positions.gather(-1, order), values


@npu_lightning_indexer.allocates
def _allocate_selection(
    query: Tensor, sparse_count: int, return_value: bool, **others: object
) -> tuple[Tensor, Tensor]:
    shape = [*query.shape[:-2], 1, sparse_count]
    return query.new_empty(shape, dtype=torch.int32), query.new_empty(
        shape if return_value else [0]
    )


def _selected(indices: Tensor, block: int, inputs: Inputs) -> Tensor:
    """The entries before each row's first -1 that reach a key, as the core's `selected`."""
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(
            f"sparse_indices is {indices.dtype}, but must be torch.int32 or torch.int64"
        )
    require_shape("sparse_indices", indices, [*inputs.query.shape[:-2], 1, *indices.shape[-1:]])
    if block < 1:
        raise ValueError(f"sparse_block_size is {block}, but must be positive")
    ends = torch.tensor([-(-length // block) for length in inputs.kv_lens], dtype=torch.int64)
    if inputs.layout.packed:
        padding = len(indices) - sum(inputs.q_lens)
        ends = torch.cat([ends, ends.new_zeros(1)])
        ends = ends.repeat_interleave(torch.tensor([*inputs.q_lens, padding]))
    ends = ends.view(-1, *[1] * (indices.dim() - 1))
    unused = (indices == -1).cummax(-1).values | (indices >= ends)
    return indices.masked_fill(unused, -1).contiguous()


@operator(
    "npu",
    scale="scale_value",
    learnable_sink="sinks",
    sink_logits="sinks",
    selected="sparse_indices",
    selected_block="sparse_block_size",
    q_rope="query_rope",
    **_SHARED_NAMES,
)
def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: OptionalIntegerTensor = None,
    actual_seq_lengths_kv: OptionalIntegerTensor = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = _NO_BAND,
    next_tokens: int = _NO_BAND,
    attention_mode: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attends to the keys that `sparse_indices` names. Returns out, softmax_max and softmax_sum."""
    if attention_mode not in (0, 2):
        raise ValueError(f"attention_mode is {attention_mode}, but must be 0 or 2")
    call = Call(
        query,
        key,
        value,
        query_rope=query_rope,
        key_rope=key_rope,
        scale=scale_value,
        actual_seq_lengths=actual_seq_lengths_query,
        actual_seq_lengths_kv=actual_seq_lengths_kv,
        block_table=block_table,
        input_layout=layout_query,
        sparse_mode=sparse_mode,
        pre_tokens=pre_tokens,
        next_tokens=next_tokens,
    )
    call.learnable_sink = sinks
    inputs = _read(call, layout_kv)
    visibility = Visibility(
        right=0 if sparse_mode == CAUSAL else None,
        selected=_selected(sparse_indices, sparse_block_size, inputs),
        selected_block=sparse_block_size,
    )
    if current.strict:
        _limits.check_sparse_attention(call, inputs.keys, sparse_indices, attention_mode)
    out, softmax_max, softmax_sum = _allocate_attention(query, value, return_softmax_lse)
    lse = attend(call, inputs, visibility, out, need_lse=return_softmax_lse)
    if return_softmax_lse and lse is not None:
        largest, total = softmax_statistics(largest_scores(call, inputs, visibility), lse)
        softmax_max.copy_(largest.masked_fill_(lse == -math.inf, 0).unsqueeze(-3))
        softmax_sum.copy_(total.unsqueeze(-3))
    return out, softmax_max, softmax_sum


@npu_sparse_flash_attention.allocates
def _allocate_attention(
    query: Tensor, value: Tensor, return_softmax_lse: bool, **others: object
) -> tuple[Tensor, Tensor, Tensor]:
    shape = [*query.shape[:-3], 1, *query.shape[-3:-1]] if return_softmax_lse else [0]
    softmax_max = query.new_empty(shape, dtype=torch.float32)
    out = query.new_empty([*query.shape[:-1], value.shape[-1]])
    return out, softmax_max, torch.empty_like(softmax_max)


# vllm-ascend builds both into an extension of its own, in which `attention_mode` is 2 by default.
VLLM_ASCEND_OPERATORS: list[Operator[..., Any]] = [
    npu_lightning_indexer.alias("_C_ascend"),
    npu_sparse_flash_attention.alias("_C_ascend", attention_mode=2),
]
