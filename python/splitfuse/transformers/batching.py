"""Attention for `generate_batch`, in place on the pages of Transformers' own paged cache."""

import math
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers.utils import logging

import splitfuse as sf
from splitfuse.transformers import packed
from splitfuse.transformers.keywords import Keywords
from splitfuse.transformers.masks import StepMask
from splitfuse.transformers.tensors import by_token

_FULL, _RING = "FullAttentionCacheAllocator", "SlidingAttentionCacheAllocator"
_logger = logging.get_logger(f"transformers.{__name__}")


@dataclass
class _Step:
    read_index: list[torch.Tensor]  # The tensors are reused, but each step makes a new list.
    stored_layers: set[int] = field(default_factory=set)
    plans: dict[tuple[Any, ...], sf.Plan] = field(default_factory=dict)


_steps: WeakKeyDictionary[Any, _Step] = WeakKeyDictionary()


def reads_in_place(host_cache: Any, layer_idx: int) -> bool:
    """Whether we know how this layer's pages lie. Latent layers expand theirs before attending."""
    allocator = host_cache.layer_to_allocator[layer_idx]
    kind = type(allocator).__name__
    if kind in (_FULL, _RING) and hasattr(allocator, "_kv_token_views"):
        return True
    _logger.warning_once(f"splitfuse cannot read a {kind} in place, so its keys are gathered.")
    return False


def require_plain_layer(module: Any, mask: Any, keywords: Keywords, kwargs: dict[str, Any]) -> None:
    """Refuses what refers to keys by their place in a gathered history, which we never build."""
    name = "position_bias" if kwargs.get("position_bias") is not None else keywords.selection
    if name is not None:
        raise ValueError(f"splitfuse does not take the keyword {name} in generate_batch")
    is_stock = isinstance(mask, StepMask) and mask.is_untouched and mask.is_plain_in_each_sequence
    if mask is not None and not is_stock:
        raise ValueError(
            f"{type(module).__name__} has an attention mask of its own, which splitfuse cannot "
            "follow in generate_batch; use generate"
        )


def attend(
    layer_idx: int,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    keywords: Keywords,
    kwargs: dict[str, Any],
) -> torch.Tensor:
    """Stores the new K and V and attends, unless the host has gathered all the keys already."""
    host_cache = kwargs.get("cache")
    if host_cache is not None and not reads_in_place(host_cache, layer_idx):
        key, value = host_cache.update(key, value, layer_idx, kwargs)
        host_cache = None
    if host_cache is None:
        return packed.attend(query, key, value, keywords, kwargs)
    given_key, given_value = kwargs.get("splitfuse_new_kv", (key, value))
    if given_key is not key or given_value is not value:
        raise ValueError(
            "this model changes its keys or values after caching them, which splitfuse cannot "
            'follow in generate_batch; use generate, or attn_implementation="sdpa"'
        )

    allocator = host_cache.layer_to_allocator[layer_idx]
    is_ring = type(allocator).__name__ == _RING
    window = (allocator.sliding_window - 1, 0) if is_ring else keywords.window
    # A ring wraps round after `sliding_window` slots, which must be at the end of a page.
    page_size = math.gcd(allocator.tokens_per_page, allocator.sliding_window if is_ring else 0)
    cache = _wrap(allocator, layer_idx, page_size)
    q, k, v = by_token(query), by_token(key), by_token(value)

    step = _steps.get(host_cache)
    if step is None or step.read_index is not kwargs["read_index"]:
        step = _steps[host_cache] = _Step(kwargs["read_index"])
    if layer_idx in step.stored_layers:
        raise ValueError(
            f"layer {layer_idx} attends twice in a step but has one cache, which splitfuse cannot "
            "follow in generate_batch; use generate"
        )
    step.stored_layers.add(layer_idx)
    kind = (allocator.index, q.shape[1], keywords.causal, window)
    plan = step.plans.get(kind)
    if plan is None:
        batch = _batch(allocator, page_size, kwargs)
        plan = step.plans[kind] = sf.Plan(
            batch, cache, q.shape[1], causal=keywords.causal, window=window, separate_new_kv=is_ring
        )

    def store() -> None:
        slots = kwargs["write_index"][allocator.index]
        for pool, new in zip(allocator._kv_token_views[layer_idx], (k, v), strict=True):
            pool.index_copy_(0, slots, new)

    if is_ring:  # The new tokens take slots whose keys this step still needs.
        out = plan.run(q, cache, new_keys=k, new_values=v, **keywords.run)
        store()
    else:
        store()
        out = plan.run(q, cache, **keywords.run)
    return out[None]


def _wrap(allocator: Any, layer_idx: int, page_size: int) -> sf.KVCache:
    """Made for each call, since the host may release its memory between steps.

    All layers' K and V pages alternate in one pool, and the two views span it from this layer's
    first ones on. They overlap, so the cache can be read but not written.
    """
    keys, values = allocator._kv_token_views[layer_idx]
    _, shortest = allocator._kv_token_views[allocator.layer_indices[-1]]
    num_slots = len(shortest)  # One geometry, so that the layers can share a plan.
    shape = (-1, page_size, *keys.shape[1:])
    return sf.KVCache.wrap(keys[:num_slots].view(shape), values[:num_slots].view(shape), "NHD")


def _batch(allocator: Any, page_size: int, kwargs: dict[str, Any]) -> sf.Batch:
    bounds = kwargs["cu_seq_lens_k"][allocator.layer_type].long()
    slots = kwargs["read_index"][allocator.index]
    if len(slots) == 0:  # No request has a past, so its keys are the ones being written.
        slots = kwargs["write_index"][allocator.index]
    kv_lens = bounds.diff()
    last = len(slots) - 1  # Entries past a request's last page are never read.
    offsets = slots[bounds[:-1].clamp(max=last)] % page_size
    page_starts = torch.arange(0, int((kv_lens + offsets).max()), page_size) - offsets[:, None]
    page_table = slots[(bounds[:-1, None] + page_starts.clamp(min=0)).clamp(max=last)] // page_size
    return sf.Batch(kwargs["cu_seq_lens_q"].diff(), kv_lens, page_table, kv_offsets=offsets)
