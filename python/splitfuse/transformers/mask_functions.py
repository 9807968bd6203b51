"""Recognises Transformers' mask functions, which are closures built from a few known parts."""

from collections.abc import Callable
from functools import reduce
from types import FunctionType
from typing import Any

import numpy as np
import torch
from transformers import masking_utils as stock

from splitfuse.transformers.ranges import Ranges

_FAR = 2**40  # Beyond every key.


def as_window(function: Any, size: int | None) -> tuple[bool, tuple[int, int] | None] | None:
    """The causality and the window of a mask function, if they are all there is to it."""
    if function is stock.causal_mask_function:
        return True, None
    if function is stock.bidirectional_mask_function:
        return False, None
    if size is not None:
        if _same(function, stock.sliding_window_causal_mask_function(size)):
            return True, (size - 1, 0)
        if _same(function, stock.sliding_window_bidirectional_mask_function(size)):
            return False, (size, size)
    return None


def without_packing(function: Any) -> Any:
    """What is left of a mask function once sequences may see each other."""
    if _maker(function) == "and_masks":
        parts = _captured(function)["mask_functions"]
        if len(parts) == 2 and _maker(parts[1]) == "packed_sequence_mask_function":
            function = parts[0]
            if _maker(function) == "remap_positions_for_packed_sequence":
                return _captured(function)["mask_function"]
    return function


def as_ranges(function: Any, queries: np.ndarray) -> Ranges | None:
    """The keys that the `queries`, [rows, count], see. None if unknown, or if there are gaps."""
    return _ranges(function, queries, None)


def _ranges(function: Any, queries: np.ndarray, sequences: np.ndarray | None) -> Ranges | None:
    """`sequences` labels the tokens, if the caller will hide those with another label."""
    far = np.full_like(queries, _FAR)
    if function is stock.causal_mask_function:
        return Ranges(-far, queries + 1)
    if function is stock.bidirectional_mask_function:
        return Ranges(-far, far)
    maker = _maker(function)
    if maker is None:
        return None
    captured = _captured(function)
    match maker:
        case "sliding_window_overlay":
            return Ranges(queries - int(captured["sliding_window"]) + 1, far)
        case "sliding_window_bidirectional_overlay":
            size = int(captured["sliding_window"])
            return Ranges(queries - size, queries + size + 1)
        case "chunked_overlay":
            size, padding = int(captured["chunk_size"]), _array(captured["left_padding"])[:, None]
            first = queries - (queries - padding) % size
            return Ranges(first, first + size)
        case "packed_sequence_mask_function":
            labels = _array(captured["packed_sequence_mask"])
            return _same_label(labels, np.ones_like(labels, bool), queries)
        case "blockwise_overlay":
            labels = _array(captured["block_sequence_ids"])
            return _same_label(labels, labels >= 0, queries)
        case "remap_positions_for_packed_sequence":
            return _remapped(captured, queries, sequences)
        case "and_masks":
            for part in captured["mask_functions"]:
                if _maker(part) == "packed_sequence_mask_function":
                    sequences = _array(_captured(part)["packed_sequence_mask"])
            return _combined(Ranges.intersection, captured["mask_functions"], queries, sequences)
        case _:
            return _combined(Ranges.union, captured["mask_functions"], queries, sequences)


def _combined(
    combine: Callable[[Ranges, Ranges], Ranges | None],
    functions: tuple[Any, ...],
    queries: np.ndarray,
    sequences: np.ndarray | None,
) -> Ranges | None:
    parts = [_ranges(function, queries, sequences) for function in functions]
    return reduce(lambda a, b: a and b and combine(a, b), parts) if parts else None


def _same_label(labels: np.ndarray, counts: np.ndarray, queries: np.ndarray) -> Ranges | None:
    """The tokens with each query's label, or none where it does not count."""
    if len(labels) != len(queries) or queries.max() >= labels.shape[1]:
        return None
    first, end = np.empty_like(queries), np.empty_like(queries)
    for row, (label, count, query) in enumerate(zip(labels, counts, queries, strict=True)):
        starts = np.flatnonzero(np.r_[True, label[1:] != label[:-1]])
        runs = label[starts][count[starts]]
        if len(np.unique(runs)) < len(runs):
            return None
        run = np.searchsorted(starts, query, "right")
        first[row] = starts[run - 1]
        end[row] = np.where(count[query], np.r_[starts, len(label)][run], first[row])
    return Ranges(first, end)


def _remapped(
    captured: dict[str, Any], queries: np.ndarray, sequences: np.ndarray | None
) -> Ranges | None:
    """A function of position ids, which within one sequence are the tokens' numbers, shifted."""
    ids = _array(captured["position_ids"])
    if sequences is None or sequences.shape != ids.shape or len(ids) != len(queries):
        return None
    if queries.max() >= ids.shape[1] or ((np.diff(ids) != 1) & (np.diff(sequences) == 0)).any():
        return None
    positions = np.take_along_axis(ids, queries, 1).astype(np.int64)
    ranges = _ranges(captured["mask_function"], positions, None) if ids.min() >= 0 else None
    return ranges and ranges.shifted(queries - positions)


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


# The code of each closure that we know, and the name of the function that makes it.
_MAKERS = {
    getattr(stock, name)(*[None] * num_arguments).__code__: name
    for name, num_arguments in {
        "and_masks": 0,
        "or_masks": 0,
        "sliding_window_overlay": 1,
        "sliding_window_bidirectional_overlay": 1,
        "chunked_overlay": 2,
        "blockwise_overlay": 1,
        "packed_sequence_mask_function": 1,
        "remap_positions_for_packed_sequence": 2,
    }.items()
    if hasattr(stock, name)
}


def _maker(function: Any) -> str | None:
    return _MAKERS.get(function.__code__) if isinstance(function, FunctionType) else None


def _same(a: Any, b: Any) -> bool:
    """Whether two closures have the same code over the same functions and integers."""
    if isinstance(a, FunctionType) and isinstance(b, FunctionType):
        return a.__code__ is b.__code__ and _same(
            tuple(_captured(a).values()), tuple(_captured(b).values())
        )
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, int) and isinstance(b, int) and a == b


def _captured(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}
