"""Latent attention stays with vLLM. Its backends are looked up through here only to say so."""

from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from splitfuse.vllm._log import log_hand_back


def __getattr__(name: str) -> Any:
    if name not in AttentionBackendEnum.__members__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    log_hand_back("latent attention (MLA)")
    return resolve_obj_by_qualname(AttentionBackendEnum[name].value)
