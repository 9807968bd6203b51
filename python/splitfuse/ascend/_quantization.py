"""int8 keys and values ("antiquant"), int8 outputs, and `npu_quantize`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from splitfuse.ascend._arguments import Call
from splitfuse.ascend._keys import Dequantization, Keys, Scope
from splitfuse.ascend._operator import operator, refuse_given

_QUANTIZED_TYPES = {
    "torch.qint8": torch.int8,
    "torch.int8": torch.int8,
    "torch.quint8": torch.uint8,
    "torch.uint8": torch.uint8,
    "torch.qint32": torch.int32,
    "torch.int32": torch.int32,
}


def saturate(values: Tensor, dtype: torch.dtype) -> Tensor:
    limits = torch.iinfo(dtype)
    exact = values.double() if limits.bits > 16 else values  # float32 cannot hold 2^31 - 1.
    return exact.round().clamp_(limits.min, limits.max).to(dtype)


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _per_channel(name: str, factor: Tensor, heads: int, dim: int) -> Tensor:
    """One number, or one per head and channel, as float32 [heads or 1, dim or 1]."""
    sizes = _without_ones(factor.shape)
    if not sizes:
        return factor.float().reshape(1, 1)
    if sizes not in ([heads * dim], [heads, dim]):
        raise ValueError(
            f"{name} has shape {list(factor.shape)}, but must be [1], [{heads * dim}] or "
            f"[{heads}, {dim}], with any further axes of size 1"
        )
    return factor.float().reshape(heads, dim).contiguous()


def _factor(
    name: str, factor: Tensor, mode: int, keys: Keys, dim: int, kv_lens: list[int]
) -> Tensor:
    """A scale or offset in the shape of its `Scope`."""
    if mode == 0:
        return _per_channel(name, factor, keys.heads, dim)
    shape, heads = list(factor.shape), [keys.heads] if mode in (3, 5) else []
    if mode == 2:
        fits, wanted = _without_ones(shape) == _without_ones([keys.heads]), f"[{keys.heads}]"
    elif mode in (4, 5):
        slots = [len(keys.key.rows), *heads, keys.key.size]
        fits, wanted = shape == slots, f"{slots}, one for each cache slot"
    else:
        least = keys.key.size if keys.table is None else max(kv_lens, default=0)
        leading = [len(kv_lens), *heads]
        fits = shape[:-1] in (leading, [1, *leading]) and shape[-1] >= least
        wanted = f"[{', '.join(map(str, leading))}, at least {least}]"
    if not fits:
        raise ValueError(f"{name} has shape {shape}, but in mode {mode} it must be {wanted}")
    if mode == 2:
        return factor.float().reshape(keys.heads, 1)
    requests = len(kv_lens) if mode in (1, 3) else shape[0]
    factor = factor.float().reshape(requests, keys.heads if heads else 1, shape[-1])
    return (factor[..., : keys.key.size] if keys.table is None else factor).contiguous()


def _scope(name: str, mode: int, keys: Keys) -> Scope:
    if mode in (0, 2):
        return Scope.CHANNEL
    if mode in (1, 3):
        if keys.key.rows.dim() == 3:
            raise ValueError(f"{name} {mode} needs a batched input_layout or block_table")
        return Scope.POSITION
    if mode in (4, 5):
        if keys.table is None:
            raise ValueError(f"{name} {mode} scales cache slots, so it needs block_table")
        return Scope.SLOT
    raise ValueError(f"{name} is {mode}, but must be from 0 to 5")


def _sources(call: Call) -> list[tuple[str, int, Tensor, Tensor | None]]:
    """For keys and for values: the prefix of the arguments' names, mode, scale and offset."""
    if call.key_antiquant_scale is not None and call.value_antiquant_scale is not None:
        return [
            ("key_", call.key_antiquant_mode, call.key_antiquant_scale, call.key_antiquant_offset),
            (
                "value_",
                call.value_antiquant_mode,
                call.value_antiquant_scale,
                call.value_antiquant_offset,
            ),
        ]
    refuse_given(
        "it needs both key_antiquant_scale and value_antiquant_scale",
        key_antiquant_scale=call.key_antiquant_scale,
        value_antiquant_scale=call.value_antiquant_scale,
        key_antiquant_offset=call.key_antiquant_offset,
        value_antiquant_offset=call.value_antiquant_offset,
        key_antiquant_mode=call.key_antiquant_mode or None,
        value_antiquant_mode=call.value_antiquant_mode or None,
    )
    scale, offset = call.antiquant_scale, call.antiquant_offset
    if scale is None:
        refuse_given(
            "it needs antiquant_scale",
            antiquant_offset=offset,
            antiquant_mode=call.antiquant_mode or None,
        )
        return []
    if call.antiquant_mode not in (0, 1):
        raise ValueError(f"antiquant_mode is {call.antiquant_mode}, but must be 0 or 1")
    for name, pair in (("antiquant_scale", scale), ("antiquant_offset", offset)):
        if pair is not None and pair.shape[:1] != (2,):
            raise ValueError(
                f"{name} has shape {list(pair.shape)}, but its first axis must be 2: keys, values"
            )
    return [
        ("", call.antiquant_mode, scale[half], None if offset is None else offset[half])
        for half in (0, 1)
    ]


