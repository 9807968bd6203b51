"""splitfuse and its peers on a GPU. The peers get dense keys and values, and no page table."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

import splitfuse as sf

from .case import Case
from .inputs import Inputs, shuffled_pages


class Form(NamedTuple):
    """One way to call a contender. It is timed in its fastest."""

    name: str
    #: One for each copy of the keys and values. Each gives [tokens, q_heads, dim] after `unpack`.
    calls: Sequence[Callable[[], Tensor]]
    unpack: Callable[[Tensor], Tensor] = lambda out: out
    #: The calls are made within this, which is not timed.
    context: Callable[[], AbstractContextManager[Any]] = nullcontext


def ours(inputs: Inputs, copies: int) -> Iterator[Form]:
    """The plan is made once, as it is for all the layers of a step."""
    case = inputs.case
    pages = shuffled_pages(case, case.page_size)
    q, k, v = inputs.q.cuda(), inputs.k.cuda(), inputs.v.cuda()
    axes = (case.kv_heads, case.page_size)
    shape = (2, pages.num_pages, *(axes if case.layout == "HND" else axes[::-1]), case.head_dim)
    caches = []
    for _ in range(copies):
        keys, values = torch.empty(*shape, dtype=k.dtype, device="cuda")
        caches.append(sf.KVCache.wrap(keys, values, case.layout))
        caches[-1].write(k, v, pages.slots)
    q_lens, kv_lens = zip(*case.requests, strict=True)
    batch = sf.Batch(q_lens, kv_lens, pages.table)
    plan = sf.Plan(batch, caches[0], case.q_heads, window=case.window)
    options: dict[str, Any] = {"out": q.new_empty(q.shape).cuda()}
    if case.sinks:
        options |= {"sink_keys": inputs.sink_k.cuda(), "sink_values": inputs.sink_v.cuda()}
    yield Form("", [functools.partial(plan.run, q, cache, **options) for cache in caches])


def _dense(inputs: Inputs, copies: int) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """q, and each copy's k and v, as [requests, heads, tokens, dim]."""
    case = inputs.case
    if len(set(case.requests)) > 1 or case.window or case.sinks or case.prefix:
        raise RuntimeError("it is given only equal requests, with no window, sinks or prefix")

    def by_request(rows: Tensor) -> Tensor:
        return rows.cuda().unflatten(0, (len(case.requests), -1)).transpose(1, 2).contiguous()

    return by_request(inputs.q), [
        (by_request(inputs.k), by_request(inputs.v)) for _ in range(copies)
    ]


def _by_token(out: Tensor) -> Tensor:
    return out.transpose(1, 2).flatten(0, 1)


def _sdpa(backend: SDPBackend, inputs: Inputs, copies: int) -> Iterator[Form]:
    case = inputs.case
    q, pairs = _dense(inputs, copies)
    q_len, kv_len = case.requests[0]

    def form(
        name: str, queries: Tensor, unpack: Callable[[Tensor], Tensor], **options: Any
    ) -> Form:
        attend = functools.partial(scaled_dot_product_attention, queries, **options)
        calls = [functools.partial(attend, *pair) for pair in pairs]
        return Form(name, calls, unpack, functools.partial(sdpa_kernel, backend))

    if q_len == 1:
        folded = q.reshape(len(q), case.kv_heads, case.group, case.head_dim)
        yield form("the group as queries", folded, lambda out: out.flatten(1, 2))
        yield form("GQA", q, _by_token, enable_gqa=True)
    elif q_len == kv_len:
        yield form("GQA", q, _by_token, enable_gqa=True, is_causal=True)
    else:
        yield form(
            "GQA", q, _by_token, enable_gqa=True, attn_mask=causal_lower_right(q_len, kv_len)
        )


def _causal_blocks(case: Case, device: torch.device) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    q_len, kv_len = case.requests[0]

    def sees(request: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return key <= query + (kv_len - q_len)

    return None if q_len == 1 else create_block_mask(sees, None, None, q_len, kv_len, device)


def _flex(inputs: Inputs, copies: int) -> Iterator[Form]:
    from torch.nn.attention.flex_attention import flex_attention

    q, pairs = _dense(inputs, copies)
    torch.compiler.reset()  # After too many shapes it would fall back to eager.
    attend = torch.compile(flex_attention, dynamic=False)
    options = {"block_mask": _causal_blocks(inputs.case, q.device), "enable_gqa": True}
    yield Form("GQA", [functools.partial(attend, q, *pair, **options) for pair in pairs], _by_token)


PEERS: dict[str, Callable[[Inputs, int], Iterator[Form]]] = {
    "cudnn": functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    "flash": functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION),
    "flex": _flex,
}
