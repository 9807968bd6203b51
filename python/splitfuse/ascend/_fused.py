"""The `npu_fused_infer_attention_*` operators, their forms for one phase, and their merge."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

import torch
from torch import Tensor

import splitfuse as sf
from splitfuse.ascend import _limits
from splitfuse.ascend._arguments import UNBOUNDED, V2_NAMES, Call, CallV2, SinkCall
from splitfuse.ascend._attend import attend
from splitfuse.ascend._blocks import heads_first_blocks
from splitfuse.ascend._inputs import read_inputs
from splitfuse.ascend._layouts import (
    INFERENCE_LAYOUTS,
    Layout,
    count_kv_heads,
    dense_rows,
    parse_layout,
    require_shape,
)
from splitfuse.ascend._operator import (
    IntegerList,
    Operator,
    OptionalOutput,
    OptionalOutputs,
    operator,
    refuse_given,
)
from splitfuse.ascend._quantization import quantize_output
from splitfuse.ascend._settings import current
from splitfuse.ascend._sparse import DEFAULT, FULL_MASK, read_visibility

P = ParamSpec("P")

_CORE_NAMES = {
    "q_rope": "query_rope",
    "sink_logits": "learnable_sink",
    "sink_keys": "key_sink",
    "sink_values": "value_sink",
}
_OUT_PARAMETERS = [
    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
    for name, annotation in (
        ("workspace", Tensor | None),
        ("out", OptionalOutputs),
        ("attention_out", OptionalOutput),
        ("softmax_lse", OptionalOutput),
    )
]


def _require_output(name: str, tensor: Tensor, shape: list[int], dtype: torch.dtype) -> None:
    require_shape(name, tensor, shape)
    if tensor.dtype != dtype:
        raise TypeError(f"{name} is {tensor.dtype}, but must be {dtype}")


def _allocate(call: Call) -> tuple[Tensor, Tensor]:
    """What `_score` returns, unfilled. It reads shapes alone."""
    layout, out_layout = parse_layout(call.input_layout, INFERENCE_LAYOUTS)
    kv_heads = count_kv_heads(
        "num_heads", call.num_heads, "num_key_value_heads", call.num_key_value_heads
    )
    *tokens, heads, _ = layout.rows("query", call.query, "num_heads", call.num_heads).shape
    if call.block_table is None:
        value_dim = layout.rows("value", call.value, "num_key_value_heads", kv_heads).shape[-1]
    else:
        value_dim = heads_first_blocks("value", call.value, kv_heads).width // kv_heads
    shape, dtype, lse_shape = _result_types(call, layout, out_layout, [*tokens, heads, value_dim])
    lse = call.query.new_empty(lse_shape, dtype=torch.float32)
    return call.query.new_empty(shape, dtype=dtype), lse


def _result_types(
    call: Call, layout: Layout, out_layout: Layout, sizes: list[int]
) -> tuple[list[int], torch.dtype, list[int]]:
    """The shape and type of an output whose rows have `sizes`, and the shape of its LSE."""
    *tokens, heads, _ = sizes
    dtype = call.query.dtype if call.quant_scale2 is None else torch.int8
    lse_shape = [*tokens, heads, 1] if layout.packed else [tokens[0], heads, tokens[1], 1]
    return out_layout.shape(*sizes), dtype, lse_shape if call.softmax_lse_flag else [0]


def _score(
    call: Call, out: Tensor | None = None, lse_out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the output and the LSE, in the tensors given or in new ones."""
    layout, out_layout = parse_layout(call.input_layout, INFERENCE_LAYOUTS)
    if layout.packed and call.atten_mask is not None and call.sparse_mode in (DEFAULT, FULL_MASK):
        raise ValueError(
            f"input_layout {call.input_layout} takes no atten_mask in sparse_mode "
            f"{call.sparse_mode}: pass None to see every key, or sparse_mode 3 for causal attention"
        )
    if call.quant_scale2 is None:
        refuse_given("it needs quant_scale2", quant_offset2=call.quant_offset2)
    inputs = read_inputs(call, layout)
    visibility = read_visibility(call, inputs)
    if current.strict:
        _limits.check_fused(call, inputs)

    *tokens, heads, _ = inputs.query.shape
    sizes = [*tokens, heads, inputs.keys.value_dim]
    shape, dtype, lse_shape = _result_types(call, layout, out_layout, sizes)
    if out is None:
        out = call.query.new_empty(shape, dtype=dtype)
    else:
        _require_output("attention_out", out, shape, dtype)
    if lse_out is None:
        lse_out = out.new_empty(lse_shape, dtype=torch.float32)
    elif call.softmax_lse_flag:
        _require_output("softmax_lse", lse_out, lse_shape, torch.float32)

    rows = out_layout.rows("attention_out", out, "num_heads", heads)
    exact = rows if call.quant_scale2 is None else rows.new_empty(rows.shape, dtype=torch.float32)
    lse = attend(call, inputs, visibility, exact, need_lse=call.softmax_lse_flag)
    if call.quant_scale2 is not None:
        rows.copy_(quantize_output(exact, call.quant_scale2, call.quant_offset2))
    if call.softmax_lse_flag and lse is not None:
        lse.masked_fill_(lse == -math.inf, math.inf)  # The NPU's mark for a row without keys.
        lse_out[..., 0] = lse if layout.packed else lse.transpose(1, 2)
    return out, lse_out


