"""A Transformers cache that keeps K and V in pages, so that a step copies only its own tokens."""

import inspect
from functools import cache, partial

import torch
from transformers import DynamicCache, GenerationMixin, PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin

from splitfuse.transformers.cache_layers import PagedLayer, can_replace, replacement
from splitfuse.transformers.page_table import PageTable

# What `generate` and `forward` call a cache. The name changed after Transformers 5.19.
CACHE_KEYWORD = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)
_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "int8")}


class PagedCache(DynamicCache):
    """Takes the place of `DynamicCache(config=config)`, and grows as needed.

    Args:
        config: The model's configuration.
        dtype: float32, bfloat16, float16 or int8, by name or as a torch type, whatever the type of
            the weights. By default that of the keys which the model gives.
        page_size: Tokens in a page. Beams share whole pages.
        max_rollback: Tokens that `crop` can always take back from a layer with a sliding window,
            whose older pages are reused.
        offloading: Must be false. Some models pass it when they make a cache of the same class.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        dtype: torch.dtype | str | None = None,
        *,
        page_size: int = 128,
        max_rollback: int = 256,
        offloading: bool = False,
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config is a {type(config).__name__}, but must be a model's config")
        stored_type = _DTYPES.get(str(dtype).removeprefix("torch."))
        if dtype is not None and stored_type is None:
            raise ValueError(f"dtype is {dtype}, but must be one of {', '.join(_DTYPES)}")
        if offloading:
            raise ValueError("offloading is True, but PagedCache always stays on the CPU")

        super().__init__(config=config)
        empty_table = cache(lambda window: PageTable(page_size, window, max_rollback))
        for index, layer in enumerate(self.layers):
            if can_replace(layer):
                window = getattr(layer, "sliding_window", None)
                self.layers[index] = replacement(layer, empty_table(window), stored_type)
            elif isinstance(layer, CacheLayerMixin):
                raise ValueError(
                    f"layer {index} needs a {type(layer).__name__}, which PagedCache cannot "
                    "replace; use the model's default cache"
                )
        # Some models have more layers of attention than their configuration lists.
        self.layer_class_to_replicate = partial(PagedLayer, empty_table(None), stored_type)

    def crop(self, tokens_to_remove: int) -> None:
        """Takes back the last tokens. As everywhere in Transformers, the count is negative."""
        for layer in self.layers:  # If one layer refuses, none must have changed.
            if isinstance(layer, PagedLayer):
                layer.length_after_crop(tokens_to_remove)
        super().crop(int(tokens_to_remove))
