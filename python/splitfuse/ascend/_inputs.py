"""The tensors and lengths of a fused call, checked and viewed in the core's order of axes."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from splitfuse.ascend import _lengths
from splitfuse.ascend._arguments import Call
from splitfuse.ascend._blocks import Blocks, heads_first_blocks, table_rows
from splitfuse.ascend._keys import Keys, Scope
from splitfuse.ascend._layouts import Layout, count_kv_heads, dense_rows, require_shape
from splitfuse.ascend._operator import refuse_given
from splitfuse.ascend._quantization import read_antiquant

_Q_LENGTHS = "actual_seq_lengths"
_KV_LENGTHS = "actual_seq_lengths_kv"


@dataclass
class Inputs:
    layout: Layout
    query: Tensor  # [T, N, D] or [B, S, N, D]
    query_rope: Tensor | None
    keys: Keys
    q_lens: list[int]
    kv_lens: list[int]  # Without the shared prefix.
    single_token: bool  # Whether an NPU would take its decode kernel.
    # The rows of left padding before each request's queries and keys.
    q_padding: list[int] | None = None
    kv_padding: list[int] | None = None
    prefix: Keys | None = None
    prefix_len: int = 0


def read_inputs(call: Call, layout: Layout, *, padded: bool = False) -> Inputs:
    """`padded` lets packed tensors go on after their last request."""
    refuse_given(
        "an int8 query is not supported",
        dequant_scale1=call.dequant_scale1,
        quant_scale1=call.quant_scale1,
        dequant_scale2=call.dequant_scale2,
    )
    refuse_given("it is reserved", key_rope_antiquant_scale=call.key_rope_antiquant_scale)
    if not 0 <= call.inner_precise <= 3:
        raise ValueError(f"inner_precise is {call.inner_precise}, but must be from 0 to 3")
    if not call.query.is_floating_point():
        raise TypeError(f"query is {call.query.dtype}, but must be float16, bfloat16 or float32")
    if (call.query_rope is None) != (call.key_rope is None):
        raise ValueError("query_rope and key_rope must be given together")

    keys = _read_keys(call, layout)
    query = dense_rows(layout.rows("query", call.query, "num_heads", call.num_heads))
    if query.shape[-1] != keys.head_dim:
        raise ValueError(f"query has heads of {query.shape[-1]}, but key has {keys.head_dim}")
    rope = call.query_rope
    if rope is not None and keys.rope is not None:
        require_shape(
            "query_rope", rope, layout.shape(*query.shape[:-1], keys.rope.width // keys.heads)
        )
        rope = dense_rows(layout.rows("query_rope", rope, "num_heads", call.num_heads))

    if layout.packed:
        q_lens, kv_lens = _packed_lengths(call, query, keys, padded)
    else:
        q_lens, kv_lens = _batched_lengths(call, query, keys)
    if keys.table is not None:
        table = table_rows("block_table", keys.table, len(q_lens))
        room = table.shape[1] * keys.key.size
        _lengths.require_at_most(_KV_LENGTHS, kv_lens, room, "block_table")
        keys = replace(keys, table=table)
    if dequantization := read_antiquant(call, keys, kv_lens):
        keys = replace(keys, dequantization=dequantization)

    one_token = call.has_decode_kernel and not layout.packed and query.shape[1] == 1
    inputs = Inputs(layout, query, rope, keys, q_lens, kv_lens, one_token and rope is None)
    _read_padding(call, inputs)
    _read_prefix(call, inputs)
    return inputs


def _read_keys(call: Call, layout: Layout) -> Keys:
    heads = count_kv_heads(
        "num_heads", call.num_heads, "num_key_value_heads", call.num_key_value_heads
    )

    def view(name: str, tensor: Tensor) -> Blocks:
        if call.block_table is not None:
            return heads_first_blocks(name, tensor, heads)
        return Blocks(dense_rows(layout.rows(name, tensor, "num_key_value_heads", heads)))

    key, value = view("key", call.key), view("value", call.value)
    rope = None if call.key_rope is None else view("key_rope", call.key_rope)
    for name, other in (("value", value), ("key_rope", rope)):
        if other and other.rows.shape[:-2] != key.rows.shape[:-2]:
            raise ValueError(
                f"{name} holds {list(other.rows.shape[:-2])} tokens, but must hold the same as "
                f"key: {list(key.rows.shape[:-2])}"
            )
    if call.value.dtype != call.key.dtype:
        raise TypeError(f"value is {call.value.dtype}, but must match key, {call.key.dtype}")
    if call.block_table is not None and call.block_size not in (0, key.size):
        raise ValueError(f"block_size is {call.block_size}, but key has blocks of {key.size}")
    return Keys(key, value, heads, call.block_table, rope)


def _packed_lengths(
    call: Call, query: Tensor, keys: Keys, padded: bool
) -> tuple[list[int], list[int]]:
    q_ends = _lengths.integers(_Q_LENGTHS, call.actual_seq_lengths)
    kv_lens = _lengths.integers(_KV_LENGTHS, call.actual_seq_lengths_kv)
    _lengths.require_same_count(_Q_LENGTHS, q_ends, _KV_LENGTHS, kv_lens)

    def lengths(name: str, ends: list[int], tensor: str, num_rows: int) -> list[int]:
        within = padded and max(ends, default=0) <= num_rows
        return _lengths.from_ends(name, ends, tensor, None if within else num_rows)

    q_lens = lengths(_Q_LENGTHS, q_ends, "query", len(query))
    if keys.table is None:
        kv_lens = lengths(_KV_LENGTHS, kv_lens, "key", len(keys.key.rows))
    return q_lens, kv_lens


def _batched_lengths(call: Call, query: Tensor, keys: Keys) -> tuple[list[int], list[int]]:
    requests, rows = query.shape[:2]
    q_lens = [rows] * requests
    if call.actual_seq_lengths is not None and (rows != 1 or not call.has_decode_kernel):
        q_lens = _lengths.batched(_Q_LENGTHS, call.actual_seq_lengths, requests)
        _lengths.require_at_most(_Q_LENGTHS, q_lens, rows, "query")
    if keys.table is not None:
        return q_lens, _lengths.batched(_KV_LENGTHS, call.actual_seq_lengths_kv, requests)

    if len(keys.key.rows) != requests:
        raise ValueError(
            f"key has {len(keys.key.rows)} requests, but query has {requests}: a paged key needs "
            "block_table"
        )
    if call.actual_seq_lengths_kv is None:
        return q_lens, [keys.key.size] * requests
    kv_lens = _lengths.batched(_KV_LENGTHS, call.actual_seq_lengths_kv, requests)
    _lengths.require_at_most(_KV_LENGTHS, kv_lens, keys.key.size, "key")
    return q_lens, kv_lens


def _left_padding(name: str, size: Tensor, lengths: list[int], rows: int) -> list[int]:
    """A request's rows end `size` before the last one. Returns the row at which each starts."""
    sizes = _lengths.integers(name, size.flatten())
    most = rows - max(lengths, default=0)
    if len(sizes) != 1 or sizes[0] > most:
        raise ValueError(
            f"{name} is {sizes}, but must be one number, and the longest request leaves {most} of "
            f"the {rows} rows for it"
        )
    return [rows - sizes[0] - length for length in lengths]


