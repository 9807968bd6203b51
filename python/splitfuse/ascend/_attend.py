"""Runs a fused call on the core: one call, or a call per range of keys and a merge."""

import math
from copy import copy
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import splitfuse as sf
from splitfuse.ascend._arguments import Call
from splitfuse.ascend._blocks import Blocks
from splitfuse.ascend._inputs import Inputs
from splitfuse.ascend._keys import Keys
from splitfuse.ascend._layouts import dense_rows, require_shape, token_rows
from splitfuse.ascend._operator import refuse_given
from splitfuse.ascend._sparse import Visibility

# The LSE of n scores times this factor, divided by it, is their maximum to within ln(n) / 2^22.
_SHARPNESS = 2.0**22


@dataclass(frozen=True)
class _Range:
    """Consecutive keys of every request."""

    keys: Keys
    lengths: list[int]
    position: int  # Of the first key.
    skipped: list[int] | None  # Rows of each request's storage before the first key.
    left: int | None


def attend(
    call: Call, inputs: Inputs, visibility: Visibility, out: Tensor, *, need_lse: bool
) -> Tensor | None:
    """Fills `out`, which has the axes of `inputs.query`. The LSE leaves `learnable_sink` out."""
    ranges = _ranges(call, inputs, visibility)
    sinks, logits = _sink_rows(call, inputs), call.learnable_sink
    if logits is not None:
        require_shape("learnable_sink", logits, [call.num_heads])

    if len(ranges) == 1 and not (need_lse and logits is not None):
        lse = out.new_empty(out.shape[:-1], dtype=torch.float32) if need_lse else None
        _run(call, inputs, visibility, ranges[0], out=out, lse=lse, sink_logits=logits, **sinks)
    else:
        outs = out.new_empty((len(ranges), *out.shape), dtype=torch.float32).unbind()
        lses = out.new_empty((len(ranges), *out.shape[:-1]), dtype=torch.float32).unbind()
        for keys, part, part_lse in zip(ranges, outs, lses, strict=True):
            _run(call, inputs, visibility, keys, out=part, lse=part_lse, **sinks)
            sinks = {}
        if logits is None:
            _, lse = sf.merge(outs, lses, out=out)
        else:
            # A sink logit is the LSE of a partial whose output is zero.
            merged, lse = sf.merge(outs, lses)
            sink_lse = logits.float().expand(lse.shape).contiguous()
            sf.merge([merged, torch.zeros_like(merged)], [lse, sink_lse], out=out)

    for request, padding in enumerate(inputs.q_padding or ()):
        out[request, :padding] = 0
        if lse is not None:
            lse[request, :padding] = -math.inf
    return lse


def largest_scores(call: Call, inputs: Inputs, visibility: Visibility) -> Tensor:
    """Each row's largest visible score, or -inf. The core gives only the LSE, so it runs again."""
    sharp = copy(call)
    sharp.scale, sharp.learnable_sink = call.scale * _SHARPNESS, None
    if visibility.bias is not None:
        bias = visibility.bias.float()
        # Overflow must not turn a finite bias into one that hides its key.
        finite = (bias * _SHARPNESS).clamp_(min=-1e38)
        visibility = replace(visibility, bias=finite.where(bias.isfinite(), bias))
    # The output is not needed, so one vector of channels will do for the values.
    narrow = Blocks(inputs.keys.value.rows[..., :16])
    inputs = replace(inputs, keys=replace(inputs.keys, value=narrow))
    out = inputs.query.new_empty((*inputs.query.shape[:-1], inputs.keys.value_dim))
    lse = attend(sharp, inputs, visibility, out, need_lse=True)
    assert lse is not None
    return lse / _SHARPNESS


