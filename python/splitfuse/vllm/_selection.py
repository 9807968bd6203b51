"""vLLM looks its backends up here, and gets ours if it passes the start-up check."""

import weakref
from typing import Any

from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from splitfuse.vllm import _metadata, _start_up
from splitfuse.vllm._log import log_staying_off, refuse
from splitfuse.vllm._needs import LATENT, needs

# Some models look their backend up for every layer, and one check is enough for them all.
_passed: weakref.WeakValueDictionary[int, VllmConfig] = weakref.WeakValueDictionary()


def __getattr__(name: str) -> Any:
    if name == "FLASH_ATTN_DIFFKV":
        return _checked("NarrowValuesBackend", ["unequal key and value sizes"])
    if name == "CPU_MLA":
        return _checked("LatentBackend", [LATENT])
    if name == "CPU_ATTN":
        config = get_current_vllm_config_or_none()
        return _checked("SplitfuseBackend", needs(config) if config else [])
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def backend_for(need: str) -> Any:
    """Our backend, for a layer that no other can serve."""
    return _checked("SplitfuseBackend", [need])


def _checked(class_name: str, beyond_stock: list[str]) -> Any:
    failure = _start_up.failure(_check)
    if failure is None:
        return resolve_obj_by_qualname(f"{__package__}._backend.{class_name}")
    if beyond_stock:
        refuse(" or ".join(beyond_stock), f"{failure}, and its own CPU backend cannot either")
    log_staying_off(failure)
    return resolve_obj_by_qualname(AttentionBackendEnum.CPU_ATTN.value)


def _check() -> None:
    _metadata.check_fields()
    # Imported here, since a vLLM that lacks what the backend imports fails the check too.
    from splitfuse.vllm._trial import check_answers

    config = get_current_vllm_config_or_none()
    makes_layers = config is not None and config.model_config is not None
    if makes_layers and id(config) not in _passed:
        check_answers(config)
        _passed[id(config)] = config
