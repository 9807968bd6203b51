"""The vLLM plug-in. vLLM finds `register` through an entry point, so there is nothing to call.

Every vLLM process imports this module, on every platform, so it names the plug-in's classes by
their paths and leaves it to vLLM to import those that a model needs.
"""

import multiprocessing

from splitfuse.vllm import _settings

__all__ = ["register"]

_BACKENDS = {
    # vLLM takes CPU_ATTN on a CPU whatever backend is asked for.
    "CPU_ATTN": "_backend.SplitfuseBackend",
    # Models with values narrower than their keys ask for this one by name.
    "FLASH_ATTN_DIFFKV": "_backend.NarrowValuesBackend",
    "CPU_MLA": "_latent.CPU_MLA",
    "AMX_MLA": "_latent.AMX_MLA",
}
_OPENPANGU_MODELS = (
    "PanguEmbeddedForCausalLM",
    "PanguProMoEV2ForCausalLM",
    "PanguUltraMoEForCausalLM",
)


def register() -> None:
    """Makes splitfuse vLLM's attention backend, if the platform is a CPU."""
    import vllm
    from vllm.platforms import current_platform

    from splitfuse.vllm._log import logger

    if not current_platform.is_cpu():
        return
    if reason := _settings.reason_to_stay_off(vllm.__version__):
        if multiprocessing.parent_process() is None:  # The workers would only repeat it.
            logger.warning("splitfuse leaves attention to vLLM's own backend: %s.", reason)
        return

    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    for name, path in _BACKENDS.items():
        register_backend(AttentionBackendEnum[name], f"{__name__}.{path}")
    for name in _OPENPANGU_MODELS:
        vllm.ModelRegistry.register_model(name, f"{__name__}._openpangu:{name}")
    _register_cache_types()


def _register_cache_types() -> None:
    """Names the 16-bit caches anew: vLLM 0.35 refuses its own names under other weights."""
    import torch
    from vllm.config import cache
    from vllm.v1.kv_cache_interface import KVQuantMode

    if not hasattr(cache, "register_kv_cache_dtype"):
        return
    for name, dtype in _settings.OWN_CACHE_TYPES.items():
        handler = {
            "name": name,
            "torch_dtype": lambda _, dtype=dtype: getattr(torch, dtype),
            "quant_mode": lambda _: KVQuantMode.NONE,
        }
        cache.register_kv_cache_dtype(name)(type(name, (), handler))
