"""PyTorch's `scaled_dot_product_attention`, as a batch of requests of equal lengths."""

import functools
from typing import Any

import torch
from torch import Tensor

import splitfuse as sf
from splitfuse.torch import _fallback
from splitfuse.torch._operators import register
from splitfuse.torch._shapes import Sizes, as_mask, as_rows, sizes_of


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`: query i sees keys 0 to i if causal.

    A call that splitfuse cannot serve, or would serve more slowly, goes to PyTorch.
    `splitfuse.stats()["pytorch"]` counts those by their reasons.
    """
    tensors = [query, key, value] if attn_mask is None else [query, key, value, attn_mask]
    options: dict[str, Any] = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    if reason := _fallback.reason_in_tensors(tensors, dropout_p):
        return _fallback.fall_back(reason, query, key, value, attn_mask, dropout_p, **options)
    if torch.is_autocast_enabled("cpu"):
        tensors = [_autocast(tensor) for tensor in tensors]
    # An exported program must run where splitfuse is not installed.
    if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
        return torch.ops.splitfuse._sdpa(*tensors, **options)
    if torch.compiler.is_exporting() or _fallback.is_watched():
        return _fallback.fall_back("a tracer or a dispatch mode", *tensors, **options)
    return _serve_or_fall_back(*tensors, **options)


def _autocast(tensor: Tensor) -> Tensor:
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype("cpu")) if is_eligible else tensor


def _serve_or_fall_back(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """PyTorch also gets the calls that are wrong, so that it raises its own errors."""
    dtype = q.dtype
    reason: str | None
    if not (q.numel() and k.numel() and v.numel()):
        reason = "an empty tensor"
    elif mask is not None and is_causal:
        reason = "both attn_mask and is_causal"
    elif (
        not dtype == k.dtype == v.dtype
        or (mask is not None and mask.dtype not in (torch.bool, torch.float32, dtype))
        or (sizes := sizes_of(q, k, v, mask, enable_gqa)) is None
    ):
        reason = "types or shapes that PyTorch does not document"
    else:
        is_fused = _fallback.pytorch_fuses(q, k, v, mask, enable_gqa)
        if not (reason := _fallback.reason_in_speed(sizes, dtype, is_fused)):
            # The result has PyTorch's strides, since callers go on to `view` it.
            out = torch.empty_like(q) if is_fused else q.new_empty(sizes.shape)
            try:
                _attend(out, q, k, v, mask, sizes, causal=bool(is_causal), scale=scale)
                return out
            except (TypeError, ValueError):
                reason = "a tangent, or a size or scale beyond splitfuse's limits"
    return _fallback.fall_back(
        reason, q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _attend(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sizes: Sizes, **options: Any
) -> None:
    if mask is not None:
        options["mask" if mask.dtype == torch.bool else "bias"] = as_mask(mask, sizes)
    if out.ndim != 4:
        out = out.view(sizes.requests, sizes.q_heads, sizes.q_len, sizes.value_dim)
    sf.attention(
        as_rows(q, sizes, sizes.q_heads).transpose(1, 2),
        sf.KVCache.wrap(as_rows(k, sizes, sizes.kv_heads), as_rows(v, sizes, sizes.kv_heads)),
        _batch(sizes.requests, sizes.q_len, sizes.kv_len),
        out=out.transpose(1, 2),
        **options,
    )


@functools.lru_cache(maxsize=16)
def _batch(requests: int, q_len: int, kv_len: int) -> sf.Batch:
    """The first query is at position 0, which aligns causality top left."""
    return sf.Batch([q_len] * requests, [kv_len] * requests, q_starts=[0] * requests)


def _empty_for_graph(out: Tensor, q: Tensor) -> Tensor:
    """A compiled graph fixes the result's strides before it is known who will serve the call."""
    is_like_q = out.shape == q.shape and q.stride(-1) == 1
    return torch.empty_like(q) if is_like_q else q.new_empty(out.shape)


def _in_graph(q: Tensor, *others: Tensor, **options: Any) -> Tensor:
    out = _serve_or_fall_back(q, *others, **options)
    expected = _empty_for_graph(out, q)
    return out if out.stride() == expected.stride() else expected.copy_(out)


register(
    """_sdpa(Tensor q, Tensor k, Tensor v, Tensor? mask=None, *,
        bool is_causal, float? scale, bool enable_gqa
    ) -> Tensor""",
    _in_graph,
    lambda q, *others, **options: _empty_for_graph(
        _fallback.PYTORCH_SDPA(q, *others, **options), q
    ),
)
