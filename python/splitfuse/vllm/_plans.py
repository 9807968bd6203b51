"""The plans that the layers of a group share."""

from typing import NamedTuple

import torch

import splitfuse as sf

# How far a query sees to its left and to its right. None is no limit.
Band = tuple[int, int | None] | None
# One flag for all requests, or one for each.
Causal = bool | list[bool] | torch.Tensor


def band_of(sliding_window: int | None) -> Band:
    """The band serves causal requests too, which see nothing to their right."""
    if sliding_window is None or sliding_window < 1:
        return None
    return sliding_window - 1, sliding_window - 1


class _Planned(NamedTuple):
    plan: sf.Plan
    batch: sf.Batch
    geometry: sf.CacheGeometry


class Plans:
    """A plan for each head count and window of a group, updated in place from step to step.

    The first layer that needs a plan updates it. So a plan always fits the step that is running,
    even if vLLM has built a later one (a drafter's) in the meantime.
    """

    def __init__(self, share_prefixes: bool) -> None:
        self._share_prefixes = share_prefixes
        self._plans: dict[tuple[int, Band], _Planned] = {}

    def get(
        self, batch: sf.Batch, causal: Causal, window: Band, cache: sf.KVCache, num_q_heads: int
    ) -> sf.Plan:
        last = self._plans.get((num_q_heads, window))
        if last is not None and last.batch is batch:
            return last.plan
        geometry = cache.geometry
        if last is not None and last.geometry == geometry:
            plan = last.plan
            plan.update(batch, causal=causal)
        else:
            plan = sf.Plan(
                batch,
                geometry,
                num_q_heads,
                causal=causal,
                window=window,
                share_prefixes=self._share_prefixes,
            )
        self._plans[num_q_heads, window] = _Planned(plan, batch, geometry)
        return plan
