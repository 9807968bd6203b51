"""PyTorch's scaled_dot_product_attention, and AMD's zentorch operator of the same shape."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from ..case import Case
from ..contender import Call, Form, RefusedError, Run, in_turn
from ..inputs import Inputs
from .dense import Block, dense_blocks, require_no_prefix

_SDPA = torch.nn.functional.scaled_dot_product_attention
# A folded mask is a group's times larger. Past this size, reading it costs more than folding saves.
_MAX_FOLDED_MASK = 1 << 26
# With this many KV heads for each thread, folding a decode leaves no thread idle.
_AMPLE_HEADS = 4


class Sdpa:
    def __init__(self) -> None:
        self.version = metadata.version("torch")

    def forms(self, case: Case) -> Mapping[str, Form]:
        forms = _forms(case, _SDPA)
        if case.v_dim != case.head_dim:  # PyTorch then falls back to separate matrix products.
            for dtype in _types(case):
                forms[f"unfused {dtype}"] = _form(_SDPA, "folded", dtype, widen_values=False)
        return forms


class Zentorch:
    def __init__(self) -> None:
        self.version = importlib.import_module("zentorch").__version__
        if not hasattr(torch.ops.zentorch, "zentorch_sdpa"):
            raise ImportError("this build has no zentorch_sdpa")

    def forms(self, case: Case) -> Mapping[str, Form]:
        if case.v_dim > case.head_dim:
            raise RefusedError("takes no values wider than the keys")
        return _forms(case, torch.ops.zentorch.zentorch_sdpa.default)


def _types(case: Case) -> list[str]:
    return list(dict.fromkeys([case.cache_dtype, "float32"]))


def _forms(case: Case, operator: Callable[..., Any]) -> dict[str, Form]:
    """A KV head's query heads are either folded into rows, or left for the operator to group."""
    require_no_prefix(case)
    arrangements = ["folded", "grouped"]
    largest_mask = max(case.group * q * kv if q > 1 else 0 for q, kv in case.requests)
    heads_per_thread = len(case.requests) * case.kv_heads / torch.get_num_threads()
    if case.group == 1 or largest_mask > _MAX_FOLDED_MASK:
        arrangements.remove("folded")
    elif case.cold and case.decode_only and heads_per_thread >= _AMPLE_HEADS:
        arrangements.remove("grouped")  # It would only read the same memory more often.
    return {
        f"{heads} {dtype}": _form(operator, heads, dtype, widen_values=True)
        for heads in arrangements
        for dtype in _types(case)
    }


def _form(operator: Callable[..., Any], heads: str, dtype: str, *, widen_values: bool) -> Form:
    def prepare(inputs: Inputs, copies: int) -> Run:
        case = inputs.case
        mask = functools.cache(functools.partial(_mask, case.window, getattr(torch, dtype)))
        calls = []
        for _ in range(copies):
            blocks = dense_blocks(inputs, getattr(torch, dtype), widen_values=widen_values)
            calls.append(in_turn([_call(operator, heads, each, case, mask) for each in blocks]))
        shapes = [block.q.shape[:3] for block in blocks]

        def output(returned: Any) -> Tensor:
            results = returned if isinstance(returned, list) else [returned]
            outs = [each[0] if isinstance(each, tuple) else each for each in results]
            return torch.cat(
                [
                    out[..., : case.v_dim].reshape(*shape, -1).transpose(1, 2).flatten(0, 1)
                    for out, shape in zip(outs, shapes, strict=True)
                ]
            )

        return Run(calls, output)

    return prepare


def _call(
    operator: Callable[..., Any], heads: str, block: Block, case: Case, mask: Callable[..., Tensor]
) -> Call:
    q, k, v = block
    q_len, kv_len = q.shape[2], k.shape[2]
    options: dict[str, Any] = {}
    # In a mixed batch the decodes are always folded, whatever suits the long requests.
    folded = heads == "folded" or (q_len == 1 and not case.decode_only)
    if folded:
        q = q.view(len(q), case.kv_heads, case.group * q_len, -1)
    elif operator is _SDPA:  # zentorch groups heads without being asked.
        options["enable_gqa"] = True

    if case.causal and q_len == kv_len and not folded and case.window is None:
        options["is_causal"] = True
    elif case.causal and q_len > 1:
        options["attn_mask"] = mask(q_len, kv_len, case.group if folded else 1)
    return functools.partial(operator, q, k, v, **options)


def _mask(window: int | None, dtype: torch.dtype, q_len: int, kv_len: int, repeats: int) -> Tensor:
    """Additive, since a bool mask would be converted in every call."""
    mask = torch.full((q_len, kv_len), -math.inf, dtype=dtype).triu_(kv_len - q_len + 1)
    if window is not None:
        mask += torch.full_like(mask, -math.inf).tril_(kv_len - q_len - window)
    return (mask.repeat(repeats, 1) if repeats > 1 else mask)[None, None]
