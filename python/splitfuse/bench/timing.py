"""Times calls on a noisy machine: briefly, repeatedly, and in turn."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .contender import Call
from .results import Timing

# Beside a call this long, waking threads and filling the CPU's caches count for nothing.
_LONG_CALL_SECONDS = 0.2
_WAKE_UP_BELOW_SECONDS = 0.03


@dataclass(frozen=True)
class Method:
    #: Exactly this many rounds. By default `min_rounds`, and up to `max_rounds` while they fit
    #: into `budget_seconds`.
    rounds: int | None = None
    min_rounds: int = 3
    max_rounds: int = 15
    budget_seconds: float = 2.5
    #: A contender's turn lasts at least this long.
    turn_seconds: float = 0.02
    #: Decode rotates through this many bytes of keys and values, to outrun the CPU's caches.
    rotation_bytes: int = 256 << 20


class Entrant:
    """A contender's calls, with their times so far. `check` turns a result into its error."""

    def __init__(
        self, calls: Sequence[Call], check: Callable[[Any], float] | None = None, form: str = ""
    ) -> None:
        self.timing = Timing([], form)
        self._calls, self._check = calls, check
        self._estimate: float | None = None

    def take_turn(self, turn_seconds: float) -> None:
        """Adds one time. The first turn also warms up and checks the answer."""
        if self._estimate is None:
            self._estimate = self._first_call()
            if self._estimate > _LONG_CALL_SECONDS:
                self.timing.seconds.append(self._estimate)
                return
        elif self._estimate < _WAKE_UP_BELOW_SECONDS:
            self._calls[-1]()
        # Whole rotations only, so that no copy is read again before all the others.
        calls = list(self._calls) * max(
            1, math.ceil(turn_seconds / (self._estimate * len(self._calls)))
        )
        start = time.perf_counter()
        for call in calls:
            call()
        self._estimate = (time.perf_counter() - start) / len(calls)
        self.timing.seconds.append(self._estimate)

    def _first_call(self) -> float:
        start = time.perf_counter()
        returned = self._calls[-1]()
        seconds = time.perf_counter() - start
        if self._check is not None:
            self.timing.error = self._check(returned)
        return seconds
