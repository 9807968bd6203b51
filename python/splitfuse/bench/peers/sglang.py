"""SGLang's CPU kernels, from the copy that vLLM's CPU build carries for latent attention."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from importlib import metadata
from itertools import groupby

import torch
from torch import Tensor

from ..case import Case
from ..contender import Call, Form, RefusedError, Run, in_turn
from ..inputs import Inputs, Span, spans
from .vllm import import_operators


class Sglang:
    def __init__(self) -> None:
        self._operators = import_operators("decode_attention_cpu")
        self.version = f"in vllm {metadata.version('vllm')}"

    def forms(self, case: Case) -> Mapping[str, Form]:
        if case.cache_dtype == "float32":
            raise RefusedError("has no float32 kernel")
        if case.window is not None or not case.causal:
            raise RefusedError("is not compared on windows or encoders")
        if not case.decode_only and (case.head_dim % 32 or case.v_dim % 32):
            raise RefusedError("extends only at head sizes that 32 divides")
        if all(q_len > 1 for q_len, _ in case.requests):
            return {"extend": functools.partial(self._prepare, splits=1)}
        return {
            f"{splits}-way split": functools.partial(self._prepare, splits=splits)
            for splits in (2 * torch.get_num_threads(), 1)
        }

    def _prepare(self, inputs: Inputs, copies: int, *, splits: int) -> Run:
        case = inputs.case
        out = inputs.k.new_zeros(*inputs.q.shape[:2], case.v_dim)
        runs = [list(run) for _, run in groupby(spans(case), key=lambda span: _q_len(span) == 1)]
        calls = []
        for _ in range(copies):
            k = inputs.k.clone()
            v = k[..., : case.v_dim] if case.values_in_keys else inputs.v.clone()
            calls.append(in_turn([self._call(inputs, run, k, v, out, splits) for run in runs]))
        return Run(calls, lambda _: out)

    def _call(
        self, inputs: Inputs, run: list[Span], k: Tensor, v: Tensor, out: Tensor, splits: int
    ) -> Call:
        """Decodes neighbouring requests of one new token each, or extends longer ones."""
        case, tokens = inputs.case, slice(run[0].tokens.start, run[-1].tokens.stop)
        q, rows = inputs.q[tokens].to(k.dtype), [inputs.key_rows(span) for span in run]
        common = {
            "k_buffer": k,
            "v_buffer": v,
            "req_to_token": torch.nn.utils.rnn.pad_sequence(rows, batch_first=True),
            "req_pool_indices": torch.arange(len(run)),
            "seq_lens": torch.tensor([len(each) for each in rows]),
            "sm_scale": case.head_dim**-0.5,
            "logit_cap": 0.0,
            "is_cross_attn": False,
            "sliding_window_size": 0,
            "encoder_lens": None,
            "sinks": None,
        }
        if _q_len(run[0]) == 1:
            return functools.partial(
                self._operators.cpu_mla_decode,
                query=q,
                output=out[tokens],
                key=None,
                value=None,
                loc=None,
                attn_logits=torch.zeros(len(run), case.q_heads, splits, case.v_dim + 1),
                **common,
            )
        q_lens = torch.tensor([_q_len(span) for span in run])
        new = torch.cat([each[-q_len:] for each, q_len in zip(rows, q_lens.tolist(), strict=True)])
        return functools.partial(
            self._operators.cpu_mla_extend,
            q_extend=q,
            k_extend=k[new],
            v_extend=v[new],
            o_extend=out[tokens],
            extend_seq_lens=q_lens,
            extend_start_loc=q_lens.cumsum(0) - q_lens,
            max_len_extend=int(q_lens.max()),
            **common,
        )


def _q_len(span: Span) -> int:
    return int(span.tokens.stop - span.tokens.start)
