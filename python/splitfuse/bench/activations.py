"""A real model's queries, keys and values, in the shape of a case."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .case import Case
from .models import attention_shape, load_with_prompt

_CAPTURE = "splitfuse_capture"
# The longest text that is read for "heads". Longer requests repeat it.
_TEXT_TOKENS = 8192


@functools.lru_cache(maxsize=2)
def capture_layers(name: str, length: int) -> list[list[Tensor]]:
    """Each layer's Q, K and V, as [tokens, heads, dim]."""
    layers = []

    def record(module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
        layers.append([each[0].transpose(0, 1).contiguous() for each in (q, k, v)])
        return sdpa_attention_forward(module, q, k, v, *args, **kwargs)

    AttentionInterface.register(_CAPTURE, record)
    model, prompt = load_with_prompt(name, length)
    model.set_attn_implementation(_CAPTURE)
    with torch.no_grad():
        model.base_model(prompt, use_cache=False)
    shape = attention_shape(name)
    if not layers or layers[0][1].shape[1:] != (shape["kv_heads"], shape["head_dim"]):
        raise ValueError(f"{name} does not hand its cached keys to an attention function")
    return layers


def activations(case: Case, dtype: torch.dtype, kv_dtype: torch.dtype) -> tuple[Tensor, ...]:
    """The rows of q, k and v. Every request is the start of the same text."""
    length = max(kv_len for _, kv_len in case.requests)
    if case.values == "heads":
        layers = [_heads_of_all_layers(case, capture_layers(case.model, _TEXT_TOKENS))]
    else:
        layers = capture_layers(case.model, length)
        _require_shape(case, *layers[0])
    if case.values == "captured":  # The layer with the largest outliers.
        layers = [max(layers, key=lambda qkv: float(qkv[0].abs().max() * qkv[1].abs().max()))]

    parts = []
    for index, (q_len, kv_len) in enumerate(case.requests):
        q, k, v = layers[index * len(layers) // len(case.requests)]
        rows = torch.arange(kv_len) % len(k)
        parts.append((q[rows[-q_len:]].to(dtype), k.to(kv_dtype)[rows], v.to(kv_dtype)[rows]))
    q, k, v = map(torch.cat, zip(*parts, strict=True))
    return q, k, k[..., : case.v_dim] if case.values_in_keys else v


def _require_shape(case: Case, q: Tensor, k: Tensor, v: Tensor) -> None:
    found = (q.shape[1], *k.shape[1:], v.shape[2])
    if found != (wanted := (case.q_heads, case.kv_heads, case.head_dim, case.v_dim)):
        raise ValueError(
            f"the query heads, KV heads, key size and value size are {wanted}, but must be those "
            f"of {case.model}: {found}"
        )


def _heads_of_all_layers(case: Case, layers: list[list[Tensor]]) -> list[Tensor]:
    """A layer of any shape. A head that is wider than the model's joins several, and a larger
    group adds the queries of earlier tokens."""
    _, kv_heads, dim = layers[0][1].shape
    groups = [
        (q.unflatten(1, (kv_heads, -1))[:, head], k[:, head], v[:, head])
        for q, k, v in layers
        for head in range(kv_heads)
    ]
    count = case.kv_heads * math.ceil(max(case.head_dim, case.v_dim) / dim)
    chosen = [groups[(2 * index + 1) * len(groups) // (2 * count)] for index in range(count)]
    q, k, v = (torch.stack(parts, -2) for parts in zip(*chosen, strict=True))
    q = torch.cat([q.roll(back, 0) for back in range(math.ceil(case.group / q.shape[1]))], 1)
    q, k, v = (each.flatten(-2).unflatten(-1, (case.kv_heads, -1)) for each in (q, k, v))
    q = q[:, : case.group].transpose(1, 2).flatten(1, 2)
    return [q[..., : case.head_dim], k[..., : case.head_dim], v[..., : case.v_dim]]
