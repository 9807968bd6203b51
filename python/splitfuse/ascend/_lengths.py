"""The operators' three kinds of length list, and the usual ways to confuse them."""

import reprlib
from itertools import accumulate, pairwise
from operator import index
from typing import Any

from splitfuse.ascend._operator import Integers

_brief = reprlib.repr


def integers(name: str, values: Integers | None) -> list[int]:
    """A list, tensor or NumPy array of counts, as a list."""
    if values is None:
        raise ValueError(f"{name} is required")
    items: Any = values.tolist() if hasattr(values, "tolist") else values
    try:
        counts = [index(item) for item in items]
    except TypeError:
        raise TypeError(f"{name} is {_brief(items)}, but must be a flat list of integers") from None
    if counts and min(counts) < 0:
        raise ValueError(f"{name} holds {min(counts)}, but must not be negative")
    return counts


def from_ends(name: str, ends: list[int], tensor: str, num_rows: int | None) -> list[int]:
    """Lengths from cumulative ends, the last of which must be `num_rows` if that is given."""
    lengths = [end - start for start, end in pairwise([0, *ends])]
    total = ends[-1] if ends else 0
    decreases = any(length < 0 for length in lengths)
    if decreases or (num_rows != total and num_rows == sum(ends)):
        raise ValueError(
            f"{name} is {_brief(ends)}, which looks like per-request lengths, but must be "
            f"cumulative ends, here {_brief(list(accumulate(ends)))}"
        )
    if num_rows is not None and num_rows != total:
        remedy = f": cut the padding off with {tensor}[:{total}]" if num_rows > total else ""
        raise ValueError(
            f"{tensor} has {num_rows} tokens, but the last end in {name} is {total}{remedy}"
        )
    return lengths


def per_request(name: str, values: Integers | None, tensor: str, num_rows: int) -> list[int]:
    """Lengths of requests that lie end to end in `num_rows` rows, perhaps followed by padding."""
    lengths = integers(name, values)
    if sum(lengths) > num_rows:
        raise ValueError(
            f"{name} adds up to {sum(lengths)}, but {tensor} has {num_rows} tokens"
            + cumulative_hint(lengths)
        )
    return lengths


def batched(name: str, values: Integers | None, num_requests: int) -> list[int]:
    """Lengths in a batched layout: one serves all requests, and spare ones are dropped."""
    lengths = integers(name, values)
    if len(lengths) == 1:
        return lengths * num_requests
    if len(lengths) < num_requests:
        raise ValueError(
            f"{name} has {len(lengths)} entries, but must have 1, or one for each of the "
            f"{num_requests} requests"
        )
    return lengths[:num_requests]


def require_at_most(name: str, lengths: list[int], most: int, room: str) -> None:
    if lengths and max(lengths) > most:
        raise ValueError(
            f"{name} holds {max(lengths)}, but {room} has room for {most} tokens per request"
            + cumulative_hint(lengths)
        )


def require_same_count(name: str, lengths: list[int], other_name: str, other: list[int]) -> None:
    if len(lengths) != len(other):
        longer = max(lengths, other, key=len)
        leading_zero = abs(len(lengths) - len(other)) == 1 and longer[0] == 0
        raise ValueError(
            f"{name} has {len(lengths)} entries and {other_name} has {len(other)}, but each must "
            f"have one per request{', with no leading 0' if leading_zero else ''}"
        )


def cumulative_hint(lengths: list[int]) -> str:
    if len(lengths) > 1 and lengths == sorted(lengths):
        return f": {_brief(lengths)} looks cumulative, but must be per-request lengths"
    return ""