def _outputs(
    out: Sequence[Tensor | None] | None = None,
    attention_out: Tensor | None = None,
    softmax_lse: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, Tensor]:
    """The tensors that an `.out` form fills, under either of their spellings."""
    if out:
        refuse_given("out is given", attention_out=attention_out, softmax_lse=softmax_lse)
    match out or (attention_out, softmax_lse):
        case [Tensor() as first, Tensor() as second]:
            return first, second
    raise ValueError("out must be two tensors: [attention_out, softmax_lse]")


class FusedOperator(Operator[P, tuple[Tensor, Tensor]]):
    """An operator with its `.out` form and its workspace query."""

    def __init__(
        self,
        name: str,
        arguments: Callable[P, Call | CallV2 | SinkCall],
        namespace: str,
        renames: Mapping[str, str],
    ) -> None:
        def run(*args: P.args, **kwargs: P.kwargs) -> tuple[Tensor, Tensor]:
            """Returns the attention output and its LSE, which is empty unless asked for."""
            return _score(arguments(*args, **kwargs).translate())

        def run_into(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
            """Fills and returns `out=[attention_out, softmax_lse]`. It needs no workspace."""
            outputs = _outputs(**kwargs)
            for parameter in _OUT_PARAMETERS:
                kwargs.pop(parameter.name, None)
            return _score(arguments(*args, **kwargs).translate(), *outputs)

        def allocate(*args: P.args, **kwargs: P.kwargs) -> tuple[Tensor, Tensor]:
            return _allocate(arguments(*args, **kwargs).translate())

        def size_workspace(*args: P.args, **kwargs: P.kwargs) -> Tensor:
            """A token workspace: the core keeps its own scratch."""
            return arguments(*args, **kwargs).query.new_empty(1)

        signature = inspect.signature(arguments).replace(return_annotation=tuple[Tensor, Tensor])
        with_out = signature.replace(parameters=[*signature.parameters.values(), *_OUT_PARAMETERS])
        shared: dict[str, Any] = {"namespace": namespace, "renames": {**_CORE_NAMES, **renames}}
        super().__init__(name, run, signature=signature, **shared)
        self.out = Operator(f"{name}.out", run_into, signature=with_out, **shared)
        self.allocates(allocate)
        self.out.allocates(_outputs)
        self.workspace_query = Operator(
            f"_{name}_get_max_workspace",
            size_workspace,
            signature=signature.replace(return_annotation=Tensor),
            **shared,
        )


npu_fused_infer_attention_score = FusedOperator("npu_fused_infer_attention_score", Call, "npu", {})
npu_fused_infer_attention_score_v2 = FusedOperator(
    "npu_fused_infer_attention_score_v2", CallV2, "npu", V2_NAMES
)
npu_fused_infer_attention_sink = FusedOperator(
    "npu_fused_infer_attention_sink", SinkCall, "custom", V2_NAMES
)
_npu_fused_infer_attention_score_get_max_workspace = npu_fused_infer_attention_score.workspace_query
_npu_fused_infer_attention_score_v2_get_max_workspace = (
    npu_fused_infer_attention_score_v2.workspace_query
)


@operator("npu")
def _npu_fused_infer_attention_score_infer_output(
    query: Tensor,
    value: Tensor,
    *,
    input_layout: str = "BSH",
    quant_scale2: Tensor | None = None,
    block_table: Tensor | None = None,
    num_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_lse_flag: bool = False,
    query_rope: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Unfilled tensors for the `.out` form."""
    return _allocate(Call(**locals(), key=value))


@operator("npu", **V2_NAMES)
def _npu_fused_infer_attention_score_v2_infer_output(
    query: Tensor,
    value: Tensor,
    *,
    query_dtype: int | None = None,
    value_dtype: int | None = None,
    input_layout: str = "BSH",
    quant_scale_out: Tensor | None = None,
    block_table: Tensor | None = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    return_softmax_lse: bool = False,
    query_rope: Tensor | None = None,
    out_dtype: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Unfilled tensors for the `.out` form."""
    return _allocate(CallV2(**locals(), key=value).translate())


@operator(
    "npu",
    actual_seq_lengths_kv="actual_seq_lengths",
    scale="scale_value",
    key_antiquant_scale="antiquant_scale[0]",
    value_antiquant_scale="antiquant_scale[1]",
)
def npu_incre_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None,
    actual_seq_lengths: IntegerList = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    block_size: int = 0,
    inner_precise: int = 1,
) -> Tensor:
    """One query token per request. `actual_seq_lengths` counts the keys."""
    keywords = dict(locals())
    refuse_given("it is reserved", padding_mask=keywords.pop("padding_mask"))
    layout, _ = parse_layout(input_layout, ("BSH", "BSND", "BNSD"))
    if query.dim() == len(layout.axes) and query.shape[layout.axes.index("S")] != 1:
        raise ValueError(f"query has shape {list(query.shape)}, but must hold one token a request")
    keywords["scale"] = keywords.pop("scale_value")
    keywords["actual_seq_lengths_kv"] = keywords.pop("actual_seq_lengths")
    return _score(Call(**keywords))[0]


@operator("npu", scale="scale_value", dequant_scale1="deq_scale1", dequant_scale2="deq_scale2")
def npu_prompt_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None,
    actual_seq_lengths: IntegerList = None,
    deq_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    deq_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = 0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    actual_seq_lengths_kv: IntegerList = None,
    sparse_mode: int = 0,
) -> Tensor:
    """Unpaged attention. As `next_tokens` is 0, mode 0 with any mask is causal by default."""
    keywords = dict(locals())
    refuse_given("it is reserved", padding_mask=keywords.pop("padding_mask"))
    parse_layout(input_layout, ("BSH", "BSND", "BNSD", "BNSD_BSND", "TND"))
    if not 0 <= sparse_mode <= 4:
        raise ValueError(f"sparse_mode is {sparse_mode}, but must be from 0 to 4")
    keywords["scale"] = keywords.pop("scale_value")
    for number in "12":
        keywords[f"dequant_scale{number}"] = keywords.pop(f"deq_scale{number}")
    call = Call(**keywords)
    call.has_decode_kernel = False
    return _score(call)[0]


