"""The operators behind vLLM's CPU attention backends. Their planning is not timed."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Mapping
from importlib import metadata
from types import ModuleType

import torch

from ..case import Case
from ..contender import Form, RefusedError, Run
from ..inputs import Inputs, shuffled_pages

# vLLM's default on CPUs, and its fastest, whatever page size splitfuse is given.
_BLOCK_SIZE = 128
# The only shape that its latent kernel is compiled for.
_LATENT_BLOCK_SIZE = 16
_LATENT_DIMS = (576, 512)


def import_operators(needed: str) -> ModuleType:
    """vLLM's module of CPU operators, if this build has the one named."""
    # Without these, vLLM may contact the network to learn its address and to report usage.
    os.environ["VLLM_HOST_IP"] = "127.0.0.1"
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ.setdefault("VLLM_TARGET_DEVICE", "cpu")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # It logs to stdout, where tables go.
    importlib.import_module("vllm")
    try:
        operators = importlib.import_module("vllm._cpu_ops")
    except ModuleNotFoundError:
        operators = importlib.import_module("vllm._custom_ops")
    if not hasattr(torch.ops._C, needed):
        raise ImportError(f"this build of vLLM has no {needed} for this CPU")
    return operators


class Vllm:
    def __init__(self) -> None:
        self._operators = import_operators("cpu_attention_with_kv_cache")
        self._backend = importlib.import_module("vllm.v1.attention.backends.cpu_attn")
        self.version = metadata.version("vllm")

    def forms(self, case: Case) -> Mapping[str, Form]:
        if case.values_in_keys and (case.head_dim, case.v_dim) == _LATENT_DIMS:
            if not case.decode_only or case.kv_heads != 1:
                raise RefusedError("its latent kernel only decodes, on one KV head")
            return {"latent": self._prepare_latent}
        if case.v_dim != case.head_dim:
            raise RefusedError("needs keys and values of one size")
        if case.head_dim not in self._backend.CPUAttentionBackend.get_supported_head_sizes():
            raise RefusedError(f"has no kernel for head size {case.head_dim}")
        return {
            "split keys": functools.partial(self._prepare, split=True),
            "whole keys": functools.partial(self._prepare, split=False),
        }

    def _prepare(self, inputs: Inputs, copies: int, *, split: bool) -> Run:
        case, dtype = inputs.case, inputs.k.dtype
        isa = self._backend._get_attn_isa(dtype, _BLOCK_SIZE, case.head_dim)
        pages = shuffled_pages(case, _BLOCK_SIZE)
        # Zeroed, because the kernel reads past the end of a request.
        cache = torch.zeros(
            2, pages.num_pages, case.kv_heads, _BLOCK_SIZE, case.head_dim, dtype=dtype
        )
        self._operators.cpu_attn_reshape_and_cache(inputs.k, inputs.v, *cache, pages.slots, isa)

        q_lens, kv_lens = torch.tensor(case.requests, dtype=torch.int32).T.contiguous()
        starts = torch.nn.functional.pad(q_lens.cumsum(0), (1, 0)).int()
        window = case.window or -1
        schedule = self._operators.cpu_attn_get_scheduler_metadata(
            num_reqs=len(q_lens),
            num_heads=case.q_heads,
            num_kv_heads=case.kv_heads,
            head_dim=case.head_dim,
            seq_lens=kv_lens,
            dtype=dtype,
            query_start_loc=starts,
            causal=case.causal,
            sliding_window_size=window,
            isa=isa,
            enable_kv_split=split,
        )
        out = torch.zeros_like(inputs.q, dtype=dtype)
        attend = functools.partial(
            self._operators.cpu_attention_with_kv_cache,
            query=inputs.q.to(dtype),
            output=out,
            query_start_loc=starts,
            seq_lens=kv_lens,
            scale=case.head_dim**-0.5,
            causal=case.causal,
            alibi_slopes=None,
            sliding_window=window,
            block_table=pages.table,
            softcap=0.0,
            scheduler_metadata=schedule,
            s_aux=None,
        )
        caches = [cache, *(cache.clone() for _ in range(copies - 1))]
        calls = [functools.partial(attend, key_cache=k, value_cache=v) for k, v in caches]
        return Run(calls, lambda _: out)

    def _prepare_latent(self, inputs: Inputs, copies: int) -> Run:
        case, q = inputs.case, inputs.q.to(inputs.k.dtype)
        pages = shuffled_pages(case, _LATENT_BLOCK_SIZE)
        cache = q.new_zeros(pages.num_pages, _LATENT_BLOCK_SIZE, case.head_dim)
        cache.view(-1, case.head_dim)[pages.slots] = inputs.k[:, 0]
        kv_lens = torch.tensor([kv_len for _, kv_len in case.requests], dtype=torch.int32)
        out = q.new_zeros(*q.shape[:2], case.v_dim)
        attend, scale = self._operators.mla_decode_kvcache_cpu, case.head_dim**-0.5
        calls = [
            functools.partial(attend, out, q, cache.clone(), scale, pages.table, kv_lens)
            for _ in range(copies)
        ]
        return Run(calls, lambda _: out)
