"""The mask function. It builds no mask: it recognises the pattern, once per step."""

from functools import cached_property
from types import FunctionType
from typing import Any

import torch
from transformers import masking_utils as stock

from splitfuse.transformers.deferred import Deferred
from splitfuse.transformers.patterns import Pattern


class StepMask(Deferred):
    """Eager attention's additive mask to a model, and a `Pattern` to our attention function."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, request: dict[str, Any]) -> None:
        self.request = request

    @staticmethod
    @torch.compiler.disable
    def create(
        batch_size: int,
        q_length: int,
        kv_length: int,
        q_offset: int | torch.Tensor = 0,
        kv_offset: int | torch.Tensor = 0,
        mask_function: Any = stock.causal_mask_function,
        attention_mask: torch.Tensor | None = None,
        dtype: torch.dtype = torch.float32,
        allow_is_bidirectional_skip: bool = False,
        **options: Any,
    ) -> "StepMask | None":
        if attention_mask is not None:
            attention_mask = stock.prepare_padding_mask(attention_mask.bool(), kv_length, kv_offset)
            if attention_mask.all():
                attention_mask = None
        # Models rely on getting no mask here: `kv_length` may be a mere guess.
        if (
            allow_is_bidirectional_skip
            and attention_mask is None
            and mask_function is stock.bidirectional_mask_function
        ):
            return None
        request = options | {
            "batch_size": batch_size,
            "q_length": q_length,
            "kv_length": kv_length,
            "q_offset": int(q_offset),  # A static cache gives a tensor, which it then advances.
            "kv_offset": int(kv_offset),
            "mask_function": mask_function,
            "attention_mask": attention_mask,
            "allow_is_causal_skip": False,
        }
        return StepMask((batch_size, 1, q_length, kv_length), dtype, request)

    def compute(self) -> torch.Tensor:
        return stock.eager_mask(**self.request, dtype=self.dtype)

    @cached_property
    def pattern(self) -> Pattern:
        request = self.request
        num_requests, _, q_len, kv_len = self.shape
        recognised = _recognise(request["mask_function"], request.get("local_size"))
        if recognised is None:
            return Pattern(num_requests, q_len, kv_len, mask=stock.sdpa_mask(**request))

        causal, window = recognised
        first = request["kv_offset"]
        q_start = request["q_offset"] - first
        if causal:  # A static cache is longer than its content.
            kv_len = min(kv_len, q_start + q_len)
        keep = request["attention_mask"]
        if keep is not None:
            keep = keep[:num_requests, first : first + kv_len].expand(num_requests, -1)
        return Pattern(num_requests, q_len, kv_len, q_start, causal, window, keep)


def _recognise(function: Any, size: int | None) -> tuple[bool, tuple[int, int] | None] | None:
    """The causality and the window of a mask function, if they are all there is to it."""
    if function is stock.causal_mask_function:
        return True, None
    if function is stock.bidirectional_mask_function:
        return False, None
    if size is not None:
        if _same(function, stock.sliding_window_causal_mask_function(size)):
            return True, (size - 1, 0)
        if _same(function, stock.sliding_window_bidirectional_mask_function(size)):
            return False, (size, size)
    return None


def _same(a: Any, b: Any) -> bool:
    """Whether two closures have the same code over the same functions and integers."""
    if isinstance(a, FunctionType) and isinstance(b, FunctionType):
        return a.__code__ is b.__code__ and _same(_captured(a), _captured(b))
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, int) and isinstance(b, int) and a == b


def _captured(function: FunctionType) -> tuple[Any, ...]:
    return tuple(cell.cell_contents for cell in function.__closure__ or ())
