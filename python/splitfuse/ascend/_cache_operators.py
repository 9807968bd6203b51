"""The operators that write tokens into a paged cache and read them back."""

import math
from typing import Any

import torch
from torch import Tensor

from splitfuse import KVCache
from splitfuse.ascend import _lengths, _limits
from splitfuse.ascend._blocks import (
    Blocks,
    fractal_blocks,
    require_in_cache,
    table_rows,
    tokens_first_blocks,
)
from splitfuse.ascend._fractal import fractal_width
from splitfuse.ascend._layouts import dense_rows
from splitfuse.ascend._operator import (
    Integers,
    IntegerTensor,
    OptionalIntegerTensor,
    OptionalOutput,
    Output,
    operator,
    refuse_given,
)
from splitfuse.ascend._settings import current

_INDEX_TYPES = (torch.int32, torch.int64)


def _heads_and_dim(name: str, tokens: Tensor) -> tuple[int, int]:
    if tokens.dim() != 3:
        raise ValueError(f"{name} has shape {list(tokens.shape)}, but must be [tokens, heads, dim]")
    return tokens.shape[1], tokens.shape[2]


def _require_tokens(name: str, tokens: Tensor, count: int, blocks: Blocks) -> None:
    """`tokens` holds `count` rows of the cache, in its type."""
    if tokens.shape[:1] != (count,) or math.prod(tokens.shape[1:]) != blocks.width:
        raise ValueError(
            f"{name} has shape {list(tokens.shape)}, but must hold {count} tokens of "
            f"{blocks.width} channels"
        )
    if tokens.dtype != blocks.rows.dtype:
        raise TypeError(f"{name} is {tokens.dtype}, but must match its cache, {blocks.rows.dtype}")


def _require_same_blocks(key: Blocks, value: Blocks) -> None:
    if key.rows.shape[:2] != value.rows.shape[:2]:
        raise ValueError(
            f"key_cache has {len(key.rows)} blocks of {key.size}, but value_cache has "
            f"{len(value.rows)} of {value.size}"
        )


def write_tokens(key: Tensor, value: Tensor, keys: Blocks, values: Blocks, slots: Tensor) -> None:
    if slots.dim() != 1 or slots.dtype not in _INDEX_TYPES:
        raise TypeError(
            f"slots is {slots.dtype} {list(slots.shape)}, but must be int32 or int64 [tokens]"
        )
    _require_same_blocks(keys, values)
    # K and V may differ in type and in their number of fractals, so each is a cache of its own.
    writes = []
    for name, tokens, blocks in (("key", key, keys), ("value", value, values)):
        _require_tokens(name, tokens, len(slots), blocks)
        scale = tokens.new_ones(1, dtype=torch.float32) if tokens.dtype == torch.int8 else None
        cache = KVCache.wrap(blocks.rows, blocks.rows, "NHD", key_scale=scale, value_scale=scale)
        writes.append((cache, dense_rows(tokens.reshape(len(slots), *blocks.rows.shape[2:]))))
    slots = slots.clamp(min=-1)
    for cache, rows in writes:
        cache.write(rows, rows, slots)


@operator("atb", slots="slot_indices")
def _npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Output, value_cache: Output, slot_indices: Tensor
) -> None:
    """Copies each token to its slot of an ND or NZ cache. Negative slots are skipped."""
    keys = tokens_first_blocks("key_cache", key_cache, *_heads_and_dim("key", key))
    values = tokens_first_blocks("value_cache", value_cache, *_heads_and_dim("value", value))
    if current.strict:
        _limits.check_indices(slot_indices=slot_indices)
        _limits.check_cache_write(keys, values)
    write_tokens(key, value, keys, values, slot_indices)


