"""The backend as vLLM's registry sees it."""

from dataclasses import replace

from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode

from splitfuse.vllm._attention import SplitfuseAttention
from splitfuse.vllm._blocks import SCALE_BYTES
from splitfuse.vllm._settings import CACHE_TYPES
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
        """Makes room for the two scales of each token and head of an int8 cache."""
        if spec.kv_quant_mode != KVQuantMode.INT8_PER_TOKEN_HEAD:
            return spec
        return replace(
            spec, state_content_bytes=spec.head_size + spec.head_size_v + 2 * SCALE_BYTES
        )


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
