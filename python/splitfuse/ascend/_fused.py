"""The `npu_fused_infer_attention_*` operators, `npu_incre_flash_attention`, and their merge."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

import torch
from torch import Tensor

import splitfuse as sf
from splitfuse.ascend import _limits
from splitfuse.ascend._arguments import V2_NAMES, Call, CallV2, SinkCall
from splitfuse.ascend._attend import attend
from splitfuse.ascend._inputs import read_inputs
from splitfuse.ascend._layouts import INFERENCE_LAYOUTS, dense_rows, parse_layout, require_shape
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
    shape = out_layout.shape(*tokens, heads, inputs.keys.value_dim)
    dtype = call.query.dtype if call.quant_scale2 is None else torch.int8
    lse_shape = [*tokens, heads, 1] if layout.packed else [tokens[0], heads, tokens[1], 1]
    if out is None:
        out = call.query.new_empty(shape, dtype=dtype)
    else:
        _require_output("attention_out", out, shape, dtype)
    if lse_out is None:
        lse_out = out.new_empty(lse_shape if call.softmax_lse_flag else [0], dtype=torch.float32)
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

        def run_into(
            *args: Any,
            workspace: Tensor | None = None,
            out: Sequence[Tensor | None] | None = None,
            attention_out: Tensor | None = None,
            softmax_lse: Tensor | None = None,
            **kwargs: Any,
        ) -> tuple[Tensor, Tensor]:
            """Fills and returns `out=[attention_out, softmax_lse]`. It needs no workspace."""
            if out is None:
                out = (attention_out, softmax_lse)
            else:
                refuse_given("out is given", attention_out=attention_out, softmax_lse=softmax_lse)
            if len(out) != 2 or not all(isinstance(tensor, Tensor) for tensor in out):
                raise ValueError("out must be two tensors: [attention_out, softmax_lse]")
            return _score(arguments(*args, **kwargs).translate(), *out)

        def size_workspace(*args: P.args, **kwargs: P.kwargs) -> Tensor:
            """A token workspace: the core keeps its own scratch."""
            return arguments(*args, **kwargs).query.new_empty(1)

        signature = inspect.signature(arguments).replace(return_annotation=tuple[Tensor, Tensor])
        with_out = signature.replace(parameters=[*signature.parameters.values(), *_OUT_PARAMETERS])
        shared: dict[str, Any] = {"namespace": namespace, "renames": {**_CORE_NAMES, **renames}}
        super().__init__(name, run, signature=signature, **shared)
        self.out = Operator(f"{name}.out", run_into, signature=with_out, **shared)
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
