"""Strict mode: the documented limits of the NPU, for calls that are well defined without them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from splitfuse.ascend._arguments import Call
from splitfuse.ascend._blocks import Blocks
from splitfuse.ascend._inputs import Inputs
from splitfuse.ascend._keys import Keys
from splitfuse.ascend._settings import current
from splitfuse.ascend._sparse import BAND, CAUSAL, DEFAULT, FULL_MASK, TREE

_PACKED_DIMS = ((64, 64), (128, 128), (192, 128), (192, 192))
_LATENT_DIM = 512
_ROPE_DIM = 64


def _require(holds: object, what: str, value: object, allowed: str) -> None:
    if not holds:
        raise ValueError(f"{what} is {value}, but the {current.chip} needs {allowed} (strict mode)")


def _at_most(what: str, value: int, most: int) -> None:
    _require(value <= most, what, value, f"at most {most}")


def _multiple(what: str, value: int, step: int, most: int | None = None) -> None:
    _require(value % step == 0, what, value, f"a multiple of {step}")
    if most is not None:
        _at_most(what, value, most)


def _exclude(given: object, name: str, other: str) -> None:
    if given is not None:
        raise ValueError(f"the {current.chip} does not take {name} with {other} (strict mode)")


def _same_type(dtype: torch.dtype, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            _require(tensor.dtype == dtype, name, tensor.dtype, str(dtype))


def check_chip(chip: str) -> None:
    if current.chip != chip:
        raise ValueError(f"it runs on the {chip} only, not on the {current.chip} (strict mode)")


def check_types(first: Tensor, name: str = "query", /, **others: Tensor | None) -> None:
    half = first.dtype in (torch.float16, torch.bfloat16)
    _require(half, name, first.dtype, "torch.float16 or torch.bfloat16")
    _same_type(first.dtype, **others)


def check_size(what: str, size: int, wanted: int) -> None:
    _require(size == wanted, what, size, str(wanted))


def check_indices(**arguments: object) -> None:
    for name, value in arguments.items():
        kind = value.dtype if isinstance(value, Tensor) else f"a {type(value).__name__}"
        _require(kind == torch.int32, name, kind, "a torch.int32 tensor")


def check_distinct(name: str, slots: Tensor) -> None:
    values, counts = slots[slots >= 0].unique(return_counts=True)
    repeated = values[counts > 1].tolist()
    _require(not repeated, f"the list of repeats in {name}", repeated, "each entry only once")


def check_fused(call: Call, inputs: Inputs) -> None:
    keys = inputs.keys
    check_types(
        call.query,
        key=None if keys.dequantization and call.score_kernels else call.key,
        query_rope=call.query_rope,
        key_rope=call.key_rope,
        pse_shift=call.pse_shift,
    )
    if keys.table is not None:
        check_indices(block_table=keys.table)
    if not call.score_kernels:
        return  # The sink operator's other limits are not published.
    _check_sizes(call, inputs)
    if keys.table is not None:
        _check_paging(call, inputs, keys.table)
    if inputs.layout.packed:
        _check_packed(call, inputs)
    if inputs.query_rope is not None:
        _check_rope(call, inputs, inputs.query_rope)
    if keys.dequantization:
        _check_antiquant(call, inputs)
    if call.learnable_sink is not None:
        _check_learnable_sink(call, keys)
    _check_score_columns(call, inputs)


def _check_sizes(call: Call, inputs: Inputs) -> None:
    keys = inputs.keys
    _at_most("the number of requests", len(inputs.q_lens), 4096 if inputs.layout.packed else 65536)
    _at_most("num_heads", call.num_heads, 256)
    _at_most("num_heads / num_key_value_heads", call.num_heads // keys.heads, 64)
    _at_most("the head size", max(keys.head_dim, keys.value_dim), 512)
    _at_most("the longest query", max(inputs.q_lens, default=0), 20971520)
    longest = inputs.prefix_len + max(inputs.kv_lens, default=0)
    _at_most("the longest key", longest, 262144 if inputs.single_token else 20971520)


def _check_paging(call: Call, inputs: Inputs, table: Tensor) -> None:
    size = inputs.keys.key.size
    _require(call.block_size == size, "block_size", call.block_size, f"the cache's, {size}")
    if inputs.layout.packed or inputs.query_rope is not None:
        _multiple("block_size", size, 16, 1024)
    elif inputs.single_token:
        _multiple("block_size", size, 32 if inputs.keys.dequantization else 16, 512)
    else:
        _multiple("block_size", size, 128, 512)
    if call.key.dim() == 3:
        _at_most("the last axis of key", call.key.shape[2], 65535)
    if call.key.dim() == 4:
        fits = inputs.layout.axes in ("BNSD", "TND")
        _require(fits, "input_layout", call.input_layout, "BNSD or TND for a cache with 4 axes")
    _exclude(call.key_shared_prefix, "key_shared_prefix", "block_table")


def _check_packed(call: Call, inputs: Inputs) -> None:
    keys, mode = inputs.keys, call.sparse_mode
    modes = (DEFAULT, CAUSAL, BAND, TREE) if keys.rope else (DEFAULT, CAUSAL, BAND)
    _require(mode in modes, "sparse_mode", mode, f"one of {modes} in {call.input_layout}")
    dims = (keys.head_dim, keys.value_dim)
    if not keys.rope:
        _require(dims in _PACKED_DIMS, "the head size of (key, value)", dims, f"{_PACKED_DIMS}")
        if mode == BAND:
            _require(
                dims[1] <= 128, "the head size of value", dims[1], "64 or 128 in sparse_mode 4"
            )
    _exclude(keys.dequantization or None, "an int8 key", f"input_layout {call.input_layout}")


def _check_rope(call: Call, inputs: Inputs, rope: Tensor) -> None:
    keys, heads, mode = inputs.keys, call.num_heads, call.sparse_mode
    _require(rope.shape[-1] == _ROPE_DIM, "the head size of query_rope", rope.shape[-1], "64")
    dims = (keys.head_dim, keys.value_dim)
    fits = dims in ((128, 128), (_LATENT_DIM, _LATENT_DIM))
    _require(fits, "the head size of (key, value)", dims, "128 or 512 for both, with key_rope")
    _exclude(call.pse_shift, "pse_shift", "query_rope")
    if keys.head_dim == _LATENT_DIM:
        _require(keys.heads == 1, "num_key_value_heads", keys.heads, "1 at head size 512")
        fits = heads <= 128 and heads.bit_count() == 1
        _require(fits, "num_heads", heads, "a power of two up to 128 at head size 512")
        fits = mode in (DEFAULT, CAUSAL, BAND, TREE)
        _require(fits, "sparse_mode", mode, "0, 3, 4 or 9 at head size 512")


def _check_antiquant(call: Call, inputs: Inputs) -> None:
    keys, rows = inputs.keys, inputs.query.shape[1]
    separate = call.key_antiquant_scale is not None
    modes = (call.key_antiquant_mode, call.value_antiquant_mode)
    if separate:
        what = "(key_antiquant_mode, value_antiquant_mode)"
        _require(modes[0] == modes[1] or modes == (0, 1), what, modes, "equal modes, or (0, 1)")
        _require(modes[0] < 2 or rows == 1, what, modes, "modes 0 or 1 for several query tokens")
    prefixes = zip(("key_", "value_"), modes, strict=True)
    for prefix, mode in prefixes if separate else [("", call.antiquant_mode)]:
        names = (f"{prefix}antiquant_scale", f"{prefix}antiquant_offset")
        dtype = call.query.dtype if mode in (0, 2) else torch.float32
        _same_type(dtype, **{name: getattr(call, name) for name in names})
    if keys.key.fractal:
        cache = "an int8 FRACTAL_NZ cache"
        dtype = call.query.dtype
        _require(dtype == torch.bfloat16, "query", dtype, f"torch.bfloat16 for {cache}")
        _require(keys.head_dim == 128, "the head size", keys.head_dim, f"128 for {cache}")
        _require(rows <= 16, "the number of query tokens", rows, f"at most 16 for {cache}")
        size = keys.key.size
        _require(size in (128, 512), "block_size", size, f"128 or 512 for {cache}")
        _exclude(None if separate else call.antiquant_scale, "antiquant_scale", cache)
        _exclude(call.key_antiquant_offset, "key_antiquant_offset", cache)
        _exclude(call.value_antiquant_offset, "value_antiquant_offset", cache)


def _check_learnable_sink(call: Call, keys: Keys) -> None:
    _same_type(torch.bfloat16, learnable_sink=call.learnable_sink)
    fits = call.input_layout in ("TND", "NTD_TND")
    _require(fits, "input_layout", call.input_layout, "TND or NTD_TND with learnable_sink")
    dim = keys.value_dim
    _require(dim <= 128, "the head size of value", dim, "at most 128 with learnable_sink")
    _exclude(call.quant_scale2, "quant_scale2", "learnable_sink")


def _check_score_columns(call: Call, inputs: Inputs) -> None:
    """A full mask or a bias must span the storage, not only the keys in use."""
    keys, mask = inputs.keys, call.atten_mask
    if inputs.layout.packed:
        return
    if call.sparse_mode not in (DEFAULT, FULL_MASK):
        mask = None
    if mask is not None and mask.dim() == 4:
        _require(mask.shape[1] == 1, "the head axis of atten_mask", mask.shape[1], "1")
    if call.pse_shift is not None:
        heads = call.pse_shift.shape[1]
        _require(heads == call.num_heads, "the head axis of pse_shift", heads, "num_heads")
    blocks = 1
    if keys.table is not None:
        used = -(-max(inputs.kv_lens, default=0) // keys.key.size)
        blocks = keys.table.shape[1] if inputs.single_token else used
    least = inputs.prefix_len + blocks * keys.key.size
    for name, scores in (("atten_mask", mask), ("pse_shift", call.pse_shift)):
        if scores is not None:
            columns = scores.shape[-1]
            _require(columns >= least, f"the last axis of {name}", columns, f"at least {least}")


def check_fusion(call: Call, inputs: Inputs) -> None:
    _same_type(call.query.dtype, key=call.key)
    _same_type(torch.float32, learnable_sink=call.learnable_sink)
    _at_most("num_heads", call.num_heads, 256)
    _at_most("the head size", inputs.keys.head_dim, 768)
    _at_most("the head size of value", inputs.keys.value_dim, inputs.keys.head_dim)


def check_update(parts: Sequence[Tensor]) -> None:
    _at_most("the number of parts in local_out", len(parts), 16)
    _multiple("the last axis of local_out", parts[0].shape[1], 8, 512)


def _format(blocks: Blocks) -> str:
    return "FRACTAL_NZ" if blocks.fractal else "ND"


def _check_formats(keys: Blocks, values: Blocks, wanted: str) -> None:
    for name, blocks in (("key_cache", keys), ("value_cache", values)):
        _require(_format(blocks) == wanted, f"the format of {name}", _format(blocks), wanted)


def check_cache_write(keys: Blocks, values: Blocks) -> None:
    _check_formats(keys, values, "FRACTAL_NZ" if current.chip == "310P" else _format(keys))
    if keys.fractal:
        _multiple("the block size of a FRACTAL_NZ cache", keys.size, 16)
    dtype = values.rows.dtype
    if current.chip == "310P":
        what, wanted = "the width of value_cache", f"that of key_cache, {keys.width}"
        _require(values.width == keys.width, what, values.width, wanted)
    elif keys.fractal:
        _require(dtype != torch.int8, "value_cache", dtype, "a floating-point type in FRACTAL_NZ")
    else:
        _same_type(keys.rows.dtype, value_cache=values.rows)


def check_splitfuse(keys: Keys) -> None:
    dim = keys.head_dim
    _require(keys.value_dim == dim, "the head size of value_cache", keys.value_dim, f"{dim}")
    _at_most("the head size", dim, 256)
    _at_most("the block size times the head size", keys.key.size * dim, 16384)


def check_paged(keys: Keys) -> None:
    _check_formats(keys.key, keys.value, "FRACTAL_NZ" if current.chip == "310P" else "ND")
    if current.chip == "310P":
        check_splitfuse(keys)
        _multiple("the head size", keys.head_dim, 16)
        return
    widest = max(keys.head_dim, keys.value_dim)
    _at_most("the head size", widest, 576)
    if widest > 256:
        _at_most("with heads wider than 256, the block size", keys.key.size, 128)


def check_qlens(keys: Keys, q_lens: list[int], kv_lens: list[int]) -> None:
    _require(keys.key.size == 128, "the block size", keys.key.size, "128")
    _multiple("the head size", keys.head_dim, 16)
    for q_len, kv_len in zip(q_lens, kv_lens, strict=False):
        _multiple("context_lens - seq_len", kv_len - q_len, 128)


def check_load(keys: Blocks, seq_starts: object, cumsum: bool) -> None:
    check_chip("A2")
    if keys.fractal:
        _exclude(seq_starts, "seq_starts", "a FRACTAL_NZ cache")
        _exclude(cumsum or None, "cumsum", "a FRACTAL_NZ cache")


def check_latent_cache(kv: Tensor, gamma: Tensor, index: Tensor, **scales: Tensor | None) -> None:
    check_size("the size of gamma", len(gamma), _LATENT_DIM)
    check_size("the last axis of kv", kv.shape[-1], _LATENT_DIM + _ROPE_DIM)
    _same_type(torch.int64, index=index)
    _same_type(torch.float32, **scales)


def _check_selection(call: Call) -> None:
    check_types(call.query, key=call.key, query_rope=call.query_rope, key_rope=call.key_rope)
    indices = {
        "block_table": call.block_table,
        "actual_seq_lengths": call.actual_seq_lengths,
        "actual_seq_lengths_kv": call.actual_seq_lengths_kv,
    }
    check_indices(**{name: value for name, value in indices.items() if value is not None})


def check_indexer(call: Call, weights: Tensor) -> None:
    _check_selection(call)
    fits = weights.dtype in (call.query.dtype, torch.float32)
    _require(fits, "weights", weights.dtype, f"{call.query.dtype} or torch.float32")
    check_size("the head size", call.query.shape[-1], 128)
    _at_most("the number of heads", call.num_heads, 64)


def check_sparse_attention(call: Call, keys: Keys, indices: Tensor, attention_mode: int) -> None:
    _check_selection(call)
    check_indices(sparse_indices=indices)
    check_size("attention_mode", attention_mode, 2)
    check_size("the head size of key", keys.head_dim, _LATENT_DIM)
    check_size("the head size of value", keys.value_dim, _LATENT_DIM)
    check_size("the head size of key_rope", keys.rope.width if keys.rope else 0, _ROPE_DIM)
    _exclude(call.learnable_sink, "learnable_sink", "sparse_indices")
