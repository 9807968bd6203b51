"""What the machine can do at best, measured on the library's own threads."""

from __future__ import annotations

import functools
import itertools
import statistics

import numpy as np
from numpy.typing import NDArray

from splitfuse import _core

from .case import Case

MEMORY = "memory"

# Which way of reading is fastest differs between CPUs, and with their other load: sequences read
# side by side, bytes to prefetch ahead in each, and whether those go to the L1 cache.
_READ_METHODS = (
    *itertools.product((1, 2, 4, 8), (0, 2048, 16384), (False,)),
    *itertools.product((4, 16), (1024, 2048), (True,)),
)


def _peak(*, pairs: bool) -> float:
    """A probe takes milliseconds, so one stall would halve the ceiling and flatter us."""
    return statistics.median(_core.measure_peak(pairs=pairs) for _ in range(3))


class Ceilings:
    """Ceilings drift with the machine's other load, so each round measures them again."""

    def __init__(self, read_bytes: int, history: dict[str, list[float]]) -> None:
        self._read_bytes, self._history = read_bytes, history

    def limits(self, case: Case) -> dict[str, float]:
        """The least seconds that each ceiling allows now. A hot cache need not wait for memory."""
        # The narrowest type sets the promise, and only the widest one has room for 16-bit products.
        pairs = case.is_quantized or "bfloat16" in (case.dtype, case.cache_dtype)
        peaks = {"float32": _peak(pairs=False)}
        if pairs and (rate := _peak(pairs=True)):
            peaks["pairs"] = rate
        fastest = max(peaks, key=peaks.__getitem__)
        rates, limits = dict(peaks), {fastest: case.operations / peaks[fastest]}
        if case.cold:
            rates[MEMORY] = max(
                _core.measure_bandwidth(self._memory, *way) for way in _READ_METHODS
            )
            limits[MEMORY] = case.kv_bytes / rates[MEMORY]
        for name, measured in rates.items():
            self._history.setdefault(name, []).append(measured)
        return limits

    @functools.cached_property
    def _memory(self) -> NDArray[np.uint8]:
        return np.ones(self._read_bytes, np.uint8)  # Untouched zeros would all be one page.