def _read_padding(call: Call, inputs: Inputs) -> None:
    queries, keys = call.query_padding_size, call.kv_padding_size
    if inputs.layout.packed or call.block_table is not None:
        refuse_given(
            "left padding needs a batched input_layout without block_table",
            query_padding_size=queries,
            kv_padding_size=keys,
        )
    if queries is not None:
        rows = inputs.query.shape[1]
        inputs.q_padding = _left_padding("query_padding_size", queries, inputs.q_lens, rows)
    if keys is not None:
        rows = inputs.keys.key.size
        inputs.kv_padding = _left_padding("kv_padding_size", keys, inputs.kv_lens, rows)


def _read_prefix(call: Call, inputs: Inputs) -> None:
    key, value, keys = call.key_shared_prefix, call.value_shared_prefix, inputs.keys
    if key is None or value is None:
        refuse_given(
            "it needs both key_shared_prefix and value_shared_prefix",
            key_shared_prefix=key,
            value_shared_prefix=value,
            actual_shared_prefix_len=call.actual_shared_prefix_len,
        )
        return
    by_token = any(part.scope is not Scope.CHANNEL for part in keys.dequantization)
    if inputs.layout.packed or keys.rope or inputs.q_padding or inputs.kv_padding or by_token:
        raise ValueError(
            "key_shared_prefix cannot be combined with a packed input_layout, key_rope, left "
            "padding or int8 scales per token"
        )

    def view(name: str, tensor: Tensor) -> Tensor:
        if tensor.dtype != call.key.dtype:
            raise TypeError(f"{name} is {tensor.dtype}, but must match key, {call.key.dtype}")
        return dense_rows(inputs.layout.rows(name, tensor, "num_key_value_heads", keys.heads))

    key_rows, value_rows = view("key_shared_prefix", key), view("value_shared_prefix", value)
    rows = key_rows.shape[1]
    require_shape("key_shared_prefix", key, inputs.layout.shape(1, rows, keys.heads, keys.head_dim))
    require_shape(
        "value_shared_prefix", value, inputs.layout.shape(1, rows, keys.heads, keys.value_dim)
    )
    lengths = [rows]
    if call.actual_shared_prefix_len is not None:
        lengths = _lengths.integers("actual_shared_prefix_len", call.actual_shared_prefix_len)
    if len(lengths) != 1 or lengths[0] > rows:
        raise ValueError(
            f"actual_shared_prefix_len is {lengths}, but must be one length of at most {rows}"
        )
    # The prefix is a block that every request names.
    table = key.new_zeros((len(inputs.q_lens), 1), dtype=torch.int32)
    inputs.prefix = replace(keys, key=Blocks(key_rows), value=Blocks(value_rows), table=table)
    inputs.prefix_len = lengths[0]
