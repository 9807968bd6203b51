"""`torch.topk` of an indexer's scores, from `sf.select_keys` and without the scores of all keys."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

import splitfuse as sf
from splitfuse.transformers.patterns import Pattern
from splitfuse.transformers.ranges import Ranges, as_requests
from splitfuse.transformers.tensors import by_token, rows

# From this many queries on, bfloat16 products repay the pass that narrows the keys.
_MANY_QUERIES = 16
_TIED_ROWS_AT_ONCE = 16


@dataclass(frozen=True)
class Scores:
    """The sum over heads of weights * relu(scale * q.k), all in float32."""

    q: Tensor  # [batch, queries, heads, dim]
    k: Tensor  # [batch, 1, keys, dim]
    weights: Tensor  # [batch, queries, heads]
    scale: float
    seen: Ranges | None = None
    hidden: float = -math.inf  # The score of the other keys.


def ranges_of(pattern: Pattern) -> Ranges | None:
    """None unless each query sees one range of keys."""
    split = pattern.within(_all_keys(pattern.num_requests, pattern.q_len, pattern.kv_len)).split
    if split is None:
        return None
    request = np.repeat(np.arange(len(split.q_lens)), split.q_lens)
    index = np.arange(len(request)) - (split.q_lens.cumsum() - split.q_lens)[request]
    position, (left, right) = split.q_starts[request] + index, split.window
    reach = position + 1 + np.where(split.causal[request], 0, right)
    sides = np.maximum(position - left, 0), np.minimum(reach, split.kv_lens[request])
    return Ranges(*((side + split.kv_starts[request]).reshape(-1, pattern.q_len) for side in sides))


def best_keys(scores: Scores, count: int) -> tuple[Tensor, Tensor]:
    """Scores and keys, best first. Where too few keys are seen, the best one's number repeats."""
    num_requests, q_len = scores.q.shape[:2]
    seen = _all_keys(num_requests, q_len, scores.k.shape[2])
    seen = seen.intersection(scores.seen or seen)
    values, keys = _select(scores, seen, count + 1)
    is_tied = (values[..., -2] == values[..., -1]) & (values[..., -1] > -math.inf)
    values, keys = values[..., :count].contiguous(), keys[..., :count].contiguous()

    # Few heads often give a score of exactly 0, and torch has its own way to choose among equals.
    for row in is_tied.any(1).nonzero()[:, 0].tolist():
        for queries in is_tied[row].nonzero()[:, 0].split(_TIED_ROWS_AT_ONCE):
            values[row, queries], keys[row, queries] = _dense(scores, seen, row, queries).topk(
                count
            )

    is_seen = values != -math.inf
    return values.where(is_seen, scores.hidden), keys.where(is_seen, keys[..., :1].clamp_min(0))


def _all_keys(num_requests: int, q_len: int, kv_len: int) -> Ranges:
    return Ranges(*(np.full((num_requests, q_len), edge) for edge in (0, kv_len)))


def _select(scores: Scores, seen: Ranges, count: int) -> tuple[Tensor, Tensor]:
    q, k = by_token(scores.q.transpose(1, 2)), rows(scores.k)
    num_requests, q_len = scores.q.shape[:2]
    if q_len >= _MANY_QUERIES and all(torch.equal(x, x.bfloat16().float()) for x in (q, k)):
        q, k = q.bfloat16(), k.bfloat16()  # The model has widened them.
    split = as_requests(seen, k.shape[2] - q_len)
    batch = sf.Batch(
        split.q_lens,
        split.kv_lens,
        split.rows[:, None],
        q_starts=split.q_starts,
        kv_offsets=split.kv_starts,
    )
    keys, values = sf.select_keys(
        q,
        sf.KVCache.wrap(k, k),
        batch,
        scores.weights.flatten(0, 1) * scores.scale,
        count,
        causal=split.causal.tolist(),
        window=split.window,
        return_scores=True,
    )
    values, order = values.view(num_requests, q_len, count).sort(descending=True, stable=True)
    starts = torch.from_numpy(np.repeat(split.kv_starts, split.q_lens)).view(-1, q_len, 1)
    return values, keys.view_as(order).gather(-1, order) + starts


def _dense(scores: Scores, seen: Ranges, row: int, queries: Tensor) -> Tensor:
    """[queries, keys]"""
    products = (scores.q[row, queries] @ scores.k[row, 0].T * scores.scale).relu()
    first, end = (torch.from_numpy(side)[row, queries, None] for side in seen)
    keys = torch.arange(products.shape[2])
    weighted = (scores.weights[row, queries, None] @ products)[:, 0]
    return weighted.where((keys >= first) & (keys < end), -math.inf)
