"""Views vLLM's cache blocks as splitfuse pages, in place.

vLLM gives a layer [blocks, kv_heads, block_size, width], and only ever copies or clears whole
blocks, so the order within one head of a block is ours. Keys and values each lie together there,
which is how the kernels stream them:

    | block_size keys | block_size values | key scales | value scales | sketch |

Only integer blocks have the scales: one float32 for each key and each value.
Only SPLITFUSE_APPROXIMATE=1 adds the sketch, which so goes wherever its keys go.
A block of latent attention has only keys, whose first channels are the values.
"""

import math

import torch

import splitfuse as sf
from splitfuse._core import block_size as format_block
from splitfuse.vllm._approximation import SKETCH_CHANNELS
from splitfuse.vllm._cache_types import FP8_TYPES, INTEGER_TYPES
from splitfuse.vllm._log import refuse

_SCALE_BYTES = torch.float32.itemsize


def row_widths(cache_type: str, head_dim: int, value_dim: int) -> list[int]:
    """The elements that one token takes in each part of a block."""
    if cache_type not in INTEGER_TYPES:
        return [head_dim, value_dim]
    widths = []
    for dtype, dim in zip(INTEGER_TYPES[cache_type], (head_dim, value_dim), strict=True):
        channels, size = format_block(dtype)
        if dim % channels:
            refuse(
                f"--kv-cache-dtype {cache_type} with a head size of {dim}",
                f"{dtype} needs a multiple of {channels}",
            )
        widths.append(dim // channels * size)
    return [*widths, _SCALE_BYTES, _SCALE_BYTES]


def sketch_room(head_dim: int) -> int:
    """The bytes that a block sets aside for the sketch of one key.

    A sketch has one scale, but the room grows with the head size. So the blocks of heads of 256
    and 512 stay in a whole ratio, without which vLLM would pad the smaller to twice its size.
    """
    if head_dim % SKETCH_CHANNELS:
        return 0
    return head_dim // 2 + _SCALE_BYTES * math.ceil(head_dim / 64)


def wrap_blocks(
    blocks: torch.Tensor,
    cache_type: str,
    head_dim: int,
    value_dim: int,
    *,
    fp8_scales: tuple[torch.Tensor, torch.Tensor],
    key_center: torch.Tensor | None,
    keeps_sketch: bool,
) -> sf.KVCache:
    widths = row_widths(cache_type, head_dim, value_dim)
    if keeps_sketch or blocks.shape[-1] > sum(widths):  # The room may be there for other layers.
        widths.append(sketch_room(head_dim) // blocks.itemsize)
    if blocks.ndim != 4 or blocks.shape[3] != sum(widths) or not blocks[0, 0].is_contiguous():
        raise ValueError(
            f"vLLM's cache (shape {tuple(blocks.shape)}, strides {blocks.stride()}) must be "
            f"[blocks, kv_heads, block_size, {sum(widths)}], contiguous in its last two axes"
        )
    block_size = blocks.shape[2]
    parts = blocks.flatten(2).split([block_size * width for width in widths], dim=2)
    keys, values = (part.unflatten(2, (block_size, -1)) for part in parts[:2])
    sketch = _view_sketch(parts[-1], block_size, head_dim) if keeps_sketch else None
    if cache_type not in INTEGER_TYPES:
        return _wrap_floats(keys, values, cache_type, *fp8_scales, key_center, sketch)
    formats = INTEGER_TYPES[cache_type]
    return sf.KVCache.wrap(
        keys.view(torch.int8),
        values.view(torch.int8),
        dtype=formats.keys,
        value_dtype=formats.values,
        key_scale=parts[2].view(torch.float32),
        value_scale=parts[3].view(torch.float32),
        rotate=True,
        key_center=key_center,
        sketch=sketch,
    )


def wrap_latent_blocks(
    blocks: torch.Tensor, cache_type: str, value_dim: int, fp8_scale: torch.Tensor
) -> sf.KVCache:
    """`blocks` is [blocks, block_size, head_dim]."""
    keys = blocks[:, None]
    return _wrap_floats(keys, keys[..., :value_dim], cache_type, fp8_scale, None)


def _view_sketch(room: torch.Tensor, block_size: int, head_dim: int) -> torch.Tensor:
    width = head_dim // 2 + _SCALE_BYTES
    return room.view(torch.int8)[..., : block_size * width].unflatten(2, (block_size, width))


def _wrap_floats(
    keys: torch.Tensor,
    values: torch.Tensor,
    cache_type: str,
    key_scale: torch.Tensor,
    value_scale: torch.Tensor | None,
    key_center: torch.Tensor | None = None,
    sketch: torch.Tensor | None = None,
) -> sf.KVCache:
    """A scale is one number, or one for each head."""
    if cache_type not in FP8_TYPES:
        return sf.KVCache.wrap(keys, values, key_center=key_center, sketch=sketch)
    dtype = getattr(torch, FP8_TYPES[cache_type])
    return sf.KVCache.wrap(
        keys.view(dtype),
        values.view(dtype),
        key_scale=key_scale.detach().reshape(-1, 1),
        value_scale=None if value_scale is None else value_scale.detach().reshape(-1, 1),
        key_center=key_center,
        sketch=sketch,
    )
