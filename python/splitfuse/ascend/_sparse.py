"""Sparse modes, masks and `pse_shift`, as the core's positions, band, mask and bias."""

from dataclasses import dataclass

import torch
from torch import Tensor

from splitfuse.ascend._arguments import Call
from splitfuse.ascend._inputs import Inputs
from splitfuse.ascend._masks import COMPRESSED_SIDE, require_triangle
from splitfuse.ascend._settings import current

DEFAULT, FULL_MASK, TOP_LEFT_CAUSAL, CAUSAL, BAND = range(5)
TREE = 9
_COMPRESSED_MODES = (TOP_LEFT_CAUSAL, CAUSAL, BAND)

# No request is this long, so a wider side of a band is an open one.
_WIDEST_SIDE = 2**29


@dataclass
class Visibility:
    """Positions count the shared prefix, and no left padding."""

    left: int | None = None
    right: int | None = None
    top_left: bool = False  # A request's first query is at position 0, not before its last keys.
    mask: Tensor | None = None  # True is visible.
    bias: Tensor | None = None
    selected: Tensor | None = None  # With `selected_block`, as the core takes them.
    selected_block: int = 1


def read_visibility(call: Call, inputs: Inputs) -> Visibility:
    mode, mask = call.sparse_mode, call.atten_mask
    if mode not in (DEFAULT, FULL_MASK, *_COMPRESSED_MODES, TREE):
        raise ValueError(f"sparse_mode is {mode}, but must be from 0 to 4, or 9")
    if mask is not None and mask.dtype not in (torch.bool, torch.int8, torch.uint8):
        raise TypeError(
            f"atten_mask is {mask.dtype}, but must be bool, int8 or uint8, with 1 to hide a key"
        )
    if call.score_kernels and inputs.single_token and mode != TREE:
        visibility = _single_token(call, inputs)
    elif mask is not None:
        visibility = _masked(call, inputs, mask)
    elif mode == DEFAULT:
        visibility = Visibility()
    else:
        kind = "the compressed [2048, 2048] triangle" if mode in _COMPRESSED_MODES else "a mask"
        raise ValueError(f"sparse_mode {mode} needs {kind} as atten_mask")
    if call.pse_shift is not None:
        visibility.bias = _bias(call.pse_shift, inputs)
    return visibility


def _single_token(call: Call, inputs: Inputs) -> Visibility:
    """The decode kernel ignores the mode, and knows a window, of W keys, in one case only."""
    visibility, mask = Visibility(), call.atten_mask
    if mask is not None and call.sparse_mode in _COMPRESSED_MODES:
        require_triangle("atten_mask", mask, (COMPRESSED_SIDE,))
    elif mask is not None:
        visibility.mask = _full_mask(call, mask, inputs)
    if (
        current.chip == "A2"
        and call.input_layout == "BSH"
        and call.block_table is not None
        and call.key.dim() == 3
        and call.key.dtype == call.query.dtype
        and inputs.prefix is None
        and call.pre_tokens > 0
    ):
        visibility.left = _side(call.pre_tokens - 1)
    return visibility


def _masked(call: Call, inputs: Inputs, mask: Tensor) -> Visibility:
    mode, left, right = call.sparse_mode, _side(call.pre_tokens), _side(call.next_tokens)
    if mode in (DEFAULT, BAND) and call.pre_tokens + call.next_tokens < 0:
        raise ValueError(
            f"pre_tokens is {call.pre_tokens} and next_tokens is {call.next_tokens}, but their sum "
            "must not be negative"
        )
    if mode == TREE:
        return Visibility(mask=_tree_mask(mask, inputs))
    if mode == DEFAULT:
        return Visibility(left, right, top_left=True, mask=_full_mask(call, mask, inputs))
    if mode == FULL_MASK:
        return Visibility(mask=_full_mask(call, mask, inputs))
    require_triangle("atten_mask", mask, (COMPRESSED_SIDE,))
    if mode == BAND:
        return Visibility(left, right)
    return Visibility(right=0, top_left=mode == TOP_LEFT_CAUSAL)