@operator("npu", slots="slot_mapping")
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Output,
    value_cache: Output,
    slot_mapping: Tensor,
    *,
    compress_lens: Tensor | None = None,
    compress_seq_offsets: Tensor | None = None,
    seq_lens: Tensor | None = None,
    cache_mode: str | None = "PA_NZ",
) -> None:
    """Like `_npu_reshape_and_cache`, but `cache_mode` gives the layout: "PA_NZ", or "Norm"."""
    refuse_given(
        "compressed caches are not supported",
        compress_lens=compress_lens,
        compress_seq_offsets=compress_seq_offsets,
        seq_lens=seq_lens,
    )
    if cache_mode not in ("PA_NZ", "Norm", None):
        raise ValueError(f"cache_mode is {cache_mode!r}, but must be 'PA_NZ', 'Norm' or None")

    def view(name: str, tokens: Tensor, cache: Tensor) -> Blocks:
        heads, dim = _heads_and_dim(name, tokens)
        shape, width = list(cache.shape), fractal_width(cache.dtype)
        if cache_mode != "PA_NZ" and shape[2:] == [heads, dim]:
            return Blocks(cache)
        strips = math.prod(shape[1:-2]) if shape[-1:] == [width] else 0
        if cache_mode == "PA_NZ" and strips * width == heads * dim:
            return fractal_blocks(f"{name}_cache", cache)
        raise ValueError(
            f"{name}_cache has shape {shape}, which does not fit cache_mode {cache_mode!r}: 'Norm' "
            f"is [blocks, block_size, {heads}, {dim}], and the default, 'PA_NZ', is "
            f"[blocks, {heads * dim} / {width}, block_size, {width}]"
        )

    keys, values = view("key", key, key_cache), view("value", value, value_cache)
    if current.strict:
        _limits.check_distinct("slot_mapping", slot_mapping)
    write_tokens(key, value, keys, values, slot_mapping)


@operator("npu")
def npu_scatter_nd_update_(input: Output, indices: Tensor, updates: Tensor) -> Tensor:
    """input[indices[..., 0], indices[..., 1], ...] = updates, skipping a negative index."""
    shape = list(indices.shape)
    if indices.dtype not in _INDEX_TYPES or len(shape) < 2 or not 1 <= shape[-1] <= input.dim():
        raise ValueError(
            f"indices is {indices.dtype} {shape}, but must be int32 or int64 with at least 2 axes, "
            f"the last of 1 to {input.dim()} entries"
        )
    *leading, depth = shape
    row = list(input.shape[depth:])
    same_rows = list(updates.shape[: len(leading)]) == leading and not current.strict
    if list(updates.shape) != leading + row and not (
        same_rows and updates.numel() == math.prod(leading + row)
    ):
        raise ValueError(f"updates has shape {list(updates.shape)}, but must be {leading + row}")
    if updates.dtype != input.dtype:
        raise TypeError(f"updates is {updates.dtype}, but must match input, {input.dtype}")
    # Padding slot -1 arrives as block -1, which must not wrap around to the last block.
    kept = (indices >= 0).all(-1)
    targets = indices[kept]
    beyond = targets[(targets >= targets.new_tensor(input.shape[:depth])).any(-1)]
    if len(beyond) > 0:
        raise ValueError(f"indices holds {beyond[0].tolist()}, but input is {list(input.shape)}")
    input[targets.unbind(-1)] = updates.reshape(leading + row)[kept]
    return input


@npu_scatter_nd_update_.allocates
def _return_input(input: Tensor, **others: object) -> Tensor:
    return input


