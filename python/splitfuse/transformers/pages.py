"""The pages behind `PagedCache`: who holds which, and one layer's memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

import splitfuse as sf
from splitfuse.transformers.deferred import Deferred


@dataclass(frozen=True, eq=False)
class Step:
    """The latest forward pass. Its keys are those from position `first_slot` to `end`."""

    start: int
    end: int
    first_slot: int
    slots: np.ndarray
    page_table: np.ndarray
    page_copies: tuple[np.ndarray, np.ndarray]


class PageTable:
    """The rows of a batch, all of one length, for the layers that have the same window."""

    def __init__(self, page_size: int, window: int | None, max_rollback: int) -> None:
        self.page_size, self.window, self.max_rollback = page_size, window, max_rollback
        self.reset()

    def reset(self) -> None:
        self.sequences = sf.Sequences(
            1, self.page_size, window=self.window, max_rollback=self.max_rollback
        )
        self.ids: list[int] = []
        self.length = 0
        self.step: Step | None = None

    def first_visible(self, position: int) -> int:
        """The first key that a query at `position` can see."""
        return 0 if self.window is None else max(0, position - self.window + 1)

    def step_for(self, start: int, num_rows: int, num_tokens: int) -> Step:
        """The first layer to come with new tokens finds pages for them, and the others follow."""
        if self.length == 0 and len(self.ids) != num_rows:
            self.reset()
            self.ids = [self.sequences.add() for _ in range(num_rows)]
        if num_rows != len(self.ids):
            raise ValueError(
                f"the batch has {num_rows} rows, but the cache holds {len(self.ids)}; "
                "call its batch_repeat_interleave, batch_select_indices or reset first"
            )
        if start == self.length:
            self.step = self._extend(num_tokens)
        if self.step is None or (start, start + num_tokens) != (self.step.start, self.step.end):
            raise ValueError(
                f"this layer has {start} tokens and others have {self.length}, as happens when a "
                "forward pass stops half way; call the cache's reset"
            )
        return self.step

    def _extend(self, num_tokens: int) -> Step:
        q_lens = [num_tokens] * len(self.ids)
        if not self.sequences.fits(self.ids, q_lens):
            held = self.sequences.num_pages - self.sequences.num_free_pages
            # Pages cost no memory until they are written, so the pool can afford to double.
            self.sequences.grow(2 * (held + len(self.ids) * (num_tokens // self.page_size + 2)))
        step = self.sequences.extend(self.ids, q_lens)
        start = self.length
        self.length += num_tokens
        first = self.first_visible(start)
        return Step(start, self.length, first, step.slots, step.page_table, step.page_copies)

    def can_truncate(self, length: int) -> bool:
        return all(self.sequences.resumable_length(row, length) == length for row in self.ids)

    def truncate(self, length: int) -> None:
        for row in self.ids:
            self.sequences.truncate(row, length)
        self.length, self.step = length, None

    def select(self, rows: list[int]) -> None:
        """Keeps these rows, in this order. One that is named twice shares its pages."""
        chosen = [self.sequences.fork(self.ids[row]) for row in rows]
        for row in self.ids:
            self.sequences.free(row)
        self.ids, self.step = chosen, None


class Pages:
    """One layer's keys and values, in tensors that longer ones replace as the pool grows."""

    def __init__(self, arrays: dict[str, Any]) -> None:
        """`arrays` are the arguments of `KVCache.wrap`."""
        self.arrays = arrays
        self.cache = sf.KVCache.wrap(**arrays)
        self.num_pages = len(arrays["keys"])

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


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


class Stored(NamedTuple):
    """Where a layer's keys and values are in one step."""

    cache: sf.KVCache
    step: Step

    def gather(self, side: int, dtype: torch.dtype) -> torch.Tensor:
        """Copies out the keys (side 0) or the values (side 1), as [batch, heads, tokens, dim]."""
        pages, rows = np.divmod(
            np.arange(self.step.first_slot, self.step.end), self.cache.page_size
        )
        slots = self.step.page_table[:, pages].astype(np.int64) * self.cache.page_size + rows
        states = self.cache.read(torch.from_numpy(slots.ravel()), dtype=dtype)[side]
        return torch.as_tensor(states).unflatten(0, slots.shape).transpose(1, 2).contiguous()


class PagedStates(Deferred):
    """A layer's keys or values, left in their pages."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, stored: Stored, side: int):
        self.stored, self.side = stored, side

    def compute(self) -> torch.Tensor:
        return self.stored.gather(self.side, self.dtype)


def stored_in_pages(key: torch.Tensor, value: torch.Tensor) -> Stored | None:
    """Where K and V lie, if they are just what a `PagedCache` returned."""
    if not (isinstance(key, PagedStates) and isinstance(value, PagedStates)):
        return None
    as_returned = key.stored is value.stored and (key.side, value.side) == (0, 1)
    return key.stored if as_returned and key.is_untouched and value.is_untouched else None
