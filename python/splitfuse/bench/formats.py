"""Measures what each cache format costs one model: bytes, decode time and accuracy."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import splitfuse as sf
from splitfuse import _models as models
from splitfuse._cpu import cpu_name
from splitfuse._formats import describe_pair
from splitfuse.transformers import PagedCache
from splitfuse.transformers.attention import NAME
from splitfuse.transformers.cache import CACHE_KEYWORD
from splitfuse.transformers.cache_layers import PagedLayer

from .format_report import REFERENCE, FormatReport, FormatResult
from .models import reference_text

_DEFAULT_TOKENS = 8000
_POSITIONS = 256
_DEFAULT_ROUNDS = 7
_STEPS_PER_TURN = 4


class FormatSession:
    """`report` grows as formats finish, so an interrupted run keeps what it has measured."""

    def __init__(
        self, name: str, tokens: int | None, rounds: int | None, threads: int | None
    ) -> None:
        threads = threads or sf.num_threads()
        sf.set_num_threads(threads)
        torch.set_num_threads(threads)
        self._model, tokenizer = models.load(name, "float32")
        self._model.set_attn_implementation(NAME)
        if self._model.config._attn_implementation != NAME:
            raise ValueError(f"{type(self._model).__name__} cannot take another attention function")
        self._rounds = rounds or _DEFAULT_ROUNDS
        room = self._rounds * (1 + _STEPS_PER_TURN)
        length = tokens or max(1, min(_DEFAULT_TOKENS, models.context_length(self._model) - room))
        self._text = reference_text(self._model, tokenizer, length, room)
        positions = min(_POSITIONS, length)
        self.report = FormatReport(name, length, positions, cpu_name(), sf.isa(), threads)

    @torch.inference_mode()
    def run(self, pairs: Sequence[tuple[str, str]], progress: Callable[[str], None]) -> None:
        """`pairs` are the formats of keys and values. The reference comes first in any case."""
        filled: list[tuple[FormatResult, PagedCache]] = []
        expected = None
        for dtype, value_dtype in dict.fromkeys([(REFERENCE, REFERENCE), *pairs]):
            name = describe_pair(dtype, value_dtype)
            cache = PagedCache(self._model.config, dtype, value_dtype=value_dtype)
            try:
                found = self._logits(self._text, cache, self.report.positions).log_softmax(-1)
            except ValueError as error:  # Some formats do not take every head size.
                if expected is None:
                    raise
                self.report.skipped[name] = str(error)
                continue
            expected = found if expected is None else expected
            result = FormatResult(name, _bytes_per_token(cache), *_differences(expected, found))
            self.report.results.append(result)
            filled.append((result, cache))
            progress(f"{name}: KL divergence {result.kl_divergence:.2e}")

        progress("timing decode steps")
        for _ in range(self._rounds):  # In turn, so that the machine's drift hits all alike.
            for result, cache in filled:
                result.decode_seconds.append(self._time_decode(cache))

    def _logits(self, ids: Tensor, cache: PagedCache, count: int) -> Tensor:
        """Float64 [count, vocabulary], of the last tokens."""
        given: dict[str, Any] = {CACHE_KEYWORD: cache, "use_cache": True, "logits_to_keep": count}
        return self._model(ids, **given).logits[0, -count:].double()

    def _time_decode(self, cache: PagedCache) -> float:
        token = self._text[:, -1:]
        self._logits(token, cache, 1)
        start = time.perf_counter()
        for _ in range(_STEPS_PER_TURN):
            self._logits(token, cache, 1)
        return (time.perf_counter() - start) / _STEPS_PER_TURN


def _differences(expected: Tensor, found: Tensor) -> tuple[float, float]:
    """From log-probabilities: the mean KL divergence, and how often the likeliest token stays."""
    terms = torch.where(expected.isneginf(), 0, expected.exp() * (expected - found))
    agrees = expected.argmax(-1) == found.argmax(-1)
    return terms.sum(-1).mean().item(), agrees.double().mean().item()


def _bytes_per_token(cache: PagedCache) -> int:
    caches = [
        layer.pages.cache for layer in cache.layers if isinstance(layer, PagedLayer) and layer.pages
    ]
    if not caches:
        raise ValueError("this model keeps no keys and values in the cache that it is given")
    return sum(each.num_bytes // (each.num_pages * each.page_size) for each in caches)
