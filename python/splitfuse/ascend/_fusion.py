"""`npu_fusion_attention`, the training operator that encoders use, forward only."""

import torch
from torch import Tensor

from splitfuse.ascend import _lengths, _limits
from splitfuse.ascend._arguments import UNBOUNDED, Call
from splitfuse.ascend._attend import attend, largest_scores, softmax_statistics
from splitfuse.ascend._inputs import Inputs, read_inputs
from splitfuse.ascend._layouts import TRAINING_LAYOUTS, Layout, parse_layout
from splitfuse.ascend._operator import IntegerList, operator, refuse_given
from splitfuse.ascend._settings import current
from splitfuse.ascend._sparse import read_visibility

_STATISTIC_COPIES = 8  # The NPU repeats each softmax statistic to fill 32 bytes.


@operator(
    "npu",
    num_heads="head_num",
    pre_tokens="pre_tockens",
    next_tokens="next_tockens",
    pse_shift="pse",
    actual_seq_lengths="actual_seq_qlen",
    actual_seq_lengths_kv="actual_seq_kvlen",
    learnable_sink="sink",
    sink_logits="sink",
    num_key_value_heads="the number of key heads",
)
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = UNBOUNDED,
    next_tockens: int = UNBOUNDED,
    inner_precise: int = 0,
    prefix: IntegerList = None,
    actual_seq_qlen: IntegerList = None,
    actual_seq_kvlen: IntegerList = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """Returns the output, softmax_max, softmax_sum, an empty tensor, `seed`, `offset` and 0.

    softmax_max is a row's largest score, and softmax_sum is its sum of exp(score - softmax_max).
    """
    refuse_given("it is not supported", padding_mask=padding_mask, prefix=prefix)
    refuse_given("dropout is not supported", dropout_mask=dropout_mask)
    if keep_prob != 1:
        raise ValueError(f"keep_prob is {keep_prob}, but must be 1: dropout is not supported")
    if not 0 <= sparse_mode <= 4:
        raise ValueError(f"sparse_mode is {sparse_mode}, but must be from 0 to 4")
    layout, _ = parse_layout(input_layout.upper(), TRAINING_LAYOUTS)
    if softmax_layout not in ("", "TND" if layout.packed else ""):
        raise ValueError(f"softmax_layout is {softmax_layout!r}, but must be '', or 'TND' with TND")

    call = Call(
        query,
        key,
        value,
        num_heads=head_num,
        num_key_value_heads=_count_key_heads(layout, query, key, head_num),
        scale=scale,
        pre_tokens=pre_tockens,
        next_tokens=next_tockens,
        inner_precise=inner_precise,
        sparse_mode=0 if atten_mask is None else sparse_mode,  # No mask means every key.
    )
    call.learnable_sink, call.score_kernels = sink, False
    padded = False
    if layout.packed:
        call.actual_seq_lengths, padded = _fill_ends("actual_seq_qlen", actual_seq_qlen)
        call.actual_seq_lengths_kv, _ = _fill_ends("actual_seq_kvlen", actual_seq_kvlen)
    else:
        refuse_given(
            "it needs input_layout TND",
            actual_seq_qlen=actual_seq_qlen,
            actual_seq_kvlen=actual_seq_kvlen,
        )
    inputs = read_inputs(call, layout, padded=padded)
    if current.strict:
        _limits.check_fusion(call, inputs)

    if atten_mask is not None:
        call.atten_mask = atten_mask[None, None] if atten_mask.dim() == 2 else atten_mask
    if pse is not None:
        call.pse_shift = pse.float() * scale  # This operator adds its bias before it scales.
        if pse.dim() == 4 and pse.shape[2] == 1:
            call.pse_shift = call.pse_shift.expand(-1, -1, inputs.query.shape[1], -1)
    out = query.new_empty(layout.shape(*inputs.query.shape[:-1], inputs.keys.value_dim))
    rows = layout.rows("out", out, "head_num", head_num)
    visibility = read_visibility(call, inputs)
    lse = attend(call, inputs, visibility, rows, need_lse=True)
    assert lse is not None
    largest = largest_scores(call, inputs, visibility)
    if sink is not None:
        largest, lse = torch.maximum(largest, sink.float()), torch.logaddexp(lse, sink.float())
    softmax_max, softmax_sum = (
        _arrange_statistic(statistic, inputs, softmax_layout)
        for statistic in softmax_statistics(largest, lse)
    )
    return out, softmax_max, softmax_sum, out.new_empty(0), seed, offset, 0


@npu_fusion_attention.allocates
def _allocate(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    seed: int,
    offset: int,
    **others: object,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    layout, _ = parse_layout(input_layout.upper(), TRAINING_LAYOUTS)
    *tokens, heads, _ = layout.rows("query", query, "head_num", head_num).shape
    kv_heads = _count_key_heads(layout, query, key, head_num) or heads
    value_dim = layout.rows("value", value, "num_key_value_heads", kv_heads).shape[-1]
    out = query.new_empty(layout.shape(*tokens, heads, value_dim))
    rows = [*tokens, heads] if layout.packed else [tokens[0], heads, tokens[1]]
    softmax_max = query.new_empty([*rows, _STATISTIC_COPIES], dtype=torch.float32)
    return out, softmax_max, torch.empty_like(softmax_max), out.new_empty(0), seed, offset, 0


def _count_key_heads(layout: Layout, query: Tensor, key: Tensor, heads: int) -> int:
    if not key.dim() == query.dim() == len(layout.axes):
        return 0  # `read_inputs` says what is wrong.
    if "N" in layout.axes:
        return key.shape[layout.axes.index("N")]
    return heads * key.shape[-1] // max(query.shape[-1], 1)


def _fill_ends(name: str, values: IntegerList) -> tuple[list[int], bool]:
    """Trailing zeros mark padding: makes them empty requests, and says whether there were any."""
    ends = _lengths.integers(name, values)
    count = len(ends)
    while count > 1 and ends[count - 1] == 0:
        count -= 1
    return ends[:count] + ends[count - 1 : count] * (len(ends) - count), ends[-1:] == [0]


def _arrange_statistic(statistic: Tensor, inputs: Inputs, softmax_layout: str) -> Tensor:
    if not inputs.layout.packed:
        statistic = statistic.transpose(1, 2)
    elif softmax_layout != "TND":
        # The shape stays [T, N], but each request's elements lie heads first.
        requests = statistic.split([*inputs.q_lens, len(statistic) - sum(inputs.q_lens)])
        statistic = torch.cat([request.T.flatten() for request in requests]).view(statistic.shape)
    return statistic[..., None].expand(*statistic.shape, _STATISTIC_COPIES).contiguous()
