"""Contiguous keys and values, for peers without pages. Gathering them costs the peer nothing."""

from __future__ import annotations

from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ..case import Case
from ..contender import RefusedError
from ..inputs import Inputs, spans


class Block(NamedTuple):
    """Neighbouring requests of equal lengths, as arrays of [requests, heads, rows, dim]."""

    q: Tensor
    k: Tensor
    v: Tensor


def require_no_prefix(case: Case) -> None:
    if case.prefix:
        raise RefusedError("has no pages to share")


def dense_blocks(inputs: Inputs, dtype: torch.dtype, *, widen_values: bool = False) -> list[Block]:
    """A fresh copy of the inputs. `widen_values` makes V as wide as K; the rest is to be cut."""
    case, blocks = inputs.case, []
    for _, run in groupby(zip(case.requests, spans(case), strict=True), key=lambda pair: pair[0]):
        members = [span for _, span in run]
        tokens = slice(members[0].tokens.start, members[-1].tokens.stop)
        keys = slice(members[0].keys.start, members[-1].keys.stop)
        q = _heads_first(inputs.q[tokens], len(members), dtype)
        k = _heads_first(inputs.k[keys], len(members), dtype)
        if case.values_in_keys:
            v = k if widen_values else k[..., : case.v_dim]
        else:
            v = _heads_first(inputs.v[keys], len(members), dtype)
            if widen_values and case.v_dim < case.head_dim:
                v = torch.nn.functional.pad(v, (0, case.head_dim - case.v_dim))
        blocks.append(Block(q, k, v))
    return blocks


def _heads_first(rows: Tensor, requests: int, dtype: torch.dtype) -> Tensor:
    view = rows.unflatten(0, (requests, -1)).transpose(1, 2)
    return torch.empty(view.shape, dtype=dtype).copy_(view)
