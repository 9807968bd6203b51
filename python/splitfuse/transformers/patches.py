"""The two places where `generate_batch` has no hook. Both patches act for our name alone."""

from functools import wraps
from typing import Any

import torch
from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    PagedAttentionCache,
)

from splitfuse.transformers.attention import NAME
from splitfuse.transformers.batching import reads_in_place


def enable_continuous_batching() -> None:
    if hasattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn"):
        _admit_our_name()
    _skip_gathering()


def _admit_our_name() -> None:
    """The manager refuses every attention function that is not built in."""
    stock = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @wraps(stock)
    def switch(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != NAME:
            stock(self, model, *args, **kwargs)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch


def _skip_gathering() -> None:
    """`update` copies out every request's history. Ours hands the cache to the attention function.

    `kwargs` is the dict of that function's keywords. Transformers 5.19 hands the cache over itself.
    """
    stock = PagedAttentionCache.update

    @wraps(stock)
    @torch.compiler.disable
    def update(
        self: Any, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **options: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        kwargs: Any = options.get("kwargs", args[0] if args else None)
        is_ours = self.config._attn_implementation == NAME and isinstance(kwargs, dict)
        if not (is_ours and reads_in_place(self, layer_idx)):
            return stock(self, key_states, value_states, layer_idx, *args, **options)
        kwargs.update(cache=self, splitfuse_new_kv=(key_states, value_states))
        return key_states, value_states

    PagedAttentionCache.update = update
