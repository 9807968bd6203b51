"""A Transformers cache that keeps K and V in pages, so that a step copies only its own tokens."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from splitfuse.transformers.pages import PagedStates, Pages, PageTable, Stored
from splitfuse.transformers.tensors import by_token, of_one_type

# What `generate` and `forward` call a cache. The name changed after Transformers 5.19.
CACHE_KEYWORD = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)
_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "int8")}


class PagedCache(Cache):
    """Takes the place of `DynamicCache(config=config)`, and grows as needed.

    Args:
        config: The model's configuration.
        dtype: float32, bfloat16, float16 or int8, by name or as a torch type, whatever the type of
            the weights. By default that of the keys which the model gives.
        page_size: Tokens in a page. Beams share whole pages.
        max_rollback: Tokens that `crop` can always take back from a layer with a sliding window,
            whose older pages are reused.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        dtype: torch.dtype | str | None = None,
        *,
        page_size: int = 128,
        max_rollback: int = 256,
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config is a {type(config).__name__}, but must be a model's config")
        stored_type = _DTYPES.get(str(dtype).removeprefix("torch."))
        if dtype is not None and stored_type is None:
            raise ValueError(f"dtype is {dtype}, but must be one of {', '.join(_DTYPES)}")

        self._tables: dict[int | None, PageTable] = {}
        layers = DynamicCache(config=config).layers
        for index, layer in enumerate(layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                window = getattr(layer, "sliding_window", None)
                if window not in self._tables:
                    self._tables[window] = PageTable(page_size, window, max_rollback)
                layers[index] = _PagedLayer(self._tables[window], stored_type)
            elif isinstance(layer, CacheLayerMixin):
                raise ValueError(
                    f"layer {index} needs a {type(layer).__name__}, which PagedCache cannot "
                    "replace; use the model's default cache"
                )
        super().__init__(layers=layers)

    def crop(self, tokens_to_remove: int) -> None:
        """Takes back the last tokens. As everywhere in Transformers, the count is negative."""
        count = -int(tokens_to_remove)
        if count < 0:
            raise ValueError(f"tokens_to_remove is {-count}, but must be negative or 0")
        lengths = {table: max(0, table.length - count) for table in self._tables.values()}
        for table, length in lengths.items():
            if not table.can_truncate(length):
                raise ValueError(
                    f"cannot take back {count} tokens: the keys behind the sliding window are "
                    f"gone; make the cache with a max_rollback above {table.max_rollback}"
                )
        super().crop(-count)
        for table, length in lengths.items():
            table.truncate(length)

    def reset(self) -> None:
        super().reset()
        for table in self._tables.values():
            table.reset()

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._select(lambda rows: rows[beam_idx])
        super().reorder_cache(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._select(lambda rows: rows[indices])
        super().batch_select_indices(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select(lambda rows: rows.repeat_interleave(repeats))
        super().batch_repeat_interleave(repeats)

    def _select(self, choose: Callable[[torch.Tensor], torch.Tensor]) -> None:
        for table in self._tables.values():
            if table.length > 0:
                table.select(choose(torch.arange(len(table.ids))).tolist())


class _PagedLayer(CacheLayerMixin):
    """One layer's pages. Which row holds which is the business of a table that layers share."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, table: PageTable, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.table, self.stored_type = table, dtype
        self.is_sliding = table.window is not None
        self.reset()

    def reset(self) -> None:
        self.pages: Pages | None = None
        self.length = 0
        self.is_initialized = False

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> Pages:
        _, num_heads, _, head_dim = key_states.shape
        shape = (self.table.sequences.num_pages, num_heads, self.table.page_size, head_dim)
        dtype = self.stored_type or key_states.dtype
        self.pages = Pages.allocate(shape, value_states.shape[-1], dtype)
        self.is_initialized = True
        return self.pages

    @torch.compiler.disable
    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Stores the new tokens, and returns stand-ins for all that they can see."""
        num_rows, num_heads, num_tokens, head_dim = key_states.shape
        step = self.table.step_for(self.length, num_rows, num_tokens)
        pages = self.pages or self.lazy_initialization(key_states, value_states)
        if pages.num_pages < self.table.sequences.num_pages:
            pages = self.pages = pages.grown(self.table.sequences.num_pages)
        if len(step.page_copies[0]) > 0:
            pages.cache.copy_pages(*step.page_copies)
        pages.cache.write(*of_one_type(by_token(key_states), by_token(value_states)), step.slots)
        self.length = step.end

        stored = Stored(pages.cache, step)
        shape = (num_rows, num_heads, step.end - step.first_slot)
        return (
            PagedStates((*shape, head_dim), key_states.dtype, stored, 0),
            PagedStates((*shape, value_states.shape[-1]), value_states.dtype, stored, 1),
        )

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self.table.first_visible(self.length)
        return self.length + query_length - first, first

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.table.window or -1

    def crop(self, tokens_to_remove: int) -> None:
        self.length = max(0, self.length + tokens_to_remove)

    def reorder_cache(self, rows: Any) -> None:
        """Nothing moves in the pages when rows are chosen or repeated."""

    batch_select_indices = batch_repeat_interleave = reorder_cache
