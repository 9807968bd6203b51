"""Measures what each approximation gains one model in speed, and costs it in accuracy."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import splitfuse as sf
from splitfuse.transformers import PagedCache
from splitfuse.transformers.cache_layers import PagedLayer, PagedWindowLayer
from splitfuse.transformers.storage import SKIP_MASS

from .approximation_report import CHUNK, ApproximationReport, ApproximationResult
from .cache_session import (
    DEFAULT_ROUNDS,
    STEPS_PER_TURN,
    CacheSession,
    bytes_per_token,
    differences,
)
from .format_report import REFERENCE

_POSITIONS = 64


class _Setting(NamedTuple):
    name: str
    skip_mass: float = 0.0
    products: str = "exact"
    dtype: str = REFERENCE

    @property
    def prefill(self) -> tuple[str, str]:
        """Settings that agree in this share a prefill, which skips nothing."""
        return self.products, self.dtype


_SETTINGS = (
    _Setting("exact"),
    *(_Setting(f"skip {mass:g}", mass) for mass in (0.005, SKIP_MASS, 0.05, 0.1)),
    _Setting("int8 products", products="int8"),
    _Setting("both", SKIP_MASS, "int8"),
    _Setting("both, int8 cache", SKIP_MASS, "int8", "int8"),
)


class ApproximationSession(CacheSession):
    """`report` grows as settings finish, so an interrupted run keeps what it has measured."""

    def __init__(
        self, name: str, tokens: int | None, rounds: int | None, threads: int | None
    ) -> None:
        super().__init__(name, tokens, CHUNK - _POSITIONS, threads)
        if (length := self._text.shape[1]) < CHUNK:
            raise ValueError(f"the text has {length} tokens, but this needs at least {CHUNK}")
        self._rounds = rounds or DEFAULT_ROUNDS
        self._prompt, self._answer = self._text.split([length - _POSITIONS, _POSITIONS], dim=1)
        self._caches: dict[tuple[str, str], PagedCache] = {}
        self.report = ApproximationReport(name, length, _POSITIONS, *self._machine)

    @torch.inference_mode()
    def run(self, progress: Callable[[str], None]) -> None:
        self._measure_accuracy(progress)
        progress("timing")
        for _ in range(self._rounds):  # In turn, so that the machine's drift hits all alike.
            self._time_round()

    def _measure_accuracy(self, progress: Callable[[str], None]) -> None:
        expected = None
        for setting in _SETTINGS:
            with self._after_prompt(setting) as cache:
                size = bytes_per_token(cache)
                sf.reset_stats()
                steps = [self._logits(token, cache) for token in self._answer.split(1, dim=1)]
            found = torch.cat(steps).log_softmax(-1)
            expected = found if expected is None else expected
            result = ApproximationResult(setting.name, size, *differences(expected, found))
            result.bytes_read = _bytes_read() // _POSITIONS
            self.report.results.append(result)
            progress(f"{setting.name}: KL divergence {result.kl_divergence:.2e}")

    def _time_round(self) -> None:
        prefills: dict[tuple[str, str], float] = {}
        for setting, result in zip(_SETTINGS, self.report.results, strict=True):
            if setting.prefill not in prefills:
                with self._after_prompt(setting) as cache:
                    prefills[setting.prefill] = self._time_prefill(cache, self._text[:, -CHUNK:])
            with self._after_prompt(setting) as cache:
                seconds = self._time_decode(cache, self._answer[:, : 1 + STEPS_PER_TURN])
            result.prefill_seconds.append(prefills[setting.prefill])
            result.decode_seconds.append(seconds)

    def _time_prefill(self, cache: PagedCache, ids: Tensor) -> float:
        start = time.perf_counter()
        self._logits(ids, cache)
        return time.perf_counter() - start

    @contextmanager
    def _after_prompt(self, setting: _Setting) -> Iterator[PagedCache]:
        """A cache that holds the prompt. What is added to it is forgotten afterwards."""
        cache = self._caches.get(setting.prefill)
        if cache is None:
            cache = PagedCache(self._model.config, setting.dtype, approximate=True)
            _configure(cache, products=setting.products)
            self._logits(self._prompt, cache)
            self._caches[setting.prefill] = cache
        _configure(cache, skip_mass=setting.skip_mass)
        if all(type(layer) in (PagedLayer, PagedWindowLayer) for layer in cache.layers):
            yield cache
            cache.crop(self._prompt.shape[1] - cache.get_seq_length())
        else:  # A recurrent state cannot go back.
            yield copy.deepcopy(cache)


def _configure(cache: PagedCache, **changes: Any) -> None:
    for layer in cache.layers:
        if isinstance(layer, PagedLayer):
            layer.storage = replace(layer.storage, **changes)


def _bytes_read() -> int:
    return sum(each["bytes_read"] for each in sf.stats().values())
