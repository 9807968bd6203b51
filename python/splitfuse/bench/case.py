"""The shape of one attention call, and the least work that it takes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal, NamedTuple

from splitfuse._core import block_size
from splitfuse._formats import FORMATS, QUANTIZED_FORMATS, SCALED_FORMATS, describe_pair

ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2} | dict.fromkeys(QUANTIZED_FORMATS, 1)
FLOAT_TYPES = ("float32", "bfloat16", "float16")
LAYOUTS = ("HND", "NHD")
ACCURACY_PROMISE = {"float32": 2e-5, "float16": 2**-10, "bfloat16": 2**-7}
ACCURACY_PROMISE |= dict.fromkeys(QUANTIZED_FORMATS, 2**-7)
# The row errors that docs/sparse.md states for the approximations.
_APPROXIMATE_ON_NORMAL, _APPROXIMATE_ON_OTHERS = 0.05, 0.25

# A request with at most this many new tokens is bound by memory, as decoding is.
_DECODE_TOKENS = 16
_SCALE_BYTES = 4


class Request(NamedTuple):
    q_len: int
    kv_len: int


def requests(count: int, q_len: int, kv_len: int) -> tuple[Request, ...]:
    return (Request(q_len, kv_len),) * count


def row_elements(dtype: str, channels: int) -> int:
    """The length of a row in the array that stores it."""
    per_block, elements = block_size(dtype)
    return channels // per_block * elements


@dataclass(frozen=True)
class Case:
    """An attention call. The defaults are those of every workload."""

    requests: tuple[Request, ...]
    q_heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    value_dim: int | None = None
    dtype: str = "bfloat16"
    kv_dtype: str | None = None
    #: The format of the values alone.
    value_dtype: str | None = None
    page_size: int = 128
    layout: str = "HND"
    #: If not, splitfuse is called through the SDPA drop-in, and has no cache.
    causal: bool = True
    window: int | None = None
    sinks: int = 0
    values_in_keys: bool = False
    #: Leading keys that all requests hold in the same pages.
    prefix: int = 0
    #: How many keys each request attends to, at random; or how many the indexer picks.
    selected: int | None = None
    #: "captured" is one layer of a model. With "layers", each request is another layer.
    #: "heads" come from all its layers, and fit any shape.
    values: Literal["normal", "peaked", "captured", "layers", "heads"] = "normal"
    #: The model that captured values come from.
    model: str = ""
    #: Reuse one cache for every call even in decode, so that it stays in the CPU's caches.
    hot: bool = False

    # How splitfuse is called. Peers ignore these.
    call: Literal["step", "attention", "plan", "select_keys"] = "step"
    share_prefixes: bool = False
    single_thread: bool = False
    rotate: bool = False
    skip_mass: float = 0.0
    products: Literal["exact", "int8"] = "exact"

    def __post_init__(self) -> None:
        for q_len, kv_len in self.requests:
            if min(q_len, kv_len) < 1 or (self.causal and q_len > kv_len):
                raise ValueError(
                    f"a request has {q_len} new tokens and {kv_len} keys, but needs at least one "
                    "new token, and its keys count the new tokens"
                )
        for name in ("q_heads", "kv_heads", "head_dim", "value_dim", "page_size", "window"):
            if (size := getattr(self, name)) is not None and size < 1:
                raise ValueError(f"{name} is {size}, but must be at least 1")
        for name, value, allowed in (
            ("dtype", self.dtype, FLOAT_TYPES),
            ("kv_dtype", self.cache_dtype, FORMATS),
            ("value_dtype", self.formats[1], FORMATS),
            ("layout", self.layout, LAYOUTS),
        ):
            if value not in allowed:
                raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(allowed)}")
        for name, size in zip(self.formats, (self.head_dim, self.v_dim), strict=True):
            if size % (channels := block_size(name)[0]):
                raise ValueError(
                    f"a head has size {size}, but {name} needs a multiple of {channels}"
                )
        if self.q_heads % self.kv_heads:
            raise ValueError(
                f"q_heads ({self.q_heads}) must be a multiple of kv_heads ({self.kv_heads})"
            )
        if self.values_in_keys and self.v_dim > self.head_dim:
            raise ValueError(
                f"value_dim ({self.v_dim}) must be at most head_dim ({self.head_dim}) "
                "where the values lie in the keys"
            )
        if self.prefix and (self.prefix % self.page_size or self.window):
            raise ValueError(
                f"a shared prefix of {self.prefix} keys needs a page_size that divides it, "
                "and no window"
            )
        if not self.causal and (self.window or self.formats != (self.dtype, self.dtype)):
            raise ValueError("an encoder takes no window, and its keys have the query's type")
        if self.selected and (self.window or self.prefix or self.sinks or not self.decode_only):
            raise ValueError(
                f"{self.selected} selected keys need requests of one new token, with no window, "
                "prefix or sinks"
            )

    @property
    def is_indexer(self) -> bool:
        return self.call == "select_keys"

    @property
    def group(self) -> int:
        return self.q_heads // self.kv_heads

    @property
    def v_dim(self) -> int:
        return self.value_dim or self.head_dim

    @property
    def cache_dtype(self) -> str:
        return self.kv_dtype or self.dtype

    @property
    def formats(self) -> tuple[str, str]:
        """Those of keys and values."""
        return self.cache_dtype, self.value_dtype or self.cache_dtype

    @property
    def is_quantized(self) -> bool:
        return any(name in QUANTIZED_FORMATS for name in self.formats)

    @property
    def is_approximate(self) -> bool:
        return self.skip_mass > 0 or self.products != "exact"

    @property
    def decode_only(self) -> bool:
        return all(request.q_len == 1 for request in self.requests)

    @property
    def cold(self) -> bool:
        """Whether each call must find its keys and values in main memory."""
        return not self.hot and any(request.q_len <= _DECODE_TOKENS for request in self.requests)

    @property
    def promised_error(self) -> float:
        if self.is_approximate:
            return _APPROXIMATE_ON_NORMAL if self.values == "normal" else _APPROXIMATE_ON_OTHERS
        return max(ACCURACY_PROMISE[name] for name in (self.dtype, *self.formats))

    def first_stored(self, request: Request) -> int:
        """The position of a request's first own key. A server frees those behind the window."""
        if self.window is None:
            return self.prefix
        return max(0, request.kv_len - request.q_len + 1 - self.window)

    @property
    def stored_keys(self) -> int:
        """Keys that some query sees. A shared one counts once."""
        return self.prefix + sum(each.kv_len - self.first_stored(each) for each in self.requests)

    @property
    def kv_bytes(self) -> int:
        """Bytes of keys and values that any implementation must read."""
        if self.selected and not self.is_indexer:
            return self.gathered().kv_bytes
        widths = [self.head_dim] if self.values_in_keys else [self.head_dim, self.v_dim]
        row = sum(
            row_elements(name, width) * ELEMENT_BYTES[name]
            + _SCALE_BYTES * (name in SCALED_FORMATS)
            for name, width in zip(self.formats, widths, strict=False)
        )
        return (self.stored_keys + self.sinks) * self.kv_heads * row

    @property
    def operations(self) -> int:
        """Multiplications and additions of the two products, on visible pairs only."""
        if self.is_indexer:
            return 2 * self.stored_keys * self.q_heads * self.head_dim
        if self.selected:
            return self.gathered().operations
        pairs = sum(
            self._pairs_up_to(kv_len) - self._pairs_up_to(kv_len - q_len) + q_len * self.sinks
            if self.causal
            else q_len * kv_len
            for q_len, kv_len in self.requests
        )
        return 2 * pairs * self.q_heads * (self.head_dim + self.v_dim)

    def gathered(self) -> Case:
        """Dense attention to as many keys as this case selects."""
        assert self.selected is not None
        shorter = (Request(1, min(kv_len, self.selected)) for _, kv_len in self.requests)
        return replace(self, requests=tuple(shorter), selected=None)

    def _pairs_up_to(self, length: int) -> int:
        growing = min(length, self.window or length)
        return growing * (growing + 1) // 2 + (length - growing) * growing

    def shortened(self, operations: int) -> Case:
        """The same case with every length halved until it takes at most `operations`."""
        case = self
        while case.operations > operations and not case.decode_only:
            halved = (Request((q + 1) // 2, (kv + 1) // 2) for q, kv in case.requests)
            case = replace(case, requests=tuple(halved))
        return case

    def describe(self) -> str:
        runs = [(len(list(run)), request) for request, run in groupby(self.requests)]
        batch = [f"{f'{n} x ' if n > 1 else ''}({q}, {kv})" for n, (q, kv) in runs]
        if len(batch) > 3:
            batch[2:-1] = [f"{len(batch) - 3} more"]
        stored = describe_pair(*self.formats)
        parts = [
            " + ".join(batch),
            f"{self.q_heads}/{self.kv_heads} heads of {self.head_dim}"
            + (f"/{self.v_dim}" if self.v_dim != self.head_dim else ""),
            self.dtype + (f" over {stored}" if stored != self.dtype else ""),
            self.rotate and "rotated",
            f"{self.layout} pages of {self.page_size}"
            if self.causal
            else f"{self.layout}, not causal",
            self.window and f"window {self.window}",
            self.sinks and f"{self.sinks} sink rows",
            self.values_in_keys and "V in K",
            self.prefix and f"{self.prefix} keys shared",
            self.selected
            and f"{'picks' if self.is_indexer else 'attends to'} {self.selected} keys",
            f"the {self.values} of {self.model}"
            if self.values in ("layers", "heads")
            else self.values != "normal" and f"{self.values} values",
            self.skip_mass and f"skip_mass {self.skip_mass:g}",
            self.products != "exact" and f"{self.products} products",
        ]
        return ", ".join(str(part) for part in parts if part)
