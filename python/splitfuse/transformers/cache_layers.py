"""The layers of `PagedCache`. Each behaves like the stock layer that it replaces."""

import copy
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from splitfuse._formats import FLOAT_FORMATS, SKETCH_BLOCK
from splitfuse.transformers import centers
from splitfuse.transformers.deferred import resolve
from splitfuse.transformers.page_table import PageTable, Step
from splitfuse.transformers.pages import Encoding, PagedStates, Pages, Stored
from splitfuse.transformers.storage import Storage
from splitfuse.transformers.tensors import by_token, of_one_type

_KEYS, _VALUES = 0, 1
# The library skips nothing among fewer keys.
_FEWEST_KEYS_TO_SKIP = 2048
# The attributes of a `PagedLayer` itself. Any other belongs to the stock layer that it replaces.
_OURS = {"_empty_table", "storage", "table", "pages", "is_initialized", "_num_forgotten", "_lent"}
_OURS |= {"_shown", "dtype", "_value_type", "device", "_value_dim"}


class Snapshot(NamedTuple):
    """A layer's live tokens, without the pages, most of which were never written."""

    first_position: int
    key_type: torch.dtype  # Both as the model gave them.
    value_type: torch.dtype
    value_dim: int
    encoding: Encoding
    tokens: dict[str, torch.Tensor]  # From `Pages.export`.


