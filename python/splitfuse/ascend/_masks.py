"""The masks that Ascend attention code builds, and the check on a fixed triangle."""

import math
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from splitfuse.ascend._fractal import FRACTAL, nd_to_nz_2d
from splitfuse.ascend._settings import current

COMPRESSED_SIDE = 2048
_LARGE_NEGATIVE = -10000.0


def triangle(side: int, fill: float, dtype: torch.dtype) -> Tensor:
    """`fill` strictly above the diagonal, and 0 elsewhere."""
    return torch.full((side, side), fill, dtype=dtype, device="cpu").triu_(1)


@cache
def _hidden_by_triangle(side: int, fractal: bool) -> Tensor:
    hidden = triangle(side, 1, torch.bool)
    return (nd_to_nz_2d(hidden) if fractal else hidden).flatten()


def is_triangle(mask: Tensor) -> bool:
    """Whether a mask of the compressed shape is non-zero exactly above the diagonal."""
    hidden = _hidden_by_triangle(mask.shape[-2], fractal=mask.shape[-1] == FRACTAL)
    return torch.equal(mask.bool().flatten(), hidden)


def require_triangle(
    name: str, mask: Tensor, sides: Sequence[int], *, fractal: bool = False
) -> None:
    """Checks a mask that only stands for "causal". Its contents are read in strict mode alone."""
    shape = list(mask.shape)
    for side in sides:
        plain = shape in ([side, side], [1, side, side], [1, 1, side, side])
        if not plain and not (fractal and shape == [1, side // FRACTAL, side, FRACTAL]):
            continue
        if current.strict and not is_triangle(mask):
            raise ValueError(
                f"{name} must be non-zero above the diagonal and zero elsewhere (strict mode)"
            )
        return
    raise ValueError(
        f"{name} has shape {shape}, but must be the compressed mask, a fixed triangle of "
        f"{' or '.join(str([side, side]) for side in sides)}{' (ND or NZ)' if fractal else ''} "
        "whatever the lengths"
    )


def _rows_at(positions: Tensor, columns: int, fill: float, dtype: torch.dtype) -> Tensor:
    """Rows of a causal triangle, without building the triangle."""
    later = torch.arange(columns, device="cpu") > positions[:, None]
    return later.new_zeros(later.shape, dtype=dtype).masked_fill_(later, fill)


def _is_pooling(model_config: object) -> bool:
    return getattr(model_config, "runner_type", None) == "pooling"


def is_compressed_mask_supported() -> bool:
    """Whether `torch_npu` has the two operators that take the 310P's compressed masks."""
    module = sys.modules.get("torch_npu") or sys.modules["splitfuse.ascend"]
    names = ("_npu_flash_attention_v3", "_npu_paged_attention_splitfuse_v2")
    return all(hasattr(module, name) for name in names)


class AttentionMaskBuilder:
    """The masks of the A2's operators, on the CPU whatever `device` is.

    It may be built from a device, or from a length, a type and a device. These only size a cache
    on an NPU; here a mask is built when it is first asked for.
    """

    def __init__(
        self, max_seq_len: object = None, dtype: torch.dtype | None = None, device: object = None
    ) -> None:
        self._triangles: dict[torch.dtype, Tensor] = {}

    def get_attn_mask(self, max_seq_len: int, dtype: torch.dtype, device: object = None) -> Tensor:
        """A causal [n, n] mask for the flash operators: -inf hides in float16, and 1 otherwise."""
        cached = self._triangles.get(dtype)
        if cached is None or len(cached) < max_seq_len:
            fill = -math.inf if dtype == torch.float16 else 1
            cached = self._triangles[dtype] = triangle(max_seq_len, fill, dtype)
        return cached[:max_seq_len, :max_seq_len].contiguous()

    def get_splitfuse_attn_mask(
        self,
        seq_lens: Tensor | Sequence[int] | None = None,
        position: Tensor | None = None,
        dtype: torch.dtype | None = None,
        device: object = None,
    ) -> Tensor:
        """The compressed int8 mask or, given arguments, an additive [tokens, longest request]."""
        if seq_lens is None and position is None and dtype is None:
            return self.get_attn_mask(COMPRESSED_SIDE, torch.int8)
        if seq_lens is None or position is None:
            raise ValueError("seq_lens, position and dtype must be given together")
        if dtype not in (torch.float16, torch.bfloat16):
            raise ValueError(f"dtype is {dtype}, but must be torch.float16 or torch.bfloat16")
        fill = -math.inf if dtype == torch.float16 else _LARGE_NEGATIVE
        return _rows_at(position, int(max(seq_lens, default=0)), fill, dtype)

    def get_attention_mask(
        self, causal: object = True, model_config: object = None
    ) -> Tensor | None:
        """The mask for the fused operators. The older form passes `model_config` alone."""
        if not isinstance(causal, bool):
            causal, model_config = True, causal
        if not causal:
            return None
        dtype = torch.bool if _is_pooling(model_config) else torch.int8
        return self.get_attn_mask(COMPRESSED_SIDE, dtype)


class AttentionMaskBuilder310:
    """The masks of the 310P's operators, on the CPU whatever `device` is."""

    def __init__(self, device: object, max_seqlen: int) -> None:
        self._side = COMPRESSED_SIDE if is_compressed_mask_supported() else max_seqlen
        self._masks: dict[bool, Tensor] = {}

    def get_attention_mask(self, causal: bool, model_config: object) -> Tensor:
        """A float16 triangle in NZ, or zeros for a pooling model that is not causal."""
        causal = causal or not _is_pooling(model_config)
        if causal not in self._masks:
            fill = -math.inf if causal else 0
            self._masks[causal] = nd_to_nz_2d(triangle(self._side, fill, torch.float16))
        return self._masks[causal]

    @staticmethod
    def get_splitfuse_mask(attn_metadata: Any, device: object = None) -> Tensor:
        """A causal row in NZ for each token of `attn_metadata.query_start_loc` and `.seq_lens`."""
        token_ends, kv_lens = attn_metadata.query_start_loc, attn_metadata.seq_lens
        shifts = (kv_lens - token_ends[1:]).repeat_interleave(token_ends.diff())
        positions = torch.arange(len(shifts), device="cpu") + shifts
        # Whole fractals, since the zeros that would pad them read as visible.
        columns = -(-int(kv_lens.max()) // FRACTAL) * FRACTAL
        return nd_to_nz_2d(_rows_at(positions, columns, -math.inf, torch.float16))

    @staticmethod
    def get_compressed_splitfuse_mask(device: object = None) -> Tensor:
        """The fixed mask of `_npu_paged_attention_splitfuse_v2`."""
        return triangle(COMPRESSED_SIDE, _LARGE_NEGATIVE, torch.float16)
