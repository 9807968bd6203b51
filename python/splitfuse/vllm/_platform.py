"""Extends two methods of vLLM's CPU platform, which has no hook for either."""

import functools
from typing import Any

from vllm.config import VllmConfig, get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from splitfuse.vllm import _settings
from splitfuse.vllm._needs import IMAGE_SPANS, needs, record_needs


@functools.cache  # vLLM may load its plug-ins more than once.
def install_hooks(backend_path: str) -> None:
    platform = type(current_platform)
    update_config, choose_backend = platform.check_and_update_config, platform.get_attn_backend_cls

    def check_and_update_config(vllm_config: VllmConfig) -> None:
        update_config(vllm_config)
        if not _settings.reason_to_stay_off():
            record_needs(vllm_config)
            _keep_images_whole(vllm_config)

    def get_attn_backend_cls(selected: Any, attn_selector_config: Any, **options: Any) -> str:
        stepped_aside = not AttentionBackendEnum.CPU_ATTN.is_overridden()
        if stepped_aside and _is_beyond_stock(attn_selector_config):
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


def _is_beyond_stock(layer: Any) -> bool:
    if layer.use_mla or layer.use_sparse or _settings.reason_to_stay_off():
        return False
    stock = AttentionBackendEnum.CPU_ATTN.get_class()
    return bool(needs(get_current_vllm_config())) or not stock.supports_head_size(layer.head_size)
