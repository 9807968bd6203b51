"""Runs one model on several caches: what `bench formats` and `bench approximations` share."""

from __future__ import annotations

import time
from typing import Any

import torch
from torch import Tensor

import splitfuse as sf
from splitfuse import _models as models
from splitfuse._cpu import cpu_name
from splitfuse.transformers import PagedCache
from splitfuse.transformers.attention import NAME
from splitfuse.transformers.cache import CACHE_KEYWORD
from splitfuse.transformers.cache_layers import PagedLayer

from .models import reference_text

DEFAULT_ROUNDS = 7
#: A turn's timed decode steps, which follow one that warms up.
STEPS_PER_TURN = 4
_DEFAULT_TOKENS = 8000


class CacheSession:
    """A model with float32 weights, and a text that leaves `room` in its context."""

    def __init__(self, name: str, tokens: int | None, room: int, threads: int | None) -> None:
        threads = threads or sf.num_threads()
        sf.set_num_threads(threads)
        torch.set_num_threads(threads)
        self._model, tokenizer = models.load(name, "float32")
        self._model.set_attn_implementation(NAME)
        if self._model.config._attn_implementation != NAME:
            raise ValueError(f"{type(self._model).__name__} cannot take another attention function")
        length = tokens or max(1, min(_DEFAULT_TOKENS, models.context_length(self._model) - room))
        self._text = reference_text(self._model, tokenizer, length, room)
        self._machine = cpu_name(), sf.isa(), threads

    def _logits(self, ids: Tensor, cache: PagedCache, count: int = 1) -> Tensor:
        """Float64 [count, vocabulary], of the last tokens."""
        given: dict[str, Any] = {CACHE_KEYWORD: cache, "use_cache": True, "logits_to_keep": count}
        return self._model(ids, **given).logits[0, -count:].double()

    def _time_decode(self, cache: PagedCache, ids: Tensor) -> float:
        """The seconds of one step. The first of `ids` [1, tokens] is not timed."""
        first, *others = ids.split(1, dim=1)
        self._logits(first, cache)
        start = time.perf_counter()
        for token in others:
            self._logits(token, cache)
        return (time.perf_counter() - start) / len(others)


def differences(expected: Tensor, found: Tensor) -> tuple[float, float]:
    """From log-probabilities: the mean KL divergence, and how often the likeliest token stays."""
    terms = torch.where(expected.isneginf(), 0, expected.exp() * (expected - found))
    agrees = expected.argmax(-1) == found.argmax(-1)
    return terms.sum(-1).mean().item(), agrees.double().mean().item()


def bytes_per_token(cache: PagedCache) -> int:
    caches = [
        layer.pages.cache for layer in cache.layers if isinstance(layer, PagedLayer) and layer.pages
    ]
    if not caches:
        raise ValueError("this model keeps no keys and values in the cache that it is given")
    return sum(each.num_bytes // (each.num_pages * each.page_size) for each in caches)
