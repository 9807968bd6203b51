"""The places where Transformers has no hook. Every patch acts for our name alone."""

import copy
import sys
from functools import cache, wraps
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    PagedAttentionCache,
)

from splitfuse.transformers import support
from splitfuse.transformers.attention import NAME
from splitfuse.transformers.batching import reads_in_place


def watch_models() -> None:
    """Transformers takes any registered name for any model, even one that will never call it."""
    _prepare_on_selection()
    _report_after("post_init")
    _report_after("set_attn_implementation")


def _prepare_on_selection() -> None:
    stock = PreTrainedModel.get_correct_attn_implementation

    @wraps(stock)
    def select(self: Any, *args: Any, **kwargs: Any) -> str:
        name = stock(self, *args, **kwargs)
        if name == NAME:
            for file in {sys.modules.get(base.__module__) for base in type(self).__mro__} - {None}:
                support.explain_missing_classes(file)
                if indexer := getattr(file, "MiniMaxM3VLIndexer", None):
                    _keep_padding_of(indexer)
        return name

    PreTrainedModel.get_correct_attn_implementation = select


def _report_after(method: str) -> None:
    stock = getattr(PreTrainedModel, method)

    @wraps(stock)
    def report(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(self, *args, **kwargs)
        if self.config._attn_implementation == NAME:
            support.warn_if_unused(self)
        return result

    setattr(PreTrainedModel, method, report)


class _AsEager:
    """A configuration that names eager attention, and is otherwise the given one."""

    _attn_implementation = "eager"

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


@cache
def _keep_padding_of(indexer: Any) -> None:
    """MiniMax-M3 tells only eager attention and SDPA which keys of a chosen block are padding."""
    stock = indexer.forward

    @wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config._attn_implementation == NAME:
            self = copy.copy(self)
            self.config = _AsEager(self.config)
        return stock(self, *args, **kwargs)

    indexer.forward = forward


def enable_continuous_batching() -> None:
    if hasattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn"):
        _admit_our_name()
    _skip_gathering()


def _admit_our_name() -> None:
    """The manager refuses every attention function that is not built in."""
    stock = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @wraps(stock)
    def switch(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation == NAME:
            support.require_batchable(model)
        else:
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
