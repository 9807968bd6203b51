"""splitfuse as a contender. Every call plans afresh, which a server does once for all layers."""

from __future__ import annotations

import functools
from typing import Any

import torch

import splitfuse as sf

from .case import Case
from .contender import Call, Run
from .inputs import Inputs, Pages, random_keys, shuffled_pages


def prepare(inputs: Inputs, copies: int) -> Run:
    case = inputs.case
    pages = shuffled_pages(case, case.page_size)
    batch, plan = _plan(case, pages)
    options: dict[str, Any] = {}
    if case.sinks:
        options |= {"sink_keys": inputs.sink_k, "sink_values": inputs.sink_v}
    out = inputs.q.new_zeros(*inputs.q.shape[:2], case.v_dim)

    def step(cache: sf.KVCache, selected: torch.Tensor | None = None) -> Any:
        plan.update(batch)
        return plan.run(inputs.q, cache, out=out, selected=selected, **options)

    if case.is_indexer:
        # What it picks is checked by attending to it.
        caches = [_filled_cache(inputs, pages) for _ in range(copies)]
        rest = (batch, inputs.index_weights, case.selected)
        calls = [functools.partial(sf.select_keys, inputs.q, cache, *rest) for cache in caches]
        return Run(calls, functools.partial(step, caches[0]))
    if case.selected:
        # Other keys of one long cache are as cold as another cache. The last call is checked.
        cache, seeds = _filled_cache(inputs, pages), reversed(range(copies))
        calls = [functools.partial(step, cache, random_keys(case, seed)) for seed in seeds]
        return Run(calls, lambda out: out)

    def step_on_one_thread(cache: sf.KVCache) -> Any:
        threads = sf.num_threads()
        sf.set_num_threads(1)
        try:
            return step(cache)
        finally:
            sf.set_num_threads(threads)

    def call_on(cache: sf.KVCache) -> Call:
        if case.call == "attention":
            window = {"window": case.window} if case.window else {}
            return functools.partial(sf.attention, inputs.q, cache, batch, **window, **options)
        return functools.partial(step_on_one_thread if case.single_thread else step, cache)

    return Run([call_on(_filled_cache(inputs, pages)) for _ in range(copies)], lambda out: out)


def prepare_planning(case: Case) -> Call:
    batch, plan = _plan(case, shuffled_pages(case, case.page_size))
    return functools.partial(plan.update, batch)


def _plan(case: Case, pages: Pages) -> tuple[sf.Batch, sf.Plan]:
    q_lens, kv_lens = torch.tensor(case.requests, dtype=torch.int32).T.contiguous()
    batch = sf.Batch(q_lens, kv_lens, pages.table)
    geometry = sf.CacheGeometry(
        pages.num_pages, case.page_size, case.kv_heads, case.head_dim, case.v_dim
    )
    return batch, sf.Plan(
        batch, geometry, case.q_heads, window=case.window, share_prefixes=case.share_prefixes
    )


def _filled_cache(inputs: Inputs, pages: Pages) -> sf.KVCache:
    case = inputs.case
    if case.layout == "HND":
        cache = sf.KVCache(
            pages.num_pages,
            case.page_size,
            case.kv_heads,
            case.head_dim,
            case.cache_dtype,
            value_dim=case.v_dim,
            values_in_keys=case.values_in_keys,
        )
    else:
        cache = _tokens_first_cache(case, pages.num_pages)
    cache.write(inputs.k, inputs.v, pages.slots)
    return cache


def _tokens_first_cache(case: Case, num_pages: int) -> sf.KVCache:
    rows, dtype = (num_pages, case.page_size, case.kv_heads), getattr(torch, case.cache_dtype)
    keys = torch.zeros(*rows, case.head_dim, dtype=dtype)
    values = keys[..., : case.v_dim]
    if not case.values_in_keys:
        values = torch.zeros(*rows, case.v_dim, dtype=dtype)
    if case.cache_dtype != "int8":
        return sf.KVCache.wrap(keys, values, "NHD")
    key_scale = torch.ones(num_pages, case.kv_heads, case.page_size)
    value_scale = key_scale if case.values_in_keys else key_scale.clone()
    return sf.KVCache.wrap(keys, values, "NHD", key_scale=key_scale, value_scale=value_scale)
