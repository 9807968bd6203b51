"""Float64 attention on a sample of rows, to tell each contender's error cheaply."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .inputs import Inputs, Span, spans

_TOKENS_PER_REQUEST = 8


class Reference:
    """Samples the first, middle and last request, on the first, middle and last KV head."""

    def __init__(self, inputs: Inputs) -> None:
        case, requests = inputs.case, spans(inputs.case)
        picks = zip(_evenly(len(requests), 3), _evenly(case.kv_heads, 3), strict=True)
        self._samples: list[tuple[Tensor, slice, Tensor]] = []
        for request, kv_head in set(picks):
            span = requests[request]
            tokens = torch.tensor(_evenly(case.requests[request].q_len, _TOKENS_PER_REQUEST))
            tokens = span.tokens.start + tokens.unique()
            heads = slice(kv_head * case.group, (kv_head + 1) * case.group)
            self._samples.append((tokens, heads, _attend(inputs, span, tokens, heads, kv_head)))

    def error(self, out: Tensor) -> float:
        """The largest relative L2 error of a sampled row of out [tokens, q_heads, value_dim]."""
        errors = [
            (out[tokens, heads].double() - expected).norm(dim=-1).div(expected.norm(dim=-1)).max()
            for tokens, heads, expected in self._samples
        ]
        return float(torch.stack(errors).max().nan_to_num(math.inf))


def _evenly(length: int, count: int) -> list[int]:
    return [(length - 1) * index // (count - 1) for index in range(count)]


def _attend(inputs: Inputs, span: Span, tokens: Tensor, heads: slice, kv_head: int) -> Tensor:
    case, rows = inputs.case, inputs.key_rows(span)
    k, v = (
        torch.cat([sinks[:, kv_head].double(), cached[:, kv_head].double()])
        for sinks, cached in zip((inputs.sink_k, inputs.sink_v), inputs.stored(rows), strict=True)
    )
    scores = inputs.q[tokens, heads].double() @ k.T / math.sqrt(case.head_dim)

    if case.causal:
        # Both are counted back from the end of the request.
        age = (tokens - span.tokens.stop)[:, None, None] - torch.arange(-len(rows), 0)
        hidden = (age < 0) | (age >= (case.window or len(rows)))
        scores[..., case.sinks :].masked_fill_(hidden, -math.inf)
    return scores.softmax(dim=-1) @ v
