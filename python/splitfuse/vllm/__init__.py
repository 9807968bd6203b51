"""The vLLM plug-in. vLLM finds `register` through an entry point, so there is nothing to call.

Every vLLM process imports this module, on every platform, so it names the plug-in's classes by
their paths and leaves it to vLLM to import those that a model needs.
"""

import multiprocessing

from splitfuse.vllm import _settings

__all__ = ["register"]

_OPENPANGU_MODELS = (
    "PanguEmbeddedForCausalLM",
    "PanguProMoEV2ForCausalLM",
    "PanguUltraMoEForCausalLM",
)


def register() -> None:
    """Makes splitfuse vLLM's attention backend, if the platform is a CPU on which it wins."""
    from vllm.platforms import current_platform

    from splitfuse.vllm._log import describe, log_staying_off

    if not current_platform.is_cpu():
        return
    _settings.approximate()  # Refuses a bad value, whichever backend comes to serve.
    reason = _settings.reason_to_stay_off()
    if reason is None:
        try:
            reason = _take_over()
        except Exception as error:  # An exception from here would stop vLLM.
            reason = f"it cannot register with this vLLM ({describe(error)})"
    if reason and multiprocessing.parent_process() is None:  # The workers would only repeat it.
        log_staying_off(reason)


def _take_over() -> str | None:
    """Returns why vLLM's own backend remains the default, if it does."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from splitfuse.vllm import _machine, _metadata, _platform, _selection, _start_up

    # vLLM takes CPU_ATTN on a CPU whatever backend is asked for.
    backend = f"{_selection.__name__}.CPU_ATTN"
    _platform.install_hooks(backend, f"{_selection.__name__}.CPU_MLA")
    _register_additions()
    if reason := _machine.reason_to_step_aside() or _start_up.failure(_metadata.check_fields):
        return reason
    register_backend(AttentionBackendEnum.CPU_ATTN, backend)
    return None


def _register_additions() -> None:
    """What vLLM cannot run on a CPU by itself, and so is ours on every CPU."""
    import vllm
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from splitfuse.vllm._type_names import register_names

    # Models with values narrower than their keys ask for this one by name.
    if narrow := AttentionBackendEnum.__members__.get("FLASH_ATTN_DIFFKV"):
        register_backend(narrow, f"{__name__}._selection.{narrow.name}")
    for name in _OPENPANGU_MODELS:
        vllm.ModelRegistry.register_model(name, f"{__name__}._openpangu:{name}")
    register_names()
