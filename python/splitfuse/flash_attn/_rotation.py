"""The rotary embedding, with flash-attn's tables of cosines and sines."""

import torch
from torch import Tensor

from splitfuse.flash_attn._arguments import require_shape

#: An argument's name and value.
Table = tuple[str, Tensor | None]


def rotate(x: Tensor, cos: Table, sin: Table, positions: Tensor, interleaved: bool) -> Tensor:
    """Turns the first channels of x [..., heads, dim] in float32. `positions` are [...]."""
    (cos_name, cosines), (sin_name, sines) = cos, sin
    if cosines is None or sines is None:
        raise ValueError(f"{cos_name} and {sin_name} must be given together")
    require_shape(cos_name, cosines, "positions", "rotary_dim / 2")
    require_shape(sin_name, sines, *cosines.shape)
    length, half = cosines.shape
    if 2 * half > x.shape[-1]:
        raise ValueError(f"{cos_name} turns {2 * half} channels, but a head has {x.shape[-1]}")
    if positions.numel() and (last := int(positions.max())) >= length:
        raise ValueError(f"{cos_name} has {length} positions, but must reach position {last}")

    first, second = slice(0, half), slice(half, 2 * half)
    if interleaved:
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    cosines, sines = (table[positions].unsqueeze(-2).float() for table in (cosines, sines))
    out = x.clone(memory_format=torch.contiguous_format)
    out[..., first] = x[..., first] * cosines - x[..., second] * sines
    out[..., second] = x[..., first] * sines + x[..., second] * cosines
    return out
