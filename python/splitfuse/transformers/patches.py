"""The places where Transformers has no hook. Every patch acts for our name alone."""

import copy
import sys
from functools import cache, partial, wraps
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    PagedAttentionCache,
)

from splitfuse.transformers import indexer, sources, support
from splitfuse.transformers.attention import NAME
from splitfuse.transformers.batching import reads_in_place
from splitfuse.transformers.selection import ChoiceMask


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
                _prepare_indexers(file)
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
def _prepare_indexers(file: Any) -> None:
    if hasattr(file, "build_attention_mask_from_topk"):
        _defer_masks_of_choices(file)
    for title, layer in vars(file).items():
        if title == "MiniMaxM3VLIndexer":
            _keep_padding_of(layer)
        elif title.endswith("Indexer") and isinstance(layer, type) and _rectifies(layer):
            _watch(layer)


def _defer_masks_of_choices(file: Any) -> None:
    """The model would spell out its choice as a mask of queries times keys."""
    stock = file.build_attention_mask_from_topk

    @wraps(stock)
    def build(
        config: Any, topk_indices: Any, query_states: Any, kv_length: int, *args: Any, **kwargs: Any
    ) -> Any:
        dense = partial(stock, config, topk_indices, query_states, kv_length, *args, **kwargs)
        if config._attn_implementation != NAME or args or kwargs:
            return dense()
        return ChoiceMask.create(topk_indices, query_states.dtype, kv_length, dense)

    file.build_attention_mask_from_topk = build


def _rectifies(layer: type) -> bool:
    return any("relu" in code.co_names for code in sources.methods(layer))


@cache
def _watch(layer: Any) -> None:
    """The indexer would store a score for each query, head and key."""
    stock = layer.forward

    @wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(getattr(self, "config", None), "_attn_implementation", None) != NAME:
            return stock(self, *args, **kwargs)
        return indexer.run_watched(stock, self, *args, **kwargs)

    layer.forward = forward


@cache
def _keep_padding_of(layer: Any) -> None:
    """MiniMax-M3 tells only eager attention and SDPA which keys of a chosen block are padding."""
    stock = layer.forward

    @wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config._attn_implementation == NAME:
            self = copy.copy(self)
            self.config = _AsEager(self.config)
        return stock(self, *args, **kwargs)

    layer.forward = forward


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