def read_antiquant(call: Call, keys: Keys, kv_lens: list[int]) -> tuple[Dequantization, ...]:
    """How the keys and values stand for numbers: nothing unless they are int8."""
    sources, dtype = _sources(call), call.key.dtype
    if dtype == torch.int32:
        raise TypeError("key is torch.int32, but packed int4 keys are not supported")
    if not sources:
        if dtype == torch.int8:
            raise ValueError("an int8 key needs key_antiquant_scale and value_antiquant_scale")
        return ()
    if dtype != torch.int8:
        raise TypeError(f"{sources[0][0]}antiquant_scale needs an int8 key, but key is {dtype}")
    parts = []
    dims = (keys.head_dim, keys.value_dim)
    for (prefix, mode, scale, offset), dim in zip(sources, dims, strict=True):
        scope = _scope(f"{prefix}antiquant_mode", mode, keys)
        scale = _factor(f"{prefix}antiquant_scale", scale, mode, keys, dim, kv_lens)
        if offset is not None:
            offset = _factor(f"{prefix}antiquant_offset", offset, mode, keys, dim, kv_lens)
        parts.append(Dequantization(scope, scale, offset))
    return tuple(parts)


def quantize_output(rows: Tensor, scale: Tensor, offset: Tensor | None) -> Tensor:
    """float32 [..., heads, dim] as int8."""
    rows = rows * _per_channel("quant_scale2", scale, *rows.shape[-2:])
    if offset is not None:
        rows += _per_channel("quant_offset2", offset, *rows.shape[-2:])
    return saturate(rows, torch.int8)


def _along_axis(name: str, factor: Tensor, input: Tensor, axis: int) -> Tensor:
    shape = [1] * input.dim()
    if factor.numel() != 1:
        if not -input.dim() <= axis < input.dim():
            raise ValueError(f"axis is {axis}, but input has {input.dim()} axes")
        shape[axis] = input.shape[axis]
        if list(factor.shape) not in (shape, [shape[axis]]):
            raise ValueError(
                f"{name} has shape {list(factor.shape)}, but must be [1], [{shape[axis]}] or "
                f"{shape} for axis {axis} of input"
            )
    return factor.float().reshape(shape)


@operator("npu")
def npu_quantize(
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: torch.dtype,
    axis: int = 1,
    div_mode: bool = True,
) -> Tensor:
    """input / scales + zero_points, rounded to even and saturated, as a plain integer tensor.

    Without `div_mode` it multiplies, and any `axis` above -2 means the last.
    """
    if str(dtype) not in _QUANTIZED_TYPES:
        raise ValueError(f"dtype is {dtype}, but must be one of {', '.join(_QUANTIZED_TYPES)}")
    if not div_mode and axis > -2:
        axis = -1
    scales = _along_axis("scales", scales, input, axis)
    values = input.float() / scales if div_mode else input.float() * scales
    if zero_points is not None:
        values += _along_axis("zero_points", zero_points, input, axis)
    return saturate(values, _QUANTIZED_TYPES[str(dtype)])
