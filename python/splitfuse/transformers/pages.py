"""One layer's memory in a `PagedCache`, and the tensors that stand in for its content."""

from typing import Any

import numpy as np
import torch

import splitfuse as sf
from splitfuse.transformers.deferred import Deferred
from splitfuse.transformers.page_table import Step


class Pages:
    """One layer's keys and values, in tensors that longer ones replace as the pool grows."""

    def __init__(self, arrays: dict[str, Any]) -> None:
        """`arrays` are the arguments of `KVCache.wrap`."""
        self.arrays = arrays
        self.cache = sf.KVCache.wrap(**arrays)
        self.num_pages, self.num_heads, _, self.head_dim = arrays["keys"].shape

    @staticmethod
    def allocate(shape: tuple[int, int, int, int], value_dim: int, dtype: torch.dtype) -> "Pages":
        """`shape` is that of the keys: [pages, heads, page_size, head_dim]."""
        arrays = {"keys": _empty(shape, dtype), "values": _empty((*shape[:3], value_dim), dtype)}
        if dtype == torch.int8:
            arrays |= {
                f"{side}_scale": _empty(shape[:3], torch.float32) for side in ("key", "value")
            }
        return Pages(arrays)

    def grown(self, num_pages: int) -> "Pages":
        arrays = {}
        for name, old in self.arrays.items():
            arrays[name] = _empty((num_pages, *old.shape[1:]), old.dtype)
            arrays[name][: len(old)] = old
        return Pages(arrays)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Pages":
        return self.grown(self.num_pages)

    def export(self, step: Step) -> dict[str, torch.Tensor]:
        """The step's tokens just as they are stored: [rows, tokens, heads, ...] of each array."""
        pages, places = _places(step, self.cache.page_size)
        return {name: array[pages, :, places] for name, array in self.arrays.items()}

    @staticmethod
    def holding(
        exported: dict[str, torch.Tensor], step: Step, num_pages: int, page_size: int
    ) -> "Pages":
        """New pages, with what `export` gave in the slots of `step`."""
        pages, places = _places(step, page_size)
        arrays = {}
        for name, tokens in exported.items():
            _, _, num_heads, *channels = tokens.shape
            arrays[name] = _empty((num_pages, num_heads, page_size, *channels), tokens.dtype)
            arrays[name][pages, :, places] = tokens
        return Pages(arrays)


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _places(step: Step, page_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    pages, places = np.divmod(step.slots(page_size), page_size)
    return torch.from_numpy(pages), torch.from_numpy(places)


class Stored:
    """Where a layer's keys and values are in one step. `length` counts all the layer's tokens."""

    __slots__ = ("__weakref__", "cache", "length", "step")

    def __init__(self, cache: sf.KVCache, step: Step, length: int) -> None:
        self.cache, self.step, self.length = cache, step, length

    def gather(self, side: int, dtype: torch.dtype) -> torch.Tensor:
        """Copies out the keys (side 0) or the values (side 1), as [batch, heads, tokens, dim]."""
        slots = self.step.slots(self.cache.page_size)
        states = self.cache.read(torch.from_numpy(slots.ravel()), dtype=dtype)[side]
        return torch.as_tensor(states).unflatten(0, slots.shape).transpose(1, 2).contiguous()

    def move_out_of(self, pages: Pages) -> None:
        """Takes a copy of its tokens, since their slots are about to be reused."""
        step = self.step
        if self.cache is not pages.cache or step.end == step.first_slot:
            return
        num_rows, num_keys = len(step.page_table), step.end - step.first_slot
        page_each = np.arange(num_rows, dtype=np.int32)[:, None]
        self.step = Step(step.start - step.first_slot, num_keys, 0, page_each)
        self.cache = Pages.holding(pages.export(step), self.step, num_rows, num_keys).cache


class PagedStates(Deferred):
    """A layer's keys or values, left in their pages."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, stored: Stored, side: int):
        self.stored, self.side = stored, side

    def compute(self) -> torch.Tensor:
        if self.numel() == 0:
            return torch.empty(self.shape, dtype=self.dtype)
        return self.stored.gather(self.side, self.dtype)


def stored_in_pages(key: torch.Tensor, value: torch.Tensor) -> Stored | None:
    """Where K and V lie, if they are just what a `PagedCache` returned."""
    if not (isinstance(key, PagedStates) and isinstance(value, PagedStates)):
        return None
    as_returned = key.stored is value.stored and (key.side, value.side) == (0, 1)
    return key.stored if as_returned and key.is_untouched and value.is_untouched else None
