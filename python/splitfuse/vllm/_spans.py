"""Spans of tokens that see each other, such as an image's, without a mask.

A request is cut at the edges of its spans, and each part becomes a request of its own on the same
blocks. A span is then a request that is not causal, and whose keys end where the span does.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

import splitfuse as sf
from splitfuse.vllm._log import refuse
from splitfuse.vllm._plans import Band, Causal

# For each request, the first and the last position of each span.
Ranges = dict[int, list[tuple[int, int]]]


class _Request(NamedTuple):
    new_tokens: range
    causal: bool
    spans: list[range]  # Those with a new token, in order.


class _Part(NamedTuple):
    q_len: int
    q_start: int
    kv_len: int
    causal: bool


class Spans:
    """The spans among one step's new tokens."""

    def __init__(
        self, requests: list[_Request], table: torch.Tensor, shard: sf.Shard | None
    ) -> None:
        self._requests, self._table, self._shard = requests, table, shard
        self._cuts: dict[tuple[Band, bool], tuple[sf.Batch, Causal, Band]] = {}

    def cut(self, window: Band, within_window: bool) -> tuple[sf.Batch, Causal, Band]:
        """What to plan, in place of the step's own batch, for the layers with this window.

        With `within_window`, the window also hides the early keys of a query's own span.
        """
        if (window, within_window) not in self._cuts:
            reach = None if window is None else window[0]
            cuts = [list(_parts(request, reach, within_window)) for request in self._requests]
            rows = [row for row, parts in enumerate(cuts) for _ in parts]
            q_lens, q_starts, kv_lens, causal = map(
                list, zip(*(part for parts in cuts for part in parts), strict=True)
            )
            batch = sf.Batch(
                q_lens, kv_lens, self._table[rows], q_starts=q_starts, shard=self._shard
            )
            # To the right, a query sees all of its span, however narrow the window.
            band = None if reach is None else (reach, None)
            self._cuts[window, within_window] = batch, causal, band
        return self._cuts[window, within_window]

    def longest(self) -> int:
        return max(len(span) for request in self._requests for span in request.spans)


def find_spans(
    ranges: Ranges,
    q_lens: torch.Tensor,
    kv_lens: torch.Tensor,
    causal: bool | torch.Tensor,
    table: torch.Tensor,
    shard: sf.Shard | None,
) -> Spans | None:
    """None if no new token lies in a span, as in every decode step."""
    flags = causal.tolist() if isinstance(causal, torch.Tensor) else [causal] * len(q_lens)
    requests = []
    for row, (q_len, kv_len) in enumerate(zip(q_lens.tolist(), kv_lens.tolist(), strict=True)):
        new_tokens = range(kv_len - q_len, kv_len)
        spans = [range(first, last + 1) for first, last in sorted(ranges.get(row, ()))]
        spans = [span for span in spans if len(span) > 1 and _overlap(span, new_tokens)]
        _check_spans(spans, kv_len)
        requests.append(_Request(new_tokens, bool(flags[row]), spans))
    return Spans(requests, table, shard) if any(request.spans for request in requests) else None


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _check_spans(spans: list[range], kv_len: int) -> None:
    for index, span in enumerate(spans):
        what = f"the span of tokens {span.start} to {span.stop - 1}, which see each other"
        if span.stop > kv_len:
            refuse(what, f"vLLM's scheduler ends this step after token {kv_len - 1}")
        if index and _overlap(spans[index - 1], span):
            refuse(what, "it overlaps another span")


def _parts(request: _Request, reach: int | None, within_window: bool) -> Iterator[_Part]:
    done, kv_len = request.new_tokens.start, request.new_tokens.stop
    for span in request.spans:
        rows = _overlap(span, request.new_tokens)
        yield from _rows(range(done, rows.start), request, reach)
        yield from _rows(rows, request, reach, span, within_window)
        done = rows.stop
    yield from _rows(range(done, kv_len), request, reach)


def _rows(
    rows: range,
    request: _Request,
    reach: int | None,
    span: range | None = None,
    within_window: bool = True,
) -> Iterator[_Part]:
    """The parts for rows that all lie in `span`, or all in none."""
    if not rows:
        return
    if request.causal and span is None:
        yield _Part(len(rows), rows.start, rows.stop, True)
        return

    def start(row: int) -> int:
        """A row that must see further back than its window is given an earlier position."""
        if span is None or reach is None or within_window:
            return row
        return min(row, span.start + reach)

    def end(row: int) -> int:
        ahead = 0 if request.causal else request.new_tokens.stop if reach is None else reach
        return min(max(row + 1 + ahead, span.stop if span else 0), request.new_tokens.stop)

    if start(rows[-1]) == rows[-1] and end(rows[0]) == end(rows[-1]):
        yield _Part(len(rows), rows.start, end(rows.start), False)
    else:  # The plan's band cannot say what these rows see, so each goes alone.
        yield from (_Part(1, start(row), end(row), False) for row in rows)
