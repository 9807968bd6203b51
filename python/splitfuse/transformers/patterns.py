"""Which keys each query sees, as positions wherever they can say it, and the plans that follow."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

import splitfuse as sf
from splitfuse.transformers.page_table import Step
from splitfuse.transformers.ranges import Ranges, Requests, as_requests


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
    ranges: Ranges | None = None  # A further limit on the keys of each query.
    plans: dict[Hashable, sf.Plan] = field(default_factory=dict, init=False, repr=False)

    @property
    def is_plain(self) -> bool:
        """Whether causality, the window and padding are all there is to it."""
        return self.mask is None and self.bias is None and self.ranges is None

    def within(self, ranges: Ranges) -> "Pattern":
        """Also hides the keys outside each query's range."""
        return replace(self, ranges=self.ranges.intersection(ranges) if self.ranges else ranges)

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
        if (split := self.split) is not None:
            pages = split.rows[:, None] if page_table is None else page_table[split.rows]
            batch = sf.Batch(
                split.q_lens,
                split.kv_lens,
                pages,
                q_starts=split.q_starts,
                kv_offsets=first_slot + split.kv_starts,
            )
            causal = split.causal.tolist()
            return sf.Plan(batch, cache, num_q_heads, causal=causal, window=split.window)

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
        if self.ranges is not None and self.split is None:
            first, end = (torch.from_numpy(side)[:, None, :, None] for side in self.ranges)
            columns = torch.arange(self.kv_len)
            seen = (columns >= first) & (columns < end)
            mask = seen if mask is None else mask & seen
        if self.padding_mask is not None and self._runs is None:
            keep = self.padding_mask[:, None, None, :]
            mask = keep if mask is None else mask & keep
        return {"mask": mask, "bias": self.bias}

    @cached_property
    def split(self) -> Requests | None:
        """The ranges as requests, unless a mask is needed anyway. Its plans take packed queries."""
        ranges = self.ranges
        if ranges is None or self.mask is not None or self.bias is not None:
            return None
        if self.padding_mask is not None and self._runs is None:
            return None
        starts, lengths = np.array(self._runs or ([0], [self.kv_len]))[..., None]
        ranges = ranges.intersection(Ranges(starts, starts + lengths))
        positions = self.q_start + np.arange(self.q_len)
        if self.causal:
            ranges = ranges.intersection(Ranges(starts, positions + 1))
        if self.window is not None:
            left, right = self.window
            ranges = ranges.intersection(Ranges(positions - left, positions + right + 1))
        return as_requests(ranges, self.q_start)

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
