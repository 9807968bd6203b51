"""Layers whose indexer chooses the keys that each query sees. The choice becomes a mask."""

from typing import Any

import torch

KEYWORDS = frozenset({"indices", "block_indices"})


def chosen_keys(
    module: Any, name: str, chosen: Any, shape: tuple[int, int, int, int], has_mask: bool
) -> torch.Tensor:
    """A bool mask that broadcasts to `shape`, which is [batch, heads, queries, keys].

    `chosen` is [batch, queries, count] or [batch, groups of heads, queries, count]. It holds the
    numbers of keys, or of blocks of keys. A number that is out of range chooses nothing.
    """
    num_requests, num_heads, q_len, kv_len = shape
    indexer = getattr(module, "indexer", None)
    block_size = getattr(indexer, "block_size", None) if name == "block_indices" else 1
    if isinstance(chosen, torch.Tensor) and chosen.ndim == 3:
        chosen = chosen[:, None]
    problem = None
    if not hasattr(module, "indexer") or block_size is None:
        problem = "the layer has no indexer that says what it means"
    elif not _fits(chosen, num_requests, num_heads, q_len):
        problem = "it is no tensor of integers with a list for each query"
    elif not has_mask:
        problem = "it comes without a mask that hides padding and later tokens"
    if problem is not None:
        raise ValueError(
            f"splitfuse does not take the keyword {name} of {type(module).__name__}: {problem}; "
            'use attn_implementation="eager"'
        )

    assert block_size is not None
    num_blocks = -(-kv_len // block_size)
    columns = chosen.long().where((chosen >= 0) & (chosen < num_blocks), num_blocks)
    seen = torch.zeros(*chosen.shape[:3], num_blocks + 1, dtype=torch.bool)
    seen.scatter_(-1, columns, True)
    if block_size > 1:
        seen = seen.repeat_interleave(block_size, -1)
    num_groups = chosen.shape[1]
    if 1 < num_groups < num_heads:
        seen = seen.repeat_interleave(num_heads // num_groups, 1)
    return seen[..., :kv_len]


def _fits(chosen: Any, num_requests: int, num_heads: int, q_len: int) -> bool:
    return (
        isinstance(chosen, torch.Tensor)
        and chosen.dtype in (torch.int32, torch.int64)
        and chosen.ndim == 4
        and (chosen.shape[0], chosen.shape[2]) == (num_requests, q_len)
        and num_heads % chosen.shape[1] == 0
    )
