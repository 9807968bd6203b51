"""Views vLLM's cache blocks as splitfuse pages, in place.

vLLM gives a layer [blocks, kv_heads, block_size, width], and only ever copies or clears whole
blocks, so the order within one head of a block is ours. Keys and values each lie together there,
which is how the kernels stream them:

    | keys: block_size x head_dim | values: block_size x value_dim | key scales | value scales |

Only int8 blocks have the scales: one float32 for each key and each value.
"""

import torch

import splitfuse as sf

SCALE_BYTES = torch.float32.itemsize


def wrap_blocks(blocks: torch.Tensor, head_dim: int, value_dim: int) -> sf.KVCache:
    widths = [head_dim, value_dim]
    if blocks.dtype == torch.int8:
        widths += [SCALE_BYTES, SCALE_BYTES]
    if blocks.ndim != 4 or blocks.shape[3] != sum(widths) or not blocks[0, 0].is_contiguous():
        raise ValueError(
            f"vLLM's cache (shape {tuple(blocks.shape)}, strides {blocks.stride()}) must be "
            f"[blocks, kv_heads, block_size, {sum(widths)}], contiguous in its last two axes"
        )
    block_size = blocks.shape[2]
    keys, values, *scales = blocks.flatten(2).split([block_size * w for w in widths], dim=2)
    key_scale, value_scale = [scale.view(torch.float32) for scale in scales] or (None, None)
    return sf.KVCache.wrap(
        keys.unflatten(2, (block_size, head_dim)),
        values.unflatten(2, (block_size, value_dim)),
        key_scale=key_scale,
        value_scale=value_scale,
    )
