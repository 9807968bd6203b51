"""Measures what each cache format costs one model: bytes, decode time and accuracy."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from splitfuse._formats import describe_pair
from splitfuse.transformers import PagedCache

from .cache_session import (
    DEFAULT_ROUNDS,
    STEPS_PER_TURN,
    CacheSession,
    bytes_per_token,
    differences,
)
from .format_report import REFERENCE, FormatReport, FormatResult

_POSITIONS = 256


class FormatSession(CacheSession):
    """`report` grows as formats finish, so an interrupted run keeps what it has measured."""

    def __init__(
        self, name: str, tokens: int | None, rounds: int | None, threads: int | None
    ) -> None:
        self._rounds = rounds or DEFAULT_ROUNDS
        super().__init__(name, tokens, self._rounds * (1 + STEPS_PER_TURN), threads)
        length = self._text.shape[1]
        self.report = FormatReport(name, length, min(_POSITIONS, length), *self._machine)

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
            result = FormatResult(name, bytes_per_token(cache), *differences(expected, found))
            self.report.results.append(result)
            filled.append((result, cache))
            progress(f"{name}: KL divergence {result.kl_divergence:.2e}")

        progress("timing decode steps")
        ids = self._text[:, -1:].expand(1, 1 + STEPS_PER_TURN)
        for _ in range(self._rounds):  # In turn, so that the machine's drift hits all alike.
            for result, cache in filled:
                result.decode_seconds.append(self._time_decode(cache, ids))
