"""The backend as vLLM's registry sees it."""

from dataclasses import replace

from vllm.utils.torch_utils import STR_DTYPE_TO_TORCH_DTYPE
from vllm.v1.attention.backend import AttentionBackend, MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode

from splitfuse.vllm._approximation import blocks_have_room_for_sketch
from splitfuse.vllm._attention import SplitfuseAttention
from splitfuse.vllm._blocks import row_widths, sketch_room
from splitfuse.vllm._cache_types import CACHE_TYPES, INTEGER_TYPES
from splitfuse.vllm._latent_attention import LatentAttention
from splitfuse.vllm._latent_step import LatentStepBuilder
from splitfuse.vllm._step import StepBuilder


class SplitfuseBackend(CPUAttentionBackend):
    """Keeps the stock backend's name, block sizes and layout, so that any layer can go back."""

    # Whatever the stock backend comes to allow, only do_kv_cache_update knows our order of bytes.
    forward_includes_kv_cache_update = False
    supports_kv_cache_update_bypass = False

    @staticmethod
    def get_impl_cls() -> type[SplitfuseAttention]:
        return SplitfuseAttention

    @staticmethod
    def get_builder_cls() -> type[StepBuilder]:
        return StepBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # Any.

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype: str | None) -> bool:
        return kv_cache_dtype in CACHE_TYPES or super().supports_kv_cache_dtype(kv_cache_dtype)

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """Gives a token the bytes of its two rows, their scales and its sketch."""
        room = sketch_room(spec.head_size) if blocks_have_room_for_sketch() else 0
        for name in INTEGER_TYPES:
            # A spec does not have the name of its type.
            marks = STR_DTYPE_TO_TORCH_DTYPE.get(name), get_kv_quant_mode(name)
            if (spec.dtype, spec.kv_quant_mode) == marks:
                widths = row_widths(name, spec.head_size, spec.head_size_v)
                return replace(spec, state_content_bytes=sum(widths) + room)
        rows = (spec.head_size + spec.head_size_v) * spec.dtype.itemsize
        return replace(spec, state_content_bytes=rows + room) if room else spec


class NarrowValuesBackend(SplitfuseBackend):
    """Stands in for the GPU backend that models with unequal key and value sizes ask for."""

    @classmethod
    def is_supported_on_current_device(
        cls, head_size: int, head_size_v: int, has_sinks: bool
    ) -> bool:
        return True

    @classmethod
    def set_head_size_v(cls, head_size_v: int) -> None:
        """Nothing to keep: each layer knows its own value size."""


class LatentBackend(AttentionBackend):
    supported_dtypes = CPUAttentionBackend.supported_dtypes
    supported_kv_cache_dtypes = tuple(name for name in CACHE_TYPES if name not in INTEGER_TYPES)

    @staticmethod
    def get_name() -> str:
        return "CPU_MLA"

    @staticmethod
    def get_impl_cls() -> type[LatentAttention]:
        return LatentAttention

    @staticmethod
    def get_builder_cls() -> type[LatentStepBuilder]:
        return LatentStepBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> object:
        return CPUAttentionBackend.supported_kv_cache_layouts()

    @classmethod
    def is_mla(cls) -> bool:
        return True
