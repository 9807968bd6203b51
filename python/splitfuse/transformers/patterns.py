"""Which keys each query sees, as positions wherever they can say it, and the plans that follow."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

import splitfuse as sf
from splitfuse.transformers.pages import Step


@dataclass(eq=False)
class Pattern:
    """One step of a rectangular batch. Positions count from the first key that a layer is given."""

    num_requests: int
    q_len: int
    kv_len: int
    q_start: int = 0
    causal: bool = False
    window: tuple[int, int] | None = None
    padding_mask: torch.Tensor | None = None  # [requests, kv_len], false for padding.
    mask: torch.Tensor | None = None  # Both are [requests, heads, queries, keys], or broadcast.
    bias: torch.Tensor | None = None
    plans: dict[Hashable, sf.Plan] = field(default_factory=dict, init=False, repr=False)

    def with_mask(self, mask: torch.Tensor) -> "Pattern":
        """Also hides where a bool mask is false, or adds any other mask to the scores."""
        mask = mask[(None,) * (4 - mask.ndim)]
        if mask.shape[-1] == 1:
            mask = mask.expand(-1, -1, -1, self.kv_len)
        if mask.dtype == torch.bool:
            return replace(self, mask=mask if self.mask is None else self.mask & mask)
        return replace(self, bias=mask if self.bias is None else self.bias + mask)

    def plan(self, cache: sf.KVCache, num_q_heads: int, step: Step | None) -> sf.Plan:
        """A new plan. Without the `step` of a paged cache, each request has one page."""
        page_table, first_slot = (step.page_table, step.first_slot) if step else (None, 0)
        starts, lengths = self._runs or ([0] * self.num_requests, [self.kv_len] * self.num_requests)
        batch = sf.Batch(
            [self.q_len] * self.num_requests,
            lengths,
            page_table,
            q_starts=[self.q_start - start for start in starts],
            kv_offsets=[first_slot + start for start in starts],
        )
        return sf.Plan(batch, cache, num_q_heads, causal=self.causal, window=self.window)

    @cached_property
    def run_options(self) -> dict[str, Any]:
        """What the plans leave to `Plan.run`."""
        mask = self.mask
        if self.padding_mask is not None and self._runs is None:
            keep = self.padding_mask[:, None, None, :]
            mask = keep if mask is None else mask & keep
        return {"mask": mask, "bias": self.bias}

    @cached_property
    def _runs(self) -> tuple[list[int], list[int]] | None:
        """Where each request's real keys start and how many there are, if padding can be skipped.

        It cannot if it lies between them, or if skipping would shift the keys against a mask.
        """
        keep = self.padding_mask
        if keep is None or self.mask is not None or self.bias is not None:
            return None
        starts, lengths = keep.byte().argmax(1, keepdim=True), keep.sum(1, keepdim=True)
        columns = torch.arange(self.kv_len)
        if not torch.equal(keep, (columns >= starts) & (columns < starts + lengths)):
            return None
        return starts[:, 0].tolist(), lengths[:, 0].tolist()
