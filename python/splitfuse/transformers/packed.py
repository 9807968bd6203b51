"""Sequences laid end to end, whose bounds are the keywords `cu_seq_lens_q` and `cu_seq_lens_k`."""

from typing import Any

import numpy as np
import torch

import splitfuse as sf
from splitfuse.transformers.keywords import Keywords
from splitfuse.transformers.patterns import Pattern
from splitfuse.transformers.ranges import Ranges
from splitfuse.transformers.tensors import by_token, of_one_type


def suffices_for(pattern: Pattern) -> bool:
    """Whether the bounds, with causality and a window, say all that the pattern does."""
    return pattern.is_plain and pattern.padding_mask is None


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


def as_ranges(query: torch.Tensor, key: torch.Tensor, kwargs: dict[str, Any]) -> Ranges:
    """The keys of each query's own sequence. The bounds count through all rows of the batch."""
    num_rows, _, q_len, _ = query.shape
    q_bounds, k_bounds = (_bounds(kwargs, side).long().numpy() for side in "qk")
    if len(q_bounds) != len(k_bounds):
        raise ValueError(
            f"cu_seq_lens_q has {len(q_bounds)} entries, but cu_seq_lens_k has {len(k_bounds)}"
        )
    sequence = np.searchsorted(q_bounds, np.arange(num_rows * q_len), "right").reshape(-1, q_len)
    edges = np.r_[0, k_bounds, num_rows * key.shape[2]]
    row_starts = np.arange(num_rows)[:, None] * key.shape[2]
    return Ranges(edges[sequence], edges[sequence + 1]).shifted(-row_starts)


def _bounds(kwargs: dict[str, Any], side: str) -> torch.Tensor:
    bounds = kwargs.get(f"cu_seq_lens_{side}")
    if not isinstance(bounds, torch.Tensor):
        raise TypeError(f"cu_seq_lens_{side} is {bounds!r}, but packed sequences need a tensor")
    return bounds
