"""Extends two methods of vLLM's CPU platform, which has no hook for either."""

import functools
from typing import Any
from unittest.mock import patch

from vllm.config import VllmConfig, get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from splitfuse.vllm import _settings
from splitfuse.vllm._cache_types import FP8_TYPES
from splitfuse.vllm._log import log_hand_back, refuse_after_hand_back
from splitfuse.vllm._needs import IMAGE_SPANS, LATENT, has_connector, needs, record_needs


@functools.cache  # vLLM may load its plug-ins more than once.
def install_hooks(backend_path: str, latent_path: str) -> None:
    platform = type(current_platform)
    update_config, choose_backend = platform.check_and_update_config, platform.get_attn_backend_cls

    def check_and_update_config(vllm_config: VllmConfig) -> None:
        if _settings.reason_to_stay_off():
            update_config(vllm_config)
            return
        if LATENT in needs(vllm_config):
            # For its own MLA kernels, vLLM would turn off chunks and cached prefixes, and set the
            # block size to 16.
            with patch.object(type(vllm_config.model_config), "use_mla", False):
                update_config(vllm_config)
        else:
            update_config(vllm_config)
        record_needs(vllm_config)
        _keep_images_whole(vllm_config)

    def get_attn_backend_cls(selected: Any, attn_selector_config: Any, **options: Any) -> str:
        layer = attn_selector_config
        if not (layer.use_sparse or _settings.reason_to_stay_off()):
            is_default = AttentionBackendEnum.CPU_ATTN.is_overridden()
            if layer.use_mla:
                if _serves_latent_layer(is_default):
                    return latent_path
            elif not is_default and _is_beyond_stock(layer):
                return backend_path
        return choose_backend(selected, attn_selector_config, **options)

    platform.check_and_update_config = staticmethod(check_and_update_config)
    platform.get_attn_backend_cls = staticmethod(get_attn_backend_cls)


def _keep_images_whole(config: VllmConfig) -> None:
    """An image's first token sees its last, so both must be in one step, as on a GPU."""
    scheduler = config.scheduler_config
    if IMAGE_SPANS not in needs(config) or not scheduler.is_multimodal_model:
        return
    scheduler.disable_chunked_mm_input = True
    if _settings.release_is_before((0, 34)) and scheduler.scheduler_cls is None:
        scheduler.scheduler_cls = f"{__package__}._scheduler.WholeImageScheduler"


def _serves_latent_layer(is_default: bool) -> bool:
    config = get_current_vllm_config()
    beyond_stock = needs(config)
    if not has_connector(config):
        return is_default or bool(beyond_stock)
    # Connectors know latent blocks by the class of the stock backend's metadata.
    what = "latent attention (MLA) under a KV connector"
    if beyond_stock:
        refuse_after_hand_back(" or ".join(beyond_stock), what)
    if is_default:
        log_hand_back(what)
    return False


def _is_beyond_stock(layer: Any) -> bool:
    if layer.kv_cache_dtype in FP8_TYPES and layer.head_size % 32:
        return True
    stock = AttentionBackendEnum.CPU_ATTN.get_class()
    return bool(needs(get_current_vllm_config())) or not stock.supports_head_size(layer.head_size)