@operator("npu")
def npu_scatter_nd_update(input: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """The same, on a copy of `input`."""
    return npu_scatter_nd_update_.function(input.clone(), indices, updates)


@npu_scatter_nd_update.allocates
def _allocate_copy(input: Tensor, **others: object) -> Tensor:
    return torch.empty_like(input)


def _source_blocks(name: str, cache: Tensor, tokens: Tensor | None) -> Blocks:
    """Only the tensor to be filled, or else the chip, can tell an NZ cache from a narrow ND one."""
    if tokens is not None and tokens.dim() == 3:
        return tokens_first_blocks(name, cache, *tokens.shape[1:])
    if cache.dim() != 4:
        raise ValueError(f"{name} has shape {list(cache.shape)}, but must have 4 axes")
    fractal = cache.shape[3] == fractal_width(cache.dtype) and (
        current.chip == "310P"
        if tokens is None
        else tokens.shape[-1] == cache.shape[1] * cache.shape[3]
    )
    return fractal_blocks(name, cache) if fractal else Blocks(cache)


def _load(
    caches: tuple[Tensor, Tensor],
    outputs: tuple[Tensor | None, Tensor | None],
    block_table: Tensor,
    context_lens: Integers,
    seq_starts: Integers | None,
    cumsum: bool,
) -> tuple[Tensor, Tensor]:
    keys = _source_blocks("key_cache", caches[0], outputs[0])
    values = _source_blocks("value_cache", caches[1], outputs[1])
    _require_same_blocks(keys, values)
    if current.strict:
        _limits.check_load(keys, seq_starts, cumsum)
    lengths = _lengths.integers("context_lens", context_lens)
    if cumsum:
        if lengths[:1] != [0]:
            raise ValueError("with cumsum, context_lens must be running totals that start with 0")
        lengths = _lengths.from_ends("context_lens", lengths[1:], "key", None)
    starts = [0] * len(lengths)
    if seq_starts is not None:
        starts = _lengths.integers("seq_starts", seq_starts)
        _lengths.require_same_count("context_lens", lengths, "seq_starts", starts)
    # Reading begins at the start of the block that holds the first position.
    starts = [start - start % keys.size for start in starts]
    table = table_rows("block_table", block_table, len(lengths))
    ends = [start + length for start, length in zip(starts, lengths, strict=True) if length > 0]
    _lengths.require_at_most("context_lens", ends, table.shape[1] * keys.size, "block_table")

    counts, firsts = table.new_tensor([lengths, starts], dtype=torch.int64)
    requests = torch.repeat_interleave(counts)
    shifts = firsts + counts - counts.cumsum(0)
    positions = torch.arange(len(requests)) + shifts[requests]
    blocks = table[requests, positions // keys.size]
    require_in_cache("block_table", blocks, len(keys.rows))
    for name, output, source in zip(("key", "value"), outputs, (keys, values), strict=True):
        if output is not None:
            _require_tokens(name, output, len(requests), source)

    def read(source: Blocks, output: Tensor | None) -> Tensor:
        tokens = source.rows[blocks, positions % keys.size]
        if output is not None:
            return output.copy_(tokens.reshape(output.shape))
        return tokens.flatten(1) if source.fractal else tokens

    return read(keys, outputs[0]), read(values, outputs[1])


@operator("atb")
def npu_paged_cache_load(
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: IntegerTensor,
    *,
    seq_starts: OptionalIntegerTensor = None,
    cumsum: bool = False,
    key: OptionalOutput = None,
    value: OptionalOutput = None,
) -> tuple[Tensor, Tensor]:
    """Packs `context_lens` tokens of each request. `seq_starts` is rounded down to a block."""
    caches = (key_cache, value_cache)
    return _load(caches, (key, value), block_table, context_lens, seq_starts, cumsum)


@npu_paged_cache_load.allocates
def _allocate_loaded(
    key_cache: Tensor,
    value_cache: Tensor,
    context_lens: Tensor,
    cumsum: bool,
    key: Tensor | None,
    value: Tensor | None,
    **others: object,
) -> tuple[Tensor, Tensor]:
    if key is not None and value is not None:
        return key, value
    count: Any = (context_lens[-1] if cumsum else context_lens.sum()).item()

    def tokens(name: str, cache: Tensor, given: Tensor | None) -> Tensor:
        if given is not None:
            return given
        source = _source_blocks(name, cache, None)
        return cache.new_empty(count, *([source.width] if source.fractal else cache.shape[2:]))

    return tokens("key_cache", key_cache, key), tokens("value_cache", value_cache, value)


@operator(
    "npu",
    block_table="block_tables",
    context_lens="seq_lens",
    seq_starts="seq_offset",
    cumsum="is_seq_lens_cumsum",
)
def npu_gather_pa_kv_cache(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: IntegerTensor,
    key: Output,
    value: Output,
    *,
    seq_offset: OptionalIntegerTensor = None,
    is_seq_lens_cumsum: bool = False,
) -> None:
    """The newer name of `npu_paged_cache_load`. It fills `key` and `value`."""
    caches = (key_cache, value_cache)
    _load(caches, (key, value), block_tables, seq_lens, seq_offset, is_seq_lens_cumsum)
