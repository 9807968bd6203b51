"""The rotary embedding that models apply before they call flash-attn."""

import sys

import torch
from torch import Tensor

from splitfuse.flash_attn._arguments import lengths_of, per_sequence, require_numbers
from splitfuse.flash_attn._rotation import rotate

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates x [batch, seqlen, nheads, headdim], or [total, nheads, headdim] with `cu_seqlens`.

    A sequence's first token is at the position `seqlen_offsets`.
    """
    if cu_seqlens is None:
        require_numbers("x", x, "batch", "seqlen", "nheads", "headdim")
        rows, lengths = x, [x.shape[1]] * len(x)
    else:
        require_numbers("x", x, "total", "nheads", "headdim")
        lengths = lengths_of("cu_seqlens", cu_seqlens, "batch + 1", len(x))
        rows = x[: sum(lengths)]
    offsets = per_sequence("seqlen_offsets", seqlen_offsets, len(lengths), sys.maxsize)
    positions = [
        position
        for offset, length in zip(offsets, lengths, strict=True)
        for position in range(offset, offset + length)
    ]
    indices = torch.tensor(positions, dtype=torch.int64, device="cpu").view(rows.shape[:-2])
    out = x if inplace else x.clone()
    out[: len(rows)] = rotate(rows, ("cos", cos), ("sin", sin), indices, interleaved)
    return out


apply_rotary_emb_func = apply_rotary_emb