def _side(tokens: int) -> int | None:
    return None if tokens >= _WIDEST_SIDE else max(tokens, -_WIDEST_SIDE)


def _by_position(name: str, given: Tensor, scores: Tensor, inputs: Inputs) -> Tensor:
    """The part of `scores`, a view of `given` as [B, N, Sq, Sk], that the requests use."""
    requests, heads = len(inputs.q_lens), inputs.query.shape[-2]
    rows = max(inputs.q_lens, default=0) if inputs.layout.packed else inputs.query.shape[1]
    longest = inputs.prefix_len + max(inputs.kv_lens, default=0)
    columns = inputs.keys.key.size if inputs.kv_padding else longest
    if (
        scores.dim() != 4
        or scores.shape[0] not in (1, requests)
        or scores.shape[1] not in (1, heads)
        or scores.shape[2] < rows
        or scores.shape[3] < columns
    ):
        raise ValueError(
            f"{name} has shape {list(given.shape)}, but must cover [{requests} or 1 requests, "
            f"{heads} or 1 heads, {rows} queries, {columns} keys]"
        )
    scores = scores[:, :, :rows, :columns]
    if not inputs.kv_padding:
        return scores
    # Its columns count the padding, and the core's do not.
    scores = scores.expand(requests, -1, -1, -1)
    shifted = [row.roll(-start, -1) for row, start in zip(scores, inputs.kv_padding, strict=True)]
    return torch.stack(shifted)


def _full_mask(call: Call, mask: Tensor, inputs: Inputs) -> Tensor:
    hidden = mask
    if mask.dim() == 2:
        one_token = not inputs.layout.packed and inputs.query.shape[1] == 1
        by_request = one_token and call.has_decode_kernel
        hidden = mask[:, None, None] if by_request else mask[None, None]
    elif mask.dim() == 3:
        hidden = mask[:, None]
    return _by_position("atten_mask", mask, hidden, inputs).logical_not()


def _bias(pse_shift: Tensor, inputs: Inputs) -> Tensor:
    if inputs.layout.packed:
        raise ValueError("pse_shift needs a batched input_layout")
    if not pse_shift.is_floating_point():
        raise TypeError(f"pse_shift is {pse_shift.dtype}, but must be of a floating-point type")
    return _by_position("pse_shift", pse_shift, pse_shift, inputs)


def _tree_mask(mask: Tensor, inputs: Inputs) -> Tensor:
    """Widens each request's square over its last keys to all its keys."""
    q_lens = inputs.q_lens
    ends = [inputs.prefix_len + length for length in inputs.kv_lens]
    if inputs.q_padding or any(count > end for count, end in zip(q_lens, ends, strict=True)):
        raise ValueError("sparse_mode 9 needs a key for each query, and no query_padding_size")
    rows = inputs.query.shape[:-2]
    visible = mask.new_ones((*rows, max([1, *ends])), dtype=torch.bool)
    if inputs.layout.packed:
        sizes = [count * count for count in q_lens]
        wanted, words = [sum(sizes)], "each request's [Lq, Lq] square, flattened end to end"
    else:
        wanted, words = [*rows, rows[1]], "[B, Sq, Sq]"
    if list(mask.shape) != wanted:
        raise ValueError(
            f"atten_mask has shape {list(mask.shape)}, but sparse_mode 9 needs {wanted}: {words}"
        )
    if inputs.layout.packed:
        squares = [flat.view(n, n) for flat, n in zip(mask.split(sizes), q_lens, strict=True)]
        requests = visible.split(q_lens)
    else:
        squares, requests = list(mask), visible.unbind()
    for request, square, count, end in zip(requests, squares, q_lens, ends, strict=True):
        request[:count, end - count : end] = square[:count, :count].logical_not()
    return visible if inputs.layout.packed else visible[:, None]
