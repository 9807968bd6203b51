"""splitfuse as a contender. Every call plans afresh, which a server does once for all layers."""

from __future__ import annotations

import functools
from typing import Any

import torch

import splitfuse as sf
from splitfuse._formats import FLOAT_FORMATS, SCALED_FORMATS, sketch_shape

from . import drop_in
from .case import Case, row_elements
from .contender import Call, Run
from .inputs import Inputs, Pages, empty_cache, random_keys, shuffled_pages


def prepare(inputs: Inputs, copies: int) -> Run:
    case = inputs.case
    if not case.causal:
        return drop_in.prepare(inputs, copies)
    pages = shuffled_pages(case, case.page_size)
    batch, plan = make_plan(case, pages)
    options: dict[str, Any] = {}
    if case.sinks:
        options |= {"sink_keys": inputs.sink_k, "sink_values": inputs.sink_v}
    if case.is_approximate:
        options |= {"skip_mass": case.skip_mass, "products": case.products}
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
    batch, plan = make_plan(case, shuffled_pages(case, case.page_size))
    return functools.partial(plan.update, batch)


def make_plan(case: Case, pages: Pages) -> tuple[sf.Batch, sf.Plan]:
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
        cache = empty_cache(case, pages.num_pages, case.page_size)
    else:
        cache = _tokens_first_cache(case, pages.num_pages)
    cache.write(inputs.k, inputs.v, pages.slots)
    return cache


def _tokens_first_cache(case: Case, num_pages: int) -> sf.KVCache:
    def rows(dtype: str, channels: int) -> torch.Tensor:
        shape = (num_pages, case.page_size, case.kv_heads, row_elements(dtype, channels))
        return torch.zeros(shape, dtype=getattr(torch, dtype if dtype in FLOAT_FORMATS else "int8"))

    def scales(dtype: str) -> torch.Tensor | None:
        shape = (num_pages, case.kv_heads, case.page_size)
        return torch.ones(shape) if dtype in SCALED_FORMATS else None

    dtype, value_dtype = case.formats
    keys, key_scale = rows(dtype, case.head_dim), scales(dtype)
    values, value_scale = keys[..., : row_elements(dtype, case.v_dim)], key_scale
    if not case.values_in_keys:
        values, value_scale = rows(value_dtype, case.v_dim), scales(value_dtype)
    sketch = None
    if case.skip_mass:
        shape = sketch_shape(num_pages, case.kv_heads, case.page_size, case.head_dim)
        sketch = torch.zeros(shape, dtype=torch.uint8)
    return sf.KVCache.wrap(
        keys,
        values,
        "NHD",
        key_scale=key_scale,
        value_scale=value_scale,
        dtype=dtype,
        value_dtype=value_dtype,
        rotate=case.rotate,
        sketch=sketch,
    )
