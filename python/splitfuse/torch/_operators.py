"""The operators `torch.ops.splitfuse.*`.

They take plain tensors, declare what they change and have fake implementations, so `torch.compile`
keeps them in one graph. A cache is the tensors that `KVCache.wrap` takes. None has a backward pass.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

import splitfuse as sf
from splitfuse._core import block_size
from splitfuse._inductor import keep_storage_offsets

_LIBRARY = torch.library.Library("splitfuse", "DEF")

_CACHE_KEYWORDS = (
    "layout",
    "key_rope",
    "key_scale",
    "value_scale",
    "key_offset",
    "value_offset",
    "dtype",
    "value_dtype",
    "rotate",
    "key_center",
    "sketch",
)
_BATCH_KEYWORDS = ("q_starts", "kv_offsets", "parents")


def register(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    # Not `custom_op`, whose Python wrappers cost more than a small decode does.
    name = _LIBRARY.define(" ".join(schema.split()), tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, kernel, "CPU")

    def checked_fake(*args: Any, **options: Any) -> Any:
        _require_no_gradient(name, (*args, *options.values()))
        if "torch._inductor.lowering" in sys.modules:  # It is, if that backend is compiling.
            keep_storage_offsets()
        return fake(*args, **options)

    torch.library.register_fake(f"splitfuse::{name}", checked_fake, lib=_LIBRARY)


def _require_no_gradient(name: str, arguments: Iterable[Any]) -> None:
    """The kernels' own check, for a compiler: its graph would leave out this operator's share."""
    for argument in arguments:
        if isinstance(argument, list | tuple):
            _require_no_gradient(name, argument)
        elif isinstance(argument, Tensor) and argument.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"an input of {name} requires grad, but splitfuse has no backward pass: "
                "detach it or use torch.no_grad()"
            )


def _take(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Moves some keywords out of `options`. The dispatcher omits those at their defaults."""
    return {name: options.pop(name) for name in names if name in options}


