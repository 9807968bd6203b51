"""Sequences laid end to end, whose bounds are the keywords `cu_seq_lens_q` and `cu_seq_lens_k`."""

from typing import Any

import torch

import splitfuse as sf
from splitfuse.transformers.keywords import Keywords
from splitfuse.transformers.patterns import Pattern
from splitfuse.transformers.tensors import by_token, of_one_type


def suffices_for(pattern: Pattern) -> bool:
    """Whether the bounds, with causality and a window, say all that the pattern does."""
    return pattern.padding_mask is None and pattern.mask is None and pattern.bias is None


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    keywords: Keywords,
    kwargs: dict[str, Any],
) -> torch.Tensor:
    out = sf.attention(
        by_token(query),
        sf.KVCache.wrap(*of_one_type(by_token(key), by_token(value)), "NHD"),
        sf.Batch(_bounds(kwargs, "q").diff(), _bounds(kwargs, "k").diff()),
        causal=keywords.causal,
        window=keywords.window,
        **keywords.run,
    )
    return out.unflatten(0, (query.shape[0], query.shape[2]))


def block_diagonal(query: torch.Tensor, key: torch.Tensor, kwargs: dict[str, Any]) -> torch.Tensor:
    """The bounds as a mask, [batch, 1, queries, keys]."""

    def sequence_of_each_token(states: torch.Tensor, side: str) -> torch.Tensor:
        tokens = torch.arange(states.shape[0] * states.shape[2]).view(states.shape[0], 1, -1)
        return torch.bucketize(tokens, _bounds(kwargs, side), right=True)

    return (
        sequence_of_each_token(query, "q")[..., None] == sequence_of_each_token(key, "k")[:, None]
    )


def _bounds(kwargs: dict[str, Any], side: str) -> torch.Tensor:
    bounds = kwargs.get(f"cu_seq_lens_{side}")
    if not isinstance(bounds, torch.Tensor):
        raise TypeError(f"cu_seq_lens_{side} is {bounds!r}, but packed sequences need a tensor")
    return bounds
