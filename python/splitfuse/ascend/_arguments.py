"""The arguments of the fused operators. Each class's constructor is an operator's signature."""

from dataclasses import KW_ONLY, dataclass, field

from torch import Tensor

from splitfuse.ascend._operator import IntegerList, OptionalIntegerTensor, refuse_given

UNBOUNDED = 2**31 - 1


@dataclass
class _Shared:
    query: Tensor
    key: Tensor
    value: Tensor
    _: KW_ONLY
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    pse_shift: Tensor | None = None
    atten_mask: Tensor | None = None
    block_table: Tensor | None = None
    num_key_value_heads: int = 0
    pre_tokens: int = UNBOUNDED
    next_tokens: int = UNBOUNDED
    input_layout: str = "BSH"
    sparse_mode: int = 0
    block_size: int = 0
    inner_precise: int = 0


@dataclass(kw_only=True)
class Call(_Shared):
    """`npu_fused_infer_attention_score`, into which the other fused operators translate."""

    actual_seq_lengths: IntegerList = None
    actual_seq_lengths_kv: IntegerList = None
    dequant_scale1: Tensor | None = None
    quant_scale1: Tensor | None = None
    dequant_scale2: Tensor | None = None
    quant_scale2: Tensor | None = None
    quant_offset2: Tensor | None = None
    antiquant_scale: Tensor | None = None
    antiquant_offset: Tensor | None = None
    key_antiquant_scale: Tensor | None = None
    key_antiquant_offset: Tensor | None = None
    value_antiquant_scale: Tensor | None = None
    value_antiquant_offset: Tensor | None = None
    query_padding_size: Tensor | None = None
    kv_padding_size: Tensor | None = None
    key_shared_prefix: Tensor | None = None
    value_shared_prefix: Tensor | None = None
    actual_shared_prefix_len: IntegerList = None
    key_rope_antiquant_scale: Tensor | None = None
    num_heads: int = 1
    scale: float = 1.0
    antiquant_mode: int = 0
    key_antiquant_mode: int = 0
    value_antiquant_mode: int = 0
    softmax_lse_flag: bool = False

    # What only the other operators can ask for.
    learnable_sink: Tensor | None = field(default=None, init=False)
    sink_number: int = field(default=0, init=False)
    key_sink: Tensor | None = field(default=None, init=False)
    value_sink: Tensor | None = field(default=None, init=False)
    key_rope_sink: Tensor | None = field(default=None, init=False)
    # False for operators with kernels of their own, which lack this one's quirks and limits.
    score_kernels: bool = field(default=True, init=False)
    # False for operators that treat one query token like any other number of them.
    has_decode_kernel: bool = field(default=True, init=False)

    def translate(self) -> "Call":
        return self


V2_NAMES = {
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
    "softmax_lse_flag": "return_softmax_lse",
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "key_antiquant_scale": "dequant_scale_key",
    "key_antiquant_offset": "dequant_offset_key",
    "key_antiquant_mode": "key_quant_mode",
    "value_antiquant_scale": "dequant_scale_value",
    "value_antiquant_offset": "dequant_offset_value",
    "value_antiquant_mode": "value_quant_mode",
    "quant_scale2": "quant_scale_out",
    "quant_offset2": "quant_offset_out",
    "key_rope_antiquant_scale": "dequant_scale_key_rope",
}
_V1_NAMES = {new: old for old, new in V2_NAMES.items()}


@dataclass(kw_only=True)
class _Renamed(_Shared):
    dequant_scale_query: Tensor | None = None
    dequant_scale_key: Tensor | None = None
    dequant_offset_key: Tensor | None = None
    dequant_scale_value: Tensor | None = None
    dequant_offset_value: Tensor | None = None
    dequant_scale_key_rope: Tensor | None = None
    quant_scale_out: Tensor | None = None
    quant_offset_out: Tensor | None = None
    num_query_heads: int = 1
    softmax_scale: float = 1.0
    query_quant_mode: int = 0
    key_quant_mode: int = 0
    value_quant_mode: int = 0
    return_softmax_lse: bool = False
    query_dtype: int | None = None
    key_dtype: int | None = None
    value_dtype: int | None = None
    query_rope_dtype: int | None = None
    key_rope_dtype: int | None = None
    key_shared_prefix_dtype: int | None = None
    value_shared_prefix_dtype: int | None = None
    dequant_scale_query_dtype: int | None = None
    dequant_scale_key_dtype: int | None = None
    dequant_scale_value_dtype: int | None = None
    dequant_scale_key_rope_dtype: int | None = None

    def translate(self) -> Call:
        refuse_given(
            "a quantised query is not supported",
            dequant_scale_query=self.dequant_scale_query,
            query_quant_mode=self.query_quant_mode or None,
        )
        call = Call(self.query, self.key, self.value)
        for name, value in vars(self).items():
            if name.endswith("_dtype"):
                refuse_given("a tensor's type cannot be overridden", **{name: value})
            elif hasattr(call, call_name := _V1_NAMES.get(name, name)):
                setattr(call, call_name, value)
        return call


@dataclass(kw_only=True)
class CallV2(_Renamed):
    """`npu_fused_infer_attention_score_v2`."""

    actual_seq_qlen: IntegerList = None
    actual_seq_kvlen: IntegerList = None
    quant_scale_p: Tensor | None = None
    learnable_sink: Tensor | None = None
    out_dtype: int | None = None

    def translate(self) -> Call:
        refuse_given("quantised weights are not supported", quant_scale_p=self.quant_scale_p)
        return super().translate()


@dataclass(kw_only=True)
class SinkCall(_Renamed):
    """`npu_fused_infer_attention_sink`. `meta_data` is only a work schedule, so it is not read."""

    input_layout: str = "TND"
    actual_seq_qlen: OptionalIntegerTensor = None
    actual_seq_kvlen: OptionalIntegerTensor = None
    sink_number: int = 0
    key_sink: Tensor | None = None
    value_sink: Tensor | None = None
    key_rope_sink: Tensor | None = None
    meta_data: Tensor | None = None

    def translate(self) -> Call:
        if not 0 <= self.sparse_mode <= 4:
            raise ValueError(f"sparse_mode is {self.sparse_mode}, but must be from 0 to 4")
        if self.sink_number < 0:
            raise ValueError(f"sink_number is {self.sink_number}, but must not be negative")
        call = super().translate()
        call.score_kernels = False
        return call
