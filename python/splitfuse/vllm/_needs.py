"""What an engine needs that vLLM's own CPU backend lacks, or gets wrong without saying so."""

from vllm.config import VllmConfig

from splitfuse.vllm._settings import CACHE_TYPES

IMAGE_SPANS = "image tokens that see each other"
REFERENCE_WINDOWS = "reference sliding windows (R-SWA)"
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
    if cache_type in CACHE_TYPES and not is_model_type(config, cache_type):
        found.add(f"--kv-cache-dtype {cache_type}")
    if config.parallel_config.decode_context_parallel_size > 1:
        found.add("decode context parallelism")
    return sorted(found)


def record_needs(config: VllmConfig) -> None:
    """vLLM derives a configuration for each part. It loses the model's facts, but keeps this."""
    if (found := needs(config)) and isinstance(config.additional_config, dict):
        config.additional_config = config.additional_config | {_KEY: found}


def is_model_type(config: VllmConfig, cache_type: str) -> bool:
    return cache_type in ("auto", str(config.model_config.dtype).removeprefix("torch."))