@npu_incre_flash_attention.allocates
@npu_prompt_flash_attention.allocates
def _allocate_output(query: Tensor, key: Tensor, value: Tensor, **others: Any) -> Tensor:
    names = ("input_layout", "num_heads", "num_key_value_heads", "block_table", "quant_scale2")
    shaping = {name: others[name] for name in names if name in others}
    return _allocate(Call(query, key, value, **shaping))[0]


@operator("npu", lses="lse", outs="local_out")
def npu_attention_update(
    lse: Sequence[Tensor], local_out: Sequence[Tensor], update_type: int
) -> tuple[Tensor, Tensor | None]:
    """Merges partials, `lse` [rows] and `local_out` [rows, dim]. Type 1 also returns the LSE."""
    if update_type not in (0, 1):
        raise ValueError(f"update_type is {update_type}, but must be 0 or 1")
    if not lse or len(lse) != len(local_out):
        raise ValueError(
            f"lse has {len(lse)} parts and local_out has {len(local_out)}, but they must have the "
            "same number, at least 1"
        )
    if any(part.dim() != 1 for part in lse) or any(part.dim() != 2 for part in local_out):
        raise ValueError("each part of lse must be [rows], and each of local_out [rows, dim]")
    if current.strict:
        _limits.check_update(local_out)
    # The NPU's kernels mark an empty row with +inf or with the lowest float32.
    lses = [part.masked_fill((part == math.inf) | (part < -3e38), -math.inf) for part in lse]
    outs = [dense_rows(part) for part in local_out]
    out, merged = sf.merge(outs, lses, out=outs[0].new_empty(outs[0].shape))
    return out, merged if update_type == 1 else None


@npu_attention_update.allocates
def _allocate_update(
    lse: Sequence[Tensor], local_out: Sequence[Tensor], update_type: int
) -> tuple[Tensor, Tensor | None]:
    out = local_out[0].new_empty(local_out[0].shape)
    return out, out.new_empty(out.shape[0], dtype=torch.float32) if update_type == 1 else None