class PagedLayer(DynamicLayer):
    """Keys and values in pages. `table` says which row of the batch holds which."""

    is_croppable = True

    def __init__(self, empty_table: PageTable, storage: Storage) -> None:
        self._empty_table, self.storage = empty_table, storage
        PagedLayer.reset(self)

    def reset(self) -> None:
        self.table = self._empty_table
        self.pages: Pages | None = None
        self.is_initialized = False
        self._num_forgotten = 0  # Tokens that came before the table's first.
        self._lent: WeakSet[Stored] = WeakSet()  # What is behind the tensors that we gave out.
        self._shown: list[Any] | None = None  # `keys` and `values`, once somebody has asked.

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.dtype, self._value_type = key_states.dtype, value_states.dtype
        self.device = key_states.device
        self.is_initialized = True

    @torch.compiler.disable
    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Stores the new tokens, and returns stand-ins for all that they can see."""
        if self._shown is not None:
            self._store_edits()
        if self.pages is None:
            self.pages = self._allocate(key_states, value_states)
        pages = self.pages
        num_rows, num_heads, num_tokens, head_dim = key_states.shape
        given = (num_heads, head_dim, value_states.shape[3])
        if given != (held := (pages.num_heads, pages.head_dim, self._value_dim)):
            raise ValueError(
                f"this cache is of another model: its KV heads, key size and value size are "
                f"{held}, but the model's are {given}"
            )
        table = self.table.extended(num_rows, num_tokens)
        if self.storage.chooses_center:
            pages = self.pages = self._with_reviewed_center(pages, key_states)
        if table.overwrites:
            for stored in self._lent:
                stored.move_out_of(pages)
            self._lent.clear()
        if pages.num_pages < table.num_pages:
            pages = self.pages = pages.grown(table.num_pages)
        if table.page_copies is not None:
            pages.cache.copy_pages(*table.page_copies)
        values = value_states if self._value_dim > 0 else key_states[..., :1]
        pages.cache.write(*of_one_type(by_token(key_states), by_token(values)), table.new_slots)
        self.table = table
        return self._stand_ins(pages, table.step, key_states.dtype, value_states.dtype)

    def _allocate(self, keys: torch.Tensor, values: torch.Tensor) -> Pages:
        if keys.ndim != 4 or keys.shape[:3] != values.shape[:3]:
            raise ValueError(
                "PagedCache holds keys and values of [batch, heads, tokens, dim], but this model "
                f"stores {list(keys.shape)} and {list(values.shape)}; use its default cache"
            )
        PagedLayer.lazy_initialization(self, keys, values)
        shape = (1, keys.shape[1], self.table.page_size, keys.shape[3])
        self._value_dim = values.shape[3]
        sketch = self._takes_sketch(keys.shape[3])
        return Pages.allocate(shape, self._value_dim, self.storage, keys.dtype, sketch=sketch)

    def _takes_sketch(self, head_dim: int) -> bool:
        window = self.table.window
        if not self.storage.skip_mass or (window is not None and window < _FEWEST_KEYS_TO_SKIP):
            return False
        if head_dim % SKETCH_BLOCK != 0:
            warnings.warn(
                f"approximate is True, but the model's keys have size {head_dim}, and skipping "
                f"them needs a multiple of {SKETCH_BLOCK}; decoding stays exact",
                RuntimeWarning,
                stacklevel=1,
            )
        return head_dim % SKETCH_BLOCK == 0

    def _with_reviewed_center(self, pages: Pages, new_keys: torch.Tensor) -> Pages:
        table, start = self.table, self.get_seq_length()
        if pages.encoding.dtype in FLOAT_FORMATS and not pages.has_sketch:
            return pages
        if not centers.is_review_due(start, start + new_keys.shape[2], table.window):
            return pages
        visible, new = table.visible.slots(table.page_size), resolve(new_keys).transpose(1, 2)
        center = centers.review(pages, visible, new)
        if center is pages.encoding.key_center:
            return pages
        return pages.centered_on(center, table.held.slots(table.page_size))

    def _stand_ins(
        self, pages: Pages, step: Step, key_type: torch.dtype, value_type: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        approximations = self.storage.approximations(pages.has_sketch)
        stored = Stored(pages.cache, step, self._num_forgotten + step.end, approximations)
        self._lent.add(stored)
        shape = (len(step.page_table), pages.num_heads, step.end - step.first_slot)
        return (
            PagedStates((*shape, pages.head_dim), key_type, stored, _KEYS),
            PagedStates((*shape, self._value_dim), value_type, stored, _VALUES),
        )

    # ---- `keys` and `values`, which a caller may read, change in place or replace ----

    @property
    def keys(self) -> torch.Tensor | None:
        return self._show()[_KEYS]

    @keys.setter
    def keys(self, states: torch.Tensor | None) -> None:
        self._show()[_KEYS] = states

    @property
    def values(self) -> torch.Tensor | None:
        return self._show()[_VALUES]

    @values.setter
    def values(self, states: torch.Tensor | None) -> None:
        self._show()[_VALUES] = states

    @torch.compiler.disable
    def _show(self) -> list[Any]:
        if self._shown is None:
            self._shown = self._content()
        return self._shown

    def _content(self) -> list[Any]:
        if self.pages is not None and self.table.rows:
            visible = self.table.visible
            return [*self._stand_ins(self.pages, visible, self.dtype, self._value_type)]
        if self.is_initialized:
            return [torch.empty(0, dtype=self.dtype), torch.empty(0, dtype=self._value_type)]
        return [None, None]

    @torch.compiler.disable
    def _store_edits(self) -> None:
        """Starts again from `keys` and `values`, if they are no longer what the pages hold."""
        shown = self._shown
        if shown is None or all(map(_is_unchanged, shown, self._content())):
            self._shown = None
            return
        keys, values = shown
        length = self.get_seq_length()
        if _num_tokens(keys) != _num_tokens(values):
            raise ValueError(
                f"a layer of PagedCache was given {_num_tokens(keys)} keys, "
                f"but {_num_tokens(values)} values"
            )
        PagedLayer.reset(self)
        if _num_tokens(keys) > 0:
            PagedLayer.update(self, keys, values)
            self._num_forgotten = max(0, length - self.table.length)

    # ---- Lengths ----

    def get_seq_length(self) -> int:
        if self._shown is not None and not self.is_sliding:
            return _num_tokens(self._shown[_KEYS])
        return self._num_forgotten + self.table.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        length = self.get_seq_length()
        first = self.table.first_visible(length)
        return length + query_length - first, first

    def length_after_crop(self, tokens_to_remove: int) -> int:
        """The table's length afterwards. Raises if `crop` would."""
        count = -int(tokens_to_remove)
        if count < 0:
            raise ValueError(f"tokens_to_remove is {-count}, but must be negative or 0")
        self._store_edits()
        length = max(0, self.table.length - count)
        needs_forgotten = (
            self.table.first_visible(self._num_forgotten + length) < self._num_forgotten
        )
        if count > 0 and (needs_forgotten or not self.table.can_truncate(length)):
            raise ValueError(
                f"cannot take back {count} tokens: the keys behind the sliding window are "
                f"gone; make the cache with a max_rollback above {self.table.max_rollback}"
            )
        return length

    def crop(self, tokens_to_remove: int) -> None:
        length = self.length_after_crop(tokens_to_remove)
        if length == 0:
            self.table, self.pages = self._empty_table, None
        elif length < self.table.length:
            self.table = self.table.truncated(length)

    # ---- Rows. Nothing moves in the pages when they are chosen or repeated. ----

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._select(lambda rows: rows[beam_idx])

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._select(lambda rows: rows[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select(lambda rows: rows.repeat_interleave(repeats))

    def _select(self, choose: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._store_edits()
        if self.table.length > 0:
            self.table = self.table.selected(choose(torch.arange(len(self.table.rows))).tolist())

    # ---- Copies ----

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedLayer":
        layer = object.__new__(type(self))
        layer.__dict__.update(copy.deepcopy(self._own_state(), memo), _lent=WeakSet())
        return layer

    def __reduce__(self) -> tuple[Any, ...]:
        snapshot = self.snapshot()
        if snapshot is not None:
            tokens = {name: resolve(array) for name, array in snapshot.tokens.items()}
            snapshot = snapshot._replace(tokens=tokens)
        state = self._own_state() | {"table": self._empty_table, "pages": None}
        return _blank_layer, (stock_class(type(self)),), (state, snapshot)

    def __setstate__(self, saved: tuple[dict[str, Any], Any]) -> None:
        state, snapshot = saved
        self.__dict__.update(state, _lent=WeakSet())
        if "_stored_type" in state:  # An older pickle, with its bare tokens.
            self.storage = Storage.plain(self.__dict__.pop("_stored_type"))
            if snapshot is not None:
                self._hold(snapshot, Encoding())
        elif snapshot is not None:
            self.restore(snapshot)

    def snapshot(self) -> Snapshot | None:
        """None without tokens. It reads the pages, and so is good only until the next change."""
        self._store_edits()
        if self.pages is None or not self.table.rows or self.table.length == 0:
            return None
        retained = self.table.retained
        return Snapshot(
            self._num_forgotten + retained.first_slot,
            self.dtype,
            self._value_type,
            self._value_dim,
            self.pages.encoding,
            self.pages.export(retained),
        )

    def restore(self, snapshot: Snapshot) -> None:
        """Only for an empty layer."""
        self._num_forgotten, self._value_dim = snapshot.first_position, snapshot.value_dim
        self.dtype, self._value_type = snapshot.key_type, snapshot.value_type
        self.device, self.is_initialized = torch.device("cpu"), True
        self._hold(snapshot.tokens, snapshot.encoding)

    def _hold(self, tokens: dict[str, torch.Tensor], encoding: Encoding) -> None:
        table = self.table = self.table.extended(*tokens["keys"].shape[:2])
        self.pages = Pages.holding(tokens, encoding, table.step, table.num_pages, table.page_size)

    def stock_state(self) -> dict[str, Any]:
        """What the stock layer keeps beside K and V, such as an indexer's keys."""
        return {name: value for name, value in vars(self).items() if name not in _OURS}

    def _own_state(self) -> dict[str, Any]:
        self._store_edits()
        return {name: value for name, value in vars(self).items() if name != "_lent"}


class PagedWindowLayer(PagedLayer, DynamicSlidingWindowLayer):
    """Reuses the pages that have fallen behind its window."""

    @property
    def cumulative_length(self) -> int:
        return self.get_seq_length()

    @cumulative_length.setter
    def cumulative_length(self, length: int) -> None:
        self._store_edits()
        if length < self.table.length:
            raise ValueError(
                f"cumulative_length is {length}, but this layer of PagedCache holds "
                f"{self.table.length} tokens; call crop"
            )
        self._num_forgotten = length - self.table.length


def can_replace(stock: Any) -> bool:
    """Whether a layer leaves K and V to the plain dynamic layers, whatever it keeps beside them."""
    base = (
        DynamicSlidingWindowLayer if isinstance(stock, DynamicSlidingWindowLayer) else DynamicLayer
    )
    return all(
        getattr(type(stock), name, None) is getattr(base, name)
        for name in ("update", "lazy_initialization", "get_seq_length", "get_mask_sizes")
    )


def replacement(stock: Any, empty_table: PageTable, storage: Storage) -> PagedLayer:
    """A paged layer with the settings of `stock`, which must be empty."""
    layer = _blank_layer(type(stock))
    ours = ("keys", "values", "cumulative_length")
    layer.__dict__.update({name: value for name, value in vars(stock).items() if name not in ours})
    PagedLayer.__init__(layer, empty_table, storage)
    return layer


def _blank_layer(stock: type) -> PagedLayer:
    return object.__new__(_paged_class(stock))


@cache
def _paged_class(stock: type) -> type[PagedLayer]:
    """Puts pages underneath a layer that keeps more than K and V, such as an indexer's keys."""
    paged = PagedWindowLayer if issubclass(stock, DynamicSlidingWindowLayer) else PagedLayer
    if issubclass(paged, stock):
        return paged
    # A class that inherits a `_layer_type` would take the stock one's place in every cache.
    return type(f"Paged{stock.__name__}", (stock, paged), {"_layer_type": None})


def stock_class(paged: type) -> type:
    return next(base for base in paged.__mro__ if not issubclass(base, PagedLayer))


def _num_tokens(states: torch.Tensor | None) -> int:
    return 0 if states is None or states.ndim < 4 else states.shape[-2]


def _is_unchanged(shown: torch.Tensor | None, held: torch.Tensor | None) -> bool:
    if shown is None or held is None:
        return shown is held
    if isinstance(shown, PagedStates) and isinstance(held, PagedStates) and shown.is_untouched:
        ours, theirs = held.stored, shown.stored
        if theirs.cache is ours.cache and theirs.step is ours.step and shown.side == held.side:
            return True
    return torch.equal(resolve(shown), resolve(held))
