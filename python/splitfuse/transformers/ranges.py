"""Masks in which each query sees one unbroken range of keys, and the requests that say the same.

Packed sequences, chunks and image spans are of this kind, so none of them needs a square mask.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Ranges(NamedTuple):
    """Each query sees the keys from `first` up to, but not including, `end`: [rows, queries]."""

    first: np.ndarray
    end: np.ndarray

    def intersection(self, other: "Ranges") -> "Ranges":
        return Ranges(np.maximum(self.first, other.first), np.minimum(self.end, other.end))

    def union(self, other: "Ranges") -> "Ranges | None":
        """None if that leaves a gap."""
        ours, theirs = self._or_else(other), other._or_else(self)
        common = ours.intersection(theirs)
        if ((common.first > common.end) & (ours.first < ours.end)).any():
            return None
        return Ranges(np.minimum(ours.first, theirs.first), np.maximum(ours.end, theirs.end))

    def shifted(self, offset: np.ndarray | int) -> "Ranges":
        return Ranges(self.first + offset, self.end + offset)

    def _or_else(self, other: "Ranges") -> "Ranges":
        is_empty = self.first >= self.end
        return Ranges(*(np.where(is_empty, b, a) for a, b in zip(self, other, strict=True)))


@dataclass(frozen=True)
class Requests:
    """Runs of neighbouring queries, each of which is a request over a part of its row's keys."""

    rows: np.ndarray
    q_lens: np.ndarray
    q_starts: np.ndarray  # Counted from the request's first key.
    kv_starts: np.ndarray
    kv_lens: np.ndarray
    causal: np.ndarray
    window: tuple[int, int]


def as_requests(ranges: Ranges, q_start: int) -> Requests:
    """Queries form one request for as long as one window, and causality, explain their ranges."""
    q_len = ranges.first.shape[1]
    position = np.broadcast_to(q_start + np.arange(q_len), ranges.first.shape)
    sees = ranges.first < ranges.end
    first, end = ranges.first * sees, ranges.end * sees
    left = int((position - first).max(initial=0, where=sees))
    right = int((end - 1 - position).max(initial=0, where=sees))
    causal = end <= position + 1
    reach = position + 1 + np.where(causal, 0, right)

    this, following = np.s_[:, :-1], np.s_[:, 1:]
    continues = (
        sees[this]
        & sees[following]
        & (causal[this] == causal[following])
        & (first[following] == np.maximum(first[this], position[following] - left))
        & (end[this] == np.minimum(end[following], reach[this]))
    ) | ~(sees[this] | sees[following])
    heads = np.flatnonzero(~np.pad(continues, ((0, 0), (1, 0))))
    q_lens = np.diff(heads, append=first.size)
    kv_starts = first.flat[heads]
    return Requests(
        rows=heads // q_len,
        q_lens=q_lens,
        q_starts=position.flat[heads] - kv_starts,
        kv_starts=kv_starts,
        kv_lens=end.flat[heads + q_lens - 1] - kv_starts,
        causal=causal.flat[heads],
        window=(left, right),
    )
