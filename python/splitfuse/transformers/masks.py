"""The mask function. It builds no mask: it recognises the pattern, once per step."""

from functools import cached_property
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import numpy as np
import torch
from transformers import masking_utils as stock

from splitfuse.transformers import mask_functions
from splitfuse.transformers.deferred import Deferred
from splitfuse.transformers.patterns import Pattern

# The configurations, by id, of models to which we gave no mask because all keys are seen.
_unmasked: WeakValueDictionary[int, Any] = WeakValueDictionary()


def none_means_all_keys(module: Any) -> bool:
    """Whether this layer's model asks us for its masks, so that getting none is no accident.

    Its `is_causal` then counts for nothing, as in eager attention. Some encoders have it wrong.
    """
    return id(getattr(module, "config", None)) in _unmasked


def _note_unmasked(config: Any) -> None:
    """With its parts, since a model may hand one mask to layers of all of them."""
    if config is not None and id(config) not in _unmasked:
        _unmasked[id(config)] = config
        for name in getattr(config, "sub_configs", ()):
            _note_unmasked(getattr(config, name, None))


class StepMask(Deferred):
    """Eager attention's additive mask to a model, and a `Pattern` to our attention function."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, request: dict[str, Any]) -> None:
        self.request = request
        self.keys_end = request["kv_offset"] + request["kv_length"]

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
            _note_unmasked(options.get("config"))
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
        mask = StepMask((batch_size, 1, q_length, kv_length), dtype, request)
        # vmap cannot run inside the operation that wakes a deferred tensor. The functions that we
        # recognise do without it, and any other is evaluated now.
        if request.get("use_vmap") and mask.pattern.mask is None:
            request["use_vmap"] = False
        return mask

    def compute(self) -> torch.Tensor:
        return torch.where(
            self._seen, torch.zeros((), dtype=self.dtype), torch.finfo(self.dtype).min
        )

    def __getitem__(self, index: Any) -> torch.Tensor:
        is_simple = type(index) is tuple and all(type(part) in (int, slice) for part in index)
        if is_simple and index == np.s_[:, 0, :, :]:
            return MaskPlane((self.shape[0], *self.shape[2:]), self.dtype, self)
        return super().__getitem__(index)

    def logical_not(self) -> NoReturn:
        """A model that calls this hides the keys that it should see, with eager attention too."""
        raise ValueError(
            "splitfuse cannot run this model: it takes the additive attention mask for a bool "
            'one; use attn_implementation="sdpa"'
        )

    @cached_property
    def _seen(self) -> torch.Tensor:
        return stock.sdpa_mask(**self.request)

    @property
    def is_bidirectional(self) -> bool:
        return self.request["mask_function"] is stock.bidirectional_mask_function

    @cached_property
    def pattern(self) -> Pattern:
        request = self.request
        num_requests, _, q_len, kv_len = self.shape
        function, first = request["mask_function"], request["kv_offset"]
        q_start = request["q_offset"] - first
        recognised = mask_functions.as_window(function, request.get("local_size"))
        causal, window = recognised or (False, None)
        if causal:  # A static cache is longer than its content.
            kv_len = min(kv_len, q_start + q_len)
        keep = request["attention_mask"]
        if keep is not None:
            keep = keep[:num_requests, first : first + kv_len].expand(num_requests, -1)
            if q_len == 1 and not keep.any(1).all():
                # A decoded token that sees nothing is still used, so it gets eager's mean of V.
                return Pattern(num_requests, q_len, self.shape[3], bias=self.compute())
        pattern = Pattern(num_requests, q_len, kv_len, q_start, causal, window, keep)
        if recognised is not None:
            return pattern

        queries = np.tile(request["q_offset"] + np.arange(q_len), (num_requests, 1))
        ranges = mask_functions.as_ranges(function, queries) if queries.size else None
        if ranges is not None:
            return pattern.within(ranges.shifted(-first))
        return Pattern(num_requests, q_len, kv_len, mask=self._seen)

    @cached_property
    def is_plain_in_each_sequence(self) -> bool:
        """Whether it is causal, perhaps with a window, apart from keeping sequences apart."""
        function = mask_functions.without_packing(self.request["mask_function"])
        recognised = mask_functions.as_window(function, self.request.get("local_size"))
        return recognised is not None and recognised[0]


class MaskPlane(Deferred):
    """A `StepMask` without its axis for heads, as indexers get it in older releases."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, mask: StepMask) -> None:
        self.mask = mask

    def compute(self) -> torch.Tensor:
        return self.mask.dense[:, 0]
