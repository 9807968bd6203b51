"""Turns Transformers' [batch, heads, tokens, dim] tensors into what the library takes."""

import torch

from splitfuse.transformers.deferred import resolve


def rows(states: torch.Tensor) -> torch.Tensor:
    """The same tensor, unless it is deferred or its last axis has gaps."""
    states = resolve(states)
    return states if states.stride(-1) == 1 else states.contiguous()


def by_token(states: torch.Tensor) -> torch.Tensor:
    """[batch * tokens, heads, dim]"""
    return rows(states).transpose(1, 2).flatten(0, 1)


def of_one_type(key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Under autocast the rotation leaves K wider than V."""
    if key.dtype == value.dtype:
        return key, value
    dtype = torch.promote_types(key.dtype, value.dtype)
    return key.to(dtype), value.to(dtype)
