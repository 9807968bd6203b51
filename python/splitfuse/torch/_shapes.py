"""SDPA's broadcasting, and its arrays as the four axes that a plan takes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Sizes(NamedTuple):
    #: The result's shape.
    shape: tuple[int, ...]
    requests: int
    q_heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    value_dim: int


def sizes_of(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, gqa: bool) -> Sizes | None:
    """None unless the shapes fit together as PyTorch's documentation asks."""
    shapes = q_shape, k_shape, v_shape = tuple(q.shape), tuple(k.shape), tuple(v.shape)
    if min(map(len, shapes)) < (3 if gqa else 2):
        return None
    if q_shape[-1] != k_shape[-1] or k_shape[-2] != v_shape[-2]:
        return None
    q_axes, k_axes, v_axes = q_shape[:-2], k_shape[:-2], v_shape[:-2]
    kv_heads = max(k_axes[-1:] + v_axes[-1:], default=1)
    if gqa:
        if k_axes[-1] != v_axes[-1] or q_axes[-1] % kv_heads:
            return None
        k_axes, v_axes = k_axes[:-1] + q_axes[-1:], v_axes[:-1] + q_axes[-1:]
    score_axes = _broadcast(q_axes, k_axes)
    if score_axes is None or (axes := _broadcast(score_axes, v_axes)) is None:
        return None
    (q_len, head_dim), (kv_len, value_dim) = q_shape[-2:], v_shape[-2:]
    if mask is not None:
        scores = (*score_axes, q_len, kv_len)
        if mask.ndim < 2 or _broadcast(tuple(mask.shape), scores) != scores:
            return None
    shape, q_heads = (*axes, q_len, value_dim), axes[-1] if axes else 1
    requests = math.prod(axes[:-1])
    return Sizes(shape, requests, q_heads, kv_heads, q_len, kv_len, head_dim, value_dim)


def _broadcast(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...] | None:
    if a == b:
        return a
    a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
    if any(x != y and x != 1 and y != 1 for x, y in zip(a, b, strict=True)):
        return None
    return tuple(map(max, a, b))


def as_rows(tensor: Tensor, sizes: Sizes, heads: int) -> Tensor:
    """[requests, heads, rows, channels], with contiguous channels."""
    if tensor.stride(-1) != 1:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    if tensor.ndim == len(sizes.shape) == 4 and tensor.shape[:2] == (sizes.requests, heads):
        return tensor
    return _with_request_axis(tensor, sizes, (heads, *tensor.shape[-2:]))


def as_mask(mask: Tensor, sizes: Sizes) -> Tensor:
    """[requests, q_heads, queries, keys], where any axis but the last may be 1."""
    if mask.shape[-1] != sizes.kv_len or mask.stride(-1) != 1:
        mask = mask.expand(*mask.shape[:-1], sizes.kv_len).contiguous()
    if mask.ndim == len(sizes.shape) == 4:
        return mask
    return _with_request_axis(mask, sizes, (1, *mask.shape)[-3:])


def _with_request_axis(tensor: Tensor, sizes: Sizes, last_axes: tuple[int, ...]) -> Tensor:
    """This copies only if several batch axes have strides that no single one can stand for."""
    return tensor.expand(*sizes.shape[:-3], *last_axes).reshape(sizes.requests, *last_axes)
