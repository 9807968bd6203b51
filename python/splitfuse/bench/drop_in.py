"""splitfuse as a contender through the SDPA drop-in, which gets a padded batch and its mask."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from splitfuse.torch import scaled_dot_product_attention

from .contender import Run
from .inputs import Inputs


def prepare(inputs: Inputs, copies: int) -> Run:
    case = inputs.case
    q_lens, kv_lens = ([each[side] for each in case.requests] for side in (0, 1))

    def padded(rows: Tensor, lengths: list[int]) -> Tensor:
        batch = pad_sequence(list(rows.split(lengths)), batch_first=True).transpose(1, 2)
        return batch.contiguous() if case.layout == "HND" else batch

    def unpadded(out: Tensor) -> Tensor:
        return torch.cat([rows[:, :n].transpose(0, 1) for rows, n in zip(out, q_lens, strict=True)])

    mask = None
    if min(kv_lens) < max(kv_lens):
        mask = torch.arange(max(kv_lens)) < torch.tensor(kv_lens)[:, None, None, None]
    attend = functools.partial(
        scaled_dot_product_attention, padded(inputs.q, q_lens), attn_mask=mask, enable_gqa=True
    )
    calls = [
        functools.partial(attend, padded(inputs.k, kv_lens), padded(inputs.v, kv_lens))
        for _ in range(copies)
    ]
    return Run(calls, unpadded)
