"""Which pages the rows of a batch hold."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

import splitfuse as sf


@dataclass(frozen=True, eq=False)
class Step:
    """The keys from `first_slot` to `end`, of which those from `start` on are new."""

    start: int
    end: int
    first_slot: int
    page_table: np.ndarray

    def slots(self, page_size: int) -> np.ndarray:
        """[rows, keys]"""
        pages, places = np.divmod(np.arange(self.first_slot, self.end), page_size)
        return self.page_table[:, pages].astype(np.int64) * page_size + places


class PageTable:
    """Rows of one length. A table never changes: each operation returns another.

    Layers that go through the same operations get the same tables, and so share their plans. A
    layer that is treated differently, such as one for cross attention, parts from the others.
    """

    # How the latest extension is carried out.
    step: Step
    new_slots: np.ndarray
    page_copies: tuple[np.ndarray, np.ndarray] | None
    overwrites: bool  # Whether it may write where earlier keys lie.

    def __init__(self, page_size: int, window: int | None, max_rollback: int) -> None:
        self.page_size, self.window, self.max_rollback = page_size, window, max_rollback
        self.num_pages = self.length = 0
        self.rows: list[int] = []
        self._sequences = sf.Sequences(1, page_size, window=window, max_rollback=max_rollback)
        self._pages = np.empty((0, 0), np.int32)
        self._has_dropped_keys = False
        self._successors: WeakValueDictionary[Any, PageTable] = WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the settings: a layer saves its own tokens, and finds pages for them on loading."""
        return PageTable, (self.page_size, self.window, self.max_rollback)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PageTable":
        return self

    def first_visible(self, position: int) -> int:
        """The first key that a query at `position` can see."""
        return 0 if self.window is None else max(0, position - self.window + 1)

    @cached_property
    def visible(self) -> Step:
        """The keys that the next token will see."""
        return Step(self.length, self.length, self.first_visible(self.length), self._pages)

    @property
    def held(self) -> Step:
        """All the keys whose pages have not been released."""
        num_released = int((self._pages < 0).cumprod(1).sum(1).max(initial=0))
        return Step(self.length, self.length, num_released * self.page_size, self._pages)

    @property
    def retained(self) -> Step:
        """The visible keys, and those that a rollback may need.

        They start with a page, since a key's place in its page has a say in the rounding.
        """
        needed = self.first_visible(self.length - self.max_rollback)
        first = max(needed - needed % self.page_size, self.held.first_slot)
        return Step(self.length, self.length, first, self._pages)

    def extended(self, num_rows: int, num_tokens: int) -> "PageTable":
        table = self._successors.get((num_rows, num_tokens))
        if table is None:
            if self.rows and num_rows != len(self.rows):
                raise ValueError(
                    f"the batch has {num_rows} rows, but the cache holds {len(self.rows)}; "
                    "call its batch_repeat_interleave, batch_select_indices or reset first"
                )
            table = self._copy()
            table._extend(num_rows, num_tokens)
            self._successors[num_rows, num_tokens] = table
        return table

    def can_truncate(self, length: int) -> bool:
        return all(self._sequences.resumable_length(row, length) == length for row in self.rows)

    def truncated(self, length: int) -> "PageTable":
        table = self._successors.get(("truncated", length))
        if table is None:
            table = self._copy()
            for row in self.rows:
                table._sequences.truncate(row, length)
            table.length, table._has_dropped_keys = length, True
            self._successors["truncated", length] = table
        return table

    def selected(self, indices: list[int]) -> "PageTable":
        """Keeps these rows, in this order. One that is named twice shares its pages."""
        table = self._successors.get(("selected", tuple(indices)))
        if table is None:
            table = self._copy()
            table.rows = [table._sequences.fork(self.rows[index]) for index in indices]
            for row in self.rows:
                table._sequences.free(row)
            table._pages, table._has_dropped_keys = self._pages[indices], True
            self._successors["selected", tuple(indices)] = table
        return table

    def _copy(self) -> "PageTable":
        table = object.__new__(PageTable)
        vars(table).update(vars(self))
        vars(table).pop("visible", None)
        table._sequences = copy.copy(self._sequences)
        table._successors = WeakValueDictionary()
        return table

    def _extend(self, num_rows: int, num_tokens: int) -> None:
        sequences, size = self._sequences, self.page_size
        self.rows = self.rows or [sequences.add() for _ in range(num_rows)]
        q_lens = [num_tokens] * num_rows
        if not sequences.fits(self.rows, q_lens):
            held = sequences.num_pages - sequences.num_free_pages
            # Pages cost no memory until they are written, so the pool can afford to double.
            sequences.grow(2 * (held + num_rows * (num_tokens // size + 2)))
        step = sequences.extend(self.rows, q_lens)
        start, end = self.length, self.length + num_tokens
        takes_a_page = (start - 1) // size != (end - 1) // size

        self.length, self.num_pages, self._pages = end, sequences.num_pages, step.page_table
        self.step = Step(start, end, self.first_visible(start), self._pages)
        self.new_slots = step.slots
        self.page_copies = step.page_copies if len(step.page_copies[0]) > 0 else None
        self.overwrites = self._has_dropped_keys or (takes_a_page and self.window is not None)
        self._has_dropped_keys &= num_tokens == 0
