"""One layer's memory in a `PagedCache`, and the tensors that stand in for its content."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch

import splitfuse as sf
from splitfuse._core import block_size
from splitfuse._formats import FLOAT_FORMATS, SCALED_FORMATS, SKETCH_BLOCK, sketch_shape
from splitfuse.transformers.deferred import Deferred, resolve
from splitfuse.transformers.page_table import Step
from splitfuse.transformers.storage import Storage

_SLOTS_AT_A_TIME = 4096
_SKETCH = "sketch"
_Index = tuple[Any, ...]


class Encoding(NamedTuple):
    """What `KVCache.wrap` needs besides the arrays. Without names, each array has its own type."""

    dtype: str | None = None
    value_dtype: str | None = None
    rotate: bool = False
    key_center: torch.Tensor | None = None


class Pages:
    """One layer's keys and values, in tensors that longer ones replace as the pool grows."""

    def __init__(self, arrays: dict[str, Any], encoding: Encoding) -> None:
        """Together they are the arguments of `KVCache.wrap`."""
        self.arrays = arrays
        self.cache = cache = sf.KVCache.wrap(**arrays, **encoding._asdict())
        self.encoding = encoding._replace(dtype=cache.dtype, value_dtype=cache.value_dtype)
        self.num_pages, self.num_heads = cache.num_pages, cache.num_kv_heads
        self.head_dim, self.has_sketch = cache.head_dim, _SKETCH in arrays

    @staticmethod
    def allocate(
        shape: tuple[int, int, int, int],
        value_dim: int,
        storage: Storage,
        key_type: torch.dtype,
        *,
        sketch: bool = False,
    ) -> "Pages":
        """`shape` is that of the keys: [pages, heads, page_size, head_dim]."""
        dtype, value_dtype = storage.formats(key_type)
        if value_dim == 0:  # A layer of latents may have no values, but pages always do.
            value_dim, value_dtype = 1, "float32"
        arrays = _rows("key", shape, dtype) | _rows("value", (*shape[:3], value_dim), value_dtype)
        if sketch:
            arrays[_SKETCH] = _empty(sketch_shape(*shape), torch.uint8)
        return Pages(arrays, Encoding(dtype, value_dtype, storage.rotate, storage.key_center))

    def grown(self, num_pages: int) -> "Pages":
        arrays = self._blank_arrays(num_pages)
        for name, old in self.arrays.items():
            arrays[name][: len(old)] = old
        return Pages(arrays, self.encoding)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Pages":
        return self.grown(self.num_pages)

    def keys_in(self, slots: np.ndarray) -> torch.Tensor:
        """Float32 [slots, heads, dim]"""
        return torch.as_tensor(self.cache.read(slots)[0])

    def centered_on(self, center: torch.Tensor | None, slots: np.ndarray) -> "Pages":
        """New pages with the tokens in `slots`. Only heads whose centre moves are rounded again."""
        pages = Pages(self._blank_arrays(self.num_pages), self.encoding._replace(key_center=center))
        zero = torch.zeros(self.num_heads, self.head_dim, dtype=torch.float32)
        before, after = (zero if c is None else c for c in (self.encoding.key_center, center))
        unmoved = (before == after).all(1).nonzero()[:, 0].tolist()
        slots = np.unique(slots)  # Beams share theirs.
        for start in range(0, len(slots), _SLOTS_AT_A_TIME):
            some = slots[start : start + _SLOTS_AT_A_TIME]
            pages.cache.write(*self.cache.read(some), some)
        used = torch.from_numpy(np.unique(slots // self.cache.page_size))
        for name, old in self.arrays.items():
            for head in range(self.num_heads) if name.startswith("value") else unmoved:
                pages.arrays[name][used, head] = old[used, head]
        return pages

    def export(self, step: Step) -> dict[str, torch.Tensor]:
        """The step's tokens just as they are stored: [rows, tokens, heads, ...] of each array."""
        pages, places = _places(step, self.cache.page_size)
        return {
            name: _Tokens.of(*_token_index(name, array, pages, places))
            for name, array in self.arrays.items()
        }

    @staticmethod
    def holding(
        exported: dict[str, torch.Tensor],
        encoding: Encoding,
        step: Step,
        num_pages: int,
        page_size: int,
    ) -> "Pages":
        """New pages, with what `export` gave in the slots of `step`."""
        pages, places = _places(step, page_size)
        arrays = {}
        for name, tokens in exported.items():
            _, _, num_heads, *channels = tokens.shape
            if name == _SKETCH:
                head_dim = 8 * (channels[0] - 1)  # A word has eight channels, or else the scale.
                shape = sketch_shape(num_pages, num_heads, page_size, head_dim)
                arrays[name] = _empty(shape, torch.uint8)
            else:
                arrays[name] = _empty((num_pages, num_heads, page_size, *channels), tokens.dtype)
            view, index = _token_index(name, arrays[name], pages, places)
            view[index] = resolve(tokens)
        return Pages(arrays, encoding)

    def _blank_arrays(self, num_pages: int) -> dict[str, torch.Tensor]:
        return {
            name: _empty((num_pages, *old.shape[1:]), old.dtype)
            for name, old in self.arrays.items()
        }


class _Tokens(Deferred):
    """Copied out only when their turn comes, so that saving a cache does not double its memory."""

    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, array: torch.Tensor, index: _Index
    ) -> None:
        self._array, self._index = array, index

    @staticmethod
    def of(array: torch.Tensor, index: _Index) -> "_Tokens":
        shape = (*index[0].shape, array.shape[1], *array.shape[len(index) :])
        return _Tokens(shape, array.dtype, array, index)

    def compute(self) -> torch.Tensor:
        return self._array[self._index]


def _token_index(
    name: str, array: torch.Tensor, pages: torch.Tensor, places: torch.Tensor
) -> tuple[torch.Tensor, _Index]:
    """A view of an array, and the index that takes [rows, tokens, heads, ...] from it."""
    if name != _SKETCH:
        return array, (pages, slice(None), places)
    # A block of the sketch holds the first word of each of its keys, then the second, and so on.
    words = array.view(torch.int32)
    blocks = words.view(*words.shape[:2], -1, words.shape[3], SKETCH_BLOCK).transpose(3, 4)
    return blocks, (pages, slice(None), places // SKETCH_BLOCK, places % SKETCH_BLOCK)


def _rows(side: str, shape: tuple[int, ...], dtype: str) -> dict[str, torch.Tensor]:
    """The arrays of the keys or of the values. `shape` ends with a row's channels."""
    channels, elements = block_size(dtype)
    if shape[3] % channels != 0:
        raise ValueError(
            f"the model's {side}s have size {shape[3]}, but {dtype} needs a multiple of {channels}"
        )
    # Raw bytes for fp8 too, whose tensors PyTorch cannot unpickle.
    element = getattr(torch, dtype) if dtype in (*FLOAT_FORMATS, "int8") else torch.uint8
    arrays = {f"{side}s": _empty((*shape[:3], shape[3] // channels * elements), element)}
    if dtype in SCALED_FORMATS:
        arrays[f"{side}_scale"] = _empty(shape[:3], torch.float32)
    return arrays


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _places(step: Step, page_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    pages, places = np.divmod(step.slots(page_size), page_size)
    return torch.from_numpy(pages), torch.from_numpy(places)


class Stored:
    """Where a layer's keys and values are in one step. `length` counts all the layer's tokens."""

    __slots__ = ("__weakref__", "approximations", "cache", "length", "step")

    def __init__(
        self, cache: sf.KVCache, step: Step, length: int, approximations: dict[str, Any]
    ) -> None:
        self.cache, self.step, self.length = cache, step, length
        self.approximations = approximations

    def gather(self, side: int, dtype: torch.dtype) -> torch.Tensor:
        """Copies out the keys (side 0) or the values (side 1), as [batch, heads, tokens, dim]."""
        if self.approximations and side == 0 and self.step.start < self.step.end:
            warnings.warn(
                "approximate is True, but a layer's keys are copied out of their pages, so its "
                "attention stays exact; the model changes its cached keys, or its "
                'attn_implementation is not "splitfuse"',
                RuntimeWarning,
                stacklevel=1,
            )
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
        tokens = pages.export(step)
        self.cache = Pages.holding(tokens, pages.encoding, self.step, num_rows, num_keys).cache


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