def softmax_statistics(largest: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """The NPU's maximum, and its sum of exp(score - maximum), which is 0 without keys."""
    largest = torch.minimum(largest, lse)
    return largest, (lse - largest).exp_().masked_fill_(lse == -math.inf, 0)


def _ranges(call: Call, inputs: Inputs, visibility: Visibility) -> list[_Range]:
    own = _Range(inputs.keys, inputs.kv_lens, inputs.prefix_len, inputs.kv_padding, visibility.left)
    if inputs.prefix is not None and inputs.prefix_len > 0:
        lengths = [inputs.prefix_len] * len(inputs.kv_lens)
        prefix = _Range(inputs.prefix, lengths, 0, None, visibility.left)
        return [prefix, own] if any(own.lengths) else [prefix]
    if call.sink_number == 0 or call.key_sink is not None or visibility.left is None:
        return [own]

    # The window applies to the keys after the sinks only.
    sinks = [min(length, call.sink_number) for length in own.lengths]
    rest = [length - count for length, count in zip(own.lengths, sinks, strict=True)]
    starts = [0] * len(sinks)
    if inputs.layout.packed and inputs.keys.table is None:
        starts = list(accumulate(own.lengths[:-1], initial=0))
    after_sinks = [start + count for start, count in zip(starts, sinks, strict=True)]
    ranges = [_Range(own.keys, sinks, 0, starts, left=None)]
    if any(rest):
        ranges.append(replace(own, lengths=rest, position=call.sink_number, skipped=after_sinks))
    return ranges


def _sink_rows(call: Call, inputs: Inputs) -> dict[str, Tensor]:
    """Sinks that are not among the keys, as the core's keywords."""
    if call.key_sink is None or call.value_sink is None:
        refuse_given(
            "it needs both key_sink and value_sink",
            key_sink=call.key_sink,
            value_sink=call.value_sink,
            key_rope_sink=call.key_rope_sink,
        )
        return {}
    if (call.key_rope_sink is None) != (call.key_rope is None):
        raise ValueError("with key_sink, key_rope_sink and key_rope must be given together")
    count = call.sink_number or len(call.key_sink)

    def rows(name: str, tensor: Tensor) -> Tensor:
        if len(tensor) != count:
            raise ValueError(f"{name} has {len(tensor)} rows, but sink_number is {count}")
        return dense_rows(token_rows(name, tensor, "num_key_value_heads", inputs.keys.heads))

    key = rows("key_sink", call.key_sink)
    if call.key_rope_sink is not None:
        key = torch.cat([key, rows("key_rope_sink", call.key_rope_sink)], dim=-1)
    return {"sink_keys": key, "sink_values": rows("value_sink", call.value_sink)}


def _run(call: Call, inputs: Inputs, visibility: Visibility, keys: _Range, **options: Any) -> None:
    q_lens = inputs.q_lens
    if visibility.top_left:
        starts = [-keys.position] * len(q_lens)
    else:
        shift = inputs.prefix_len - keys.position
        starts = [shift + kv - q for kv, q in zip(inputs.kv_lens, q_lens, strict=True)]
    if inputs.q_padding:
        # The padding runs as queries at earlier positions, and is cleared afterwards.
        starts = [start - rows for start, rows in zip(starts, inputs.q_padding, strict=True)]
        q_lens = [length + rows for length, rows in zip(q_lens, inputs.q_padding, strict=True)]

    skipped = keys.skipped or [0] * len(q_lens)
    ends = [skip + length for skip, length in zip(skipped, keys.lengths, strict=True)]
    firsts = skipped
    if keys.left is not None:
        firsts = [skip + max(0, at - keys.left) for skip, at in zip(skipped, starts, strict=True)]
    cache, table = keys.keys.open(firsts, ends)

    for name, scores in (("mask", visibility.mask), ("bias", visibility.bias)):
        if scores is not None:
            options[name] = scores[..., keys.position :]
    if visibility.selected is not None:
        options.update(selected=visibility.selected, selected_block=visibility.selected_block)
    causal = visibility.right == 0
    band = (keys.left, None if causal else visibility.right)
    sf.attention(
        inputs.query,
        cache,
        sf.Batch(q_lens, keys.lengths, table, q_starts=starts, kv_offsets=keys.skipped),
        causal=causal,
        window=None if band == (None, None) else band,
        scale=call.scale,
        q_rope=inputs.query_rope,
        **options,
    )
