"""What an engine needs that vLLM's own CPU backend lacks, or gets wrong without saying so."""

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from splitfuse.vllm._cache_types import CACHE_TYPES, FP8_TYPES

IMAGE_SPANS = "image tokens that see each other"
REFERENCE_WINDOWS = "reference sliding windows (R-SWA)"
LATENT = "latent attention (MLA) in chunks and on cached prefixes"
_STOCK_LATENT_SIZE = 576
_KEY = "splitfuse_needs"


def needs(config: VllmConfig) -> list[str]:
    """The needs of the whole engine, also if `config` is that of a drafter or a part of a model."""
    notes = config.additional_config
    found = set(notes.get(_KEY, ())) if isinstance(notes, dict) else set()
    if (model := config.model_config) is None:
        return sorted(found)
    # Should a release rename these, each step's own metadata still tells.
    if getattr(model, "is_mm_prefix_lm", False):
        found.add(IMAGE_SPANS)
    if getattr(model, "rswa_window", None) is not None:
        found.add(REFERENCE_WINDOWS)
    cache_type = config.cache_config.cache_dtype
    if cache_type in CACHE_TYPES and not stock_has_type(config, cache_type):
        found.add(f"--kv-cache-dtype {cache_type}")
    if config.parallel_config.decode_context_parallel_size > 1:
        found.add("decode context parallelism")
    if _has_dense_latents(config) and not has_connector(config):
        is_default = AttentionBackendEnum.CPU_ATTN.is_overridden()
        if is_default or found or model.get_head_size() != _STOCK_LATENT_SIZE:
            found.add(LATENT)
    return sorted(found)


def record_needs(config: VllmConfig) -> None:
    """vLLM derives a configuration for each part. It loses the model's facts, but keeps this."""
    if (found := needs(config)) and isinstance(config.additional_config, dict):
        config.additional_config = config.additional_config | {_KEY: found}


def stock_has_type(config: VllmConfig, cache_type: str) -> bool:
    model = config.model_config
    if cache_type in FP8_TYPES:
        has_kernels = torch.cpu._is_avx512_supported() or torch.cpu._is_amx_tile_supported()
        return has_kernels and not model.use_mla
    return cache_type in ("auto", str(model.dtype).removeprefix("torch."))


def has_connector(config: VllmConfig) -> bool:
    """vLLM makes a connector of the option to offload, but only after it asks the platform."""
    offloads = config.cache_config.kv_offloading_size is not None
    return offloads or config.kv_transfer_config is not None


def _has_dense_latents(config: VllmConfig) -> bool:
    """A sparse model, such as DeepSeek-V4, has backends of its own."""
    model = config.model_config
    return bool(model.use_mla) and getattr(model.hf_text_config, "index_topk", None) is None
