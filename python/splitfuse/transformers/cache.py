"""A Transformers cache that keeps K and V in pages, so that a step copies only its own tokens."""

import inspect
import os
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import torch
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin

from splitfuse._types import Path
from splitfuse.transformers import cache_file
from splitfuse.transformers.cache_layers import PagedLayer, can_replace, replacement
from splitfuse.transformers.page_table import PageTable
from splitfuse.transformers.shapes import FirstSteps, require_same_shape, shape_of
from splitfuse.transformers.storage import KeyCenters, Storage

# What `generate` and `forward` call a cache. The name changed after Transformers 5.19.
CACHE_KEYWORD = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)


class PagedCache(DynamicCache):
    """Takes the place of `DynamicCache(config=config)`, and grows as needed.

    Args:
        config: The model's configuration.
        dtype: The format of the keys, by name or as a torch type, whatever the type of the weights:
            float32, bfloat16, float16, int8, q8_0, float8_e4m3fn, float8_e5m2, int4 or q4_0. By
            default the type of the keys which the model gives.
        value_dtype: The format of the values, by default that of the keys.
        rotate: Whether to spread outliers over all channels. By default, if a format is quantised.
        key_center: What to subtract from keys before they are stored. "auto" finds the large biases
            of keys that are quantised or skipped. Otherwise None, or [kv_heads, head_dim] or None
            for each layer.
        approximate: Whether attention may trade a little accuracy for speed: a decode skips keys
            that hold about 2% of the weight, and a prefill multiplies in int8.
        page_size: Tokens in a page. Beams share whole pages.
        max_rollback: Tokens that `crop` can always take back from a layer with a sliding window,
            whose older pages are reused.
        offloading: Must be false. Some models pass it when they make a cache of the same class.
    """

    #: What `save` was given, in a cache that comes from `load`.
    metadata: Mapping[str, Any] = {}
    _model_shape: Mapping[str, Any] = {}
    _first_steps: FirstSteps | None = None

    def __init__(
        self,
        config: PreTrainedConfig,
        dtype: torch.dtype | str | None = None,
        *,
        value_dtype: torch.dtype | str | None = None,
        rotate: bool | None = None,
        key_center: KeyCenters = "auto",
        approximate: bool = False,
        page_size: int = 128,
        max_rollback: int = 256,
        offloading: bool = False,
    ) -> None:
        self._model_shape = shape_of(config)
        storage = Storage.chosen(dtype, value_dtype, rotate, key_center, approximate)
        if offloading:
            raise ValueError("offloading is True, but PagedCache always stays on the CPU")

        super().__init__(config=config)
        empty_table = cache(lambda window: PageTable(page_size, window, max_rollback))
        storages = storage.by_layer(key_center, len(self.layers))
        for index, layer in enumerate(self.layers):
            if can_replace(layer):
                window = getattr(layer, "sliding_window", None)
                self.layers[index] = replacement(layer, empty_table(window), storages[index])
            elif isinstance(layer, CacheLayerMixin):
                raise ValueError(
                    f"layer {index} needs a {type(layer).__name__}, which PagedCache cannot "
                    "replace; use the model's default cache"
                )
        # Some models have more layers of attention than their configuration lists.
        self.layer_class_to_replicate = partial(PagedLayer, empty_table(None), storage)

    @property
    def approximate(self) -> bool:
        """The argument of that name, which copies and files keep."""
        _, storage = self.layer_class_to_replicate.args
        return bool(storage.approximations(has_sketch=True))

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self._first_steps is not None and self._first_steps.are_over_at(layer_idx):
            self._first_steps = None
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def reset(self) -> None:
        self._first_steps = None
        super().reset()

    def crop(self, tokens_to_remove: int) -> None:
        """Takes back the last tokens. As everywhere in Transformers, the count is negative."""
        for layer in self.layers:  # If one layer refuses, none must have changed.
            if isinstance(layer, PagedLayer):
                layer.length_after_crop(tokens_to_remove)
        super().crop(int(tokens_to_remove))

    def save(self, path: Path, metadata: Mapping[str, Any] | None = None) -> None:
        """Writes the live tokens and all other state to a safetensors file, in one step.

        `metadata` is anything that JSON can hold. It comes back as the attribute of that name.
        """
        table, storage = self.layer_class_to_replicate.args
        contents = cache_file.Contents(
            self.layers, table, storage, self._model_shape, metadata or {}
        )
        cache_file.save(path, contents)

    @classmethod
    def load(cls, path: Path, config: PreTrainedConfig | None = None) -> "PagedCache":
        """The cache that `save` wrote. With `config`, that of another model is refused at once."""
        expected = None if config is None else shape_of(config)
        contents = cache_file.load(path)
        self = cls.__new__(cls)
        Cache.__init__(self, layers=contents.layers)
        self.layer_class_to_replicate = partial(PagedLayer, contents.empty_table, contents.storage)
        self._model_shape, self.metadata = contents.model_shape, contents.metadata
        if expected is not None and contents.model_shape:
            require_same_shape(os.fsdecode(path), contents.model_shape, expected)
        else:
            self._first_steps = FirstSteps(self.layers)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        table, storage = self.layer_class_to_replicate.args
        if not isinstance(storage, Storage):  # An older pickle, with a bare type.
            self.layer_class_to_replicate = partial(PagedLayer, table, Storage.plain(storage))
