"""Checks of flash-attn's arguments, with errors that use its names."""

from itertools import pairwise

import torch
from torch import Tensor

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_INDICES = (torch.int32, torch.int64)


def require_shape(name: str, tensor: Tensor, *axes: int | str) -> None:
    """An axis is its size, or the name of a size that is free."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is of type {type(tensor).__name__}, but must be a tensor")
    if not tensor.is_cpu:
        raise TypeError(f"{name} is on {tensor.device}, but must be on the CPU")
    if tensor.ndim != len(axes) or any(
        size != axis and not isinstance(axis, str)
        for size, axis in zip(tensor.shape, axes, strict=True)
    ):
        wanted = ", ".join(map(str, axes))
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be [{wanted}]")


def require_numbers(name: str, tensor: Tensor, *axes: int | str) -> None:
    require_shape(name, tensor, *axes)
    if tensor.dtype not in _FLOATS:
        raise TypeError(f"{name} is {tensor.dtype}, but must be float16, bfloat16 or float32")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires grad, but splitfuse has no backward pass: use torch.no_grad()"
        )


def require_indices(name: str, tensor: Tensor, *axes: int | str) -> None:
    require_shape(name, tensor, *axes)
    if tensor.dtype not in _INDICES:
        raise TypeError(f"{name} is {tensor.dtype}, but must be int32 or int64")


def require_keys(
    q: Tensor, k: Tensor, v: Tensor, *rows: int | str, names: tuple[str, str] = ("k", "v")
) -> None:
    """`rows` are the axes before the heads."""
    require_numbers(names[0], k, *rows, "nheads_k", q.shape[-1])
    require_numbers(names[1], v, *k.shape[:-1], "headdim_v")
    for name, tensor in zip(names, (k, v), strict=True):
        if tensor.dtype != q.dtype:
            raise TypeError(f"{name} is {tensor.dtype}, but must be {q.dtype}, like q")
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(
            f"{names[0]} has {k.shape[-2]} heads, which must divide the {q.shape[-2]} of q"
        )


def per_sequence(name: str, values: Tensor | int, batch_size: int, most: int) -> list[int]:
    """One number from 0 to `most` for each sequence."""
    if isinstance(values, int):
        values = torch.full((batch_size,), values, device="cpu")
    require_indices(name, values, batch_size)
    numbers: list[int] = values.tolist()
    for index, number in enumerate(numbers):
        if not 0 <= number <= most:
            raise ValueError(f"{name}[{index}] is {number}, but must be from 0 to {most}")
    return numbers


def lengths_of(name: str, cu_seqlens: Tensor, size: int | str, total: int | None) -> list[int]:
    """The differences of cumulative lengths, which index `total` rows."""
    require_indices(name, cu_seqlens, size)
    ends: list[int] = cu_seqlens.tolist()
    if ends[:1] != [0]:
        raise ValueError(f"{name} starts with {ends[:1]}, but must start with 0")
    lengths = [end - start for start, end in pairwise(ends)]
    for index, length in enumerate(lengths):
        if length < 0:
            raise ValueError(
                f"{name} falls from {ends[index]} to {ends[index + 1]}, but must never decrease"
            )
    if total is not None and ends[-1] > total:
        raise ValueError(f"{name} ends at {ends[-1]}, but must stay within the {total} rows")
    return lengths


def with_contiguous_channels(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)
