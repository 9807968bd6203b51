"""The numbers that every contender is given, and their places in a paged cache."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import splitfuse as sf

from .case import Case, Request

# Drawing hundreds of millions of numbers would take longer than the benchmark, so a pool of them
# is repeated. Its length is prime, which makes each repeat start at another channel.
_POOL_LENGTH = 1_000_003
# With scores spread this widely, a typical weight is e^-88: where float32 turns subnormal.
_PEAKED_SCORE_DEVIATION = 27


class Span(NamedTuple):
    """A request's rows of `q`, and its own rows of `k` and `v`."""

    tokens: slice
    keys: slice


def spans(case: Case) -> list[Span]:
    result, token, key = [], 0, case.prefix
    for request in case.requests:
        stored = request.kv_len - case.first_stored(request)
        result.append(Span(slice(token, token + request.q_len), slice(key, key + stored)))
        token, key = token + request.q_len, key + stored
    return result


@dataclass(frozen=True)
class Inputs:
    """Arrays of [rows, heads, dim]. `k` and `v` hold the prefix, then each request's own rows."""

    case: Case
    q: Tensor
    k: Tensor
    v: Tensor
    sink_k: Tensor
    sink_v: Tensor

    def key_rows(self, span: Span) -> Tensor:
        """The rows of `k` that a request attends to, oldest first."""
        case, request = self.case, span.tokens.start
        if case.is_indexer:
            keys, _ = self.stored(torch.arange(span.keys.start, span.keys.stop))
            products = self.q[request].double() @ keys[:, 0].double().T
            scores = self.index_weights[request].double() @ products.relu()
            best = scores.argsort(descending=True, stable=True)[: case.selected]
            return span.keys.start + best.sort().values
        if case.selected:
            keys = random_keys(case)[request, 0]
            return span.keys.start + keys[keys >= 0].sort().values
        own = torch.arange(span.keys.start, span.keys.stop)
        return torch.cat([torch.arange(case.prefix), own])

    def stored(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """These rows of `k` and `v`, as the case's cache holds them."""
        k, v = self.k[rows], self.v[rows]
        if not self.case.is_quantized:
            return k, v
        cache, slots = empty_cache(self.case, 1, len(rows)), torch.arange(len(rows))
        cache.write(k, v, slots)
        keys, values = cache.read(slots)
        return torch.as_tensor(keys), torch.as_tensor(values)

    def unquantized(self) -> Inputs:
        """The same numbers, for a cache of the query's type."""
        if not self.case.is_quantized:
            return self
        return replace(self, case=replace(self.case, kv_dtype=None, value_dtype=None))

    @property
    def index_weights(self) -> Tensor:
        return _repeat(_pool(3), *self.q.shape[:2])

    def simplified(self) -> Inputs:
        """The same problem with no expired keys, and with sink rows as ordinary keys."""
        case = self.case
        if case.window is None and not case.sinks:
            return self
        if case.sinks and (case.prefix or not case.decode_only):
            raise ValueError("sink rows can be compared with peers only in plain decode")
        own = [span.keys for span in spans(case)]
        lengths = (
            Request(request.q_len, case.sinks + keys.stop - keys.start)
            for request, keys in zip(case.requests, own, strict=True)
        )
        window = None if case.decode_only else case.window
        k, v = (
            torch.cat([part for keys in own for part in (sinks, rows[keys])])
            for sinks, rows in ((self.sink_k, self.k), (self.sink_v, self.v))
        )
        plain = replace(case, requests=tuple(lengths), window=window, sinks=0)
        return Inputs(plain, self.q, k, v, k[:0], v[:0])


def empty_cache(case: Case, num_pages: int, page_size: int) -> sf.KVCache:
    return sf.KVCache(
        num_pages,
        page_size,
        case.kv_heads,
        case.head_dim,
        case.cache_dtype,
        value_dim=case.v_dim,
        values_in_keys=case.values_in_keys,
        value_dtype=case.value_dtype,
        rotate=case.rotate,
        sketch=case.skip_mass > 0,
    )


def make_inputs(case: Case) -> Inputs:
    dtype = getattr(torch, case.dtype)
    kv_dtype = dtype if case.is_quantized else getattr(torch, case.cache_dtype)
    if case.values not in ("normal", "peaked"):
        from .activations import activations  # Only this path needs Transformers.

        q, k, v = activations(case, dtype, kv_dtype)
        return Inputs(case, q, k, v, k[:0], v[:0])

    tokens = sum(request.q_len for request in case.requests)
    q = _repeat(_pool(0).to(dtype), tokens, case.q_heads, case.head_dim)
    if case.values == "peaked":
        q *= _PEAKED_SCORE_DEVIATION

    def rows(seed: int, dim: int) -> Tensor:
        shape = (case.sinks + case.stored_keys, case.kv_heads, dim)
        return _repeat(_pool(seed).to(kv_dtype), *shape)

    k = rows(1, case.head_dim)
    v = k[..., : case.v_dim] if case.values_in_keys else rows(2, case.v_dim)
    return Inputs(case, q, k[case.sinks :], v[case.sinks :], k[: case.sinks], v[: case.sinks])


def random_keys(case: Case, seed: int = 0) -> Tensor:
    """int32 [requests, 1, selected], in no order, and -1 where a request has too few."""
    generator = torch.Generator().manual_seed(seed)
    orders = (torch.randperm(kv_len, generator=generator) for _, kv_len in case.requests)
    lists = [order[: case.selected].int() for order in orders]
    return pad_sequence(lists, batch_first=True, padding_value=-1)[:, None]


@functools.cache
def _pool(seed: int) -> Tensor:
    return torch.randn(_POOL_LENGTH, generator=torch.Generator().manual_seed(seed))


def _repeat(pool: Tensor, *shape: int) -> Tensor:
    count = math.prod(shape)
    return pool.repeat(math.ceil(count / len(pool)))[:count].view(shape)


class Pages(NamedTuple):
    num_pages: int
    #: int32 [requests, width]. Entries with no stored key are 0.
    table: Tensor
    #: int64: the slot of each row of `k`.
    slots: Tensor


def shuffled_pages(case: Case, page_size: int) -> Pages:
    shared = case.prefix // page_size
    owned = [
        range(case.first_stored(request) // page_size, math.ceil(request.kv_len / page_size))
        for request in case.requests
    ]
    sizes = [shared, *map(len, owned)]
    order = torch.randperm(sum(sizes), generator=torch.Generator().manual_seed(0))
    prefix_pages, *own_pages = order.split(sizes)
    table = torch.zeros(len(owned), max(columns.stop for columns in owned), dtype=torch.int64)
    table[:, :shared] = prefix_pages

    def slots_of(row: int, start: int, stop: int) -> Tensor:
        positions = torch.arange(start, stop)
        return table[row, positions // page_size] * page_size + positions % page_size

    slots = [slots_of(0, 0, case.prefix)]
    for row, request in enumerate(case.requests):
        table[row, owned[row].start : owned[row].stop] = own_pages[row]
        slots.append(slots_of(row, case.first_stored(request), request.kv_len))
    return Pages(len(order), table.int(), torch.cat(slots))