def _fake_results(like: Tensor, width: int, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    rows = like.shape[:-1]
    return like.new_empty((*rows, width), dtype=dtype), like.new_empty(rows, dtype=torch.float32)


def _take_batch(
    q_lens: Tensor, kv_lens: Tensor, page_table: Tensor | None, options: dict[str, Any]
) -> sf.Batch:
    """Also respells the options on causality and the window as the Python API has them."""
    names = ("causal_flags", "window_left", "window_right", "shard")
    causal_flags, window_left, window_right, shard = (options.pop(name, None) for name in names)
    if causal_flags is not None:
        if not options.get("causal", True):
            raise ValueError("causal is False, but must be left out when causal_flags is given")
        options["causal"] = causal_flags
    if window_left is not None or window_right is not None:
        if options.get("window") is not None:
            raise ValueError("window must be left out when window_left or window_right is given")
        options["window"] = (window_left, window_right)
    if shard is not None and len(shard) != 3:
        raise ValueError(f"shard is {shard}, but must be [index, count, interleave]")
    return sf.Batch(
        q_lens,
        kv_lens,
        page_table,
        shard=sf.Shard(*shard) if shard else None,
        **_take(options, _BATCH_KEYWORDS),
    )


def _attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    q_lens: Tensor,
    kv_lens: Tensor,
    page_table: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    batch = _take_batch(q_lens, kv_lens, page_table, options)
    cache = sf.KVCache.wrap(keys, values, **_take(options, _CACHE_KEYWORDS))
    return sf.attention(q, cache, batch, return_lse=True, **options)


def _fake_attention(
    q: Tensor, keys: Tensor, values: Tensor, *batch: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor]:
    channels, elements = block_size(options.get("value_dtype") or options.get("dtype") or "float32")
    return _fake_results(q, values.shape[-1] // elements * channels, options.get("out_dtype"))


register(
    """attention(Tensor q, Tensor keys, Tensor values, Tensor q_lens, Tensor kv_lens,
        Tensor? page_table=None, *, str layout="HND", Tensor? key_rope=None,
        Tensor? key_scale=None, Tensor? value_scale=None,
        Tensor? key_offset=None, Tensor? value_offset=None,
        Tensor? q_starts=None, Tensor? kv_offsets=None, Tensor? parents=None, int[]? shard=None,
        bool causal=True, Tensor? causal_flags=None,
        SymInt? window=None, SymInt? window_left=None, SymInt? window_right=None,
        bool share_prefixes=False, float? scale=None, float? softcap=None,
        Tensor? alibi_slopes=None, Tensor? sink_keys=None, Tensor? sink_values=None,
        Tensor? sink_logits=None, Tensor? mask=None, Tensor? bias=None, Tensor? q_rope=None,
        Tensor? new_keys=None, Tensor? new_values=None, ScalarType? out_dtype=None,
        Tensor? bias_scales=None, str? dtype=None, str? value_dtype=None,
        bool rotate=False, Tensor? key_center=None, Tensor? selected=None, int selected_block=1,
        Tensor? sketch=None, float skip_mass=0., str products="exact"
    ) -> (Tensor, Tensor)""",
    _attention,
    _fake_attention,
)


def _select_keys(
    q: Tensor,
    keys: Tensor,
    weights: Tensor,
    count: int,
    q_lens: Tensor,
    kv_lens: Tensor,
    page_table: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    batch = _take_batch(q_lens, kv_lens, page_table, options)
    cache = sf.KVCache.wrap(keys, keys, **_take(options, _CACHE_KEYWORDS))
    return sf.select_keys(q, cache, batch, weights, count, return_scores=True, **options)


def _fake_select_keys(
    q: Tensor, keys: Tensor, weights: Tensor, count: int, *batch: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor]:
    shape = (*q.shape[:-2], 1, count)
    return q.new_empty(shape, dtype=torch.int32), q.new_empty(shape, dtype=torch.float32)


register(
    """select_keys(Tensor q, Tensor keys, Tensor weights, SymInt count, Tensor q_lens,
        Tensor kv_lens, Tensor? page_table=None, *, str layout="HND", Tensor? key_rope=None,
        Tensor? key_scale=None, Tensor? key_offset=None,
        str? dtype=None, bool rotate=False, Tensor? key_center=None,
        Tensor? q_starts=None, Tensor? kv_offsets=None, Tensor? parents=None, int[]? shard=None,
        bool causal=True, Tensor? causal_flags=None,
        SymInt? window=None, SymInt? window_left=None, SymInt? window_right=None
    ) -> (Tensor, Tensor)""",
    _select_keys,
    _fake_select_keys,
)


def _write(
    keys: Tensor, values: Tensor, k: Tensor, v: Tensor | None, slots: Tensor, **options: Any
) -> None:
    cache = sf.KVCache.wrap(keys, values, **_take(options, _CACHE_KEYWORDS))
    cache.write(k, v, slots, **options)


register(
    """write(Tensor(a!) keys, Tensor(b!) values, Tensor k, Tensor? v, Tensor slots, *,
        str layout="HND", Tensor(c!)? key_rope=None,
        Tensor(d!)? key_scale=None, Tensor(e!)? value_scale=None,
        Tensor? key_offset=None, Tensor? value_offset=None, Tensor? k_rope=None,
        str? dtype=None, str? value_dtype=None, bool rotate=False, Tensor? key_center=None,
        Tensor(f!)? sketch=None
    ) -> ()""",
    _write,
    lambda *args, **options: None,
)


def _fake_merge(
    outs: list[Tensor], lses: list[Tensor], *, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    return _fake_results(outs[0], outs[0].shape[-1], out_dtype)


register(
    "merge(Tensor[] outs, Tensor[] lses, *, ScalarType? out_dtype=None) -> (Tensor, Tensor)",
    sf.merge,
    _fake_merge,
)


def _convolve(
    x: Tensor,
    weight: Tensor,
    q_lens: Tensor,
    kv_lens: Tensor,
    state: Tensor | None = None,
    **options: Any,
) -> Tensor:
    batch = sf.Batch(q_lens, kv_lens, **_take(options, _BATCH_KEYWORDS))
    return sf.convolve(x, weight, batch, state, **options)


register(
    """convolve(Tensor x, Tensor weight, Tensor q_lens, Tensor kv_lens, Tensor(a!)? state=None, *,
        Tensor? reads=None, Tensor? writes=None, Tensor? q_starts=None, Tensor? parents=None,
        bool residual=False, bool zero_start=False
    ) -> Tensor""",
    _convolve,
    lambda x, *args, **options: x.new_empty(x.shape),
)
