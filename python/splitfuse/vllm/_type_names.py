"""Adds the plug-in's own names to --kv-cache-dtype."""

from typing import Literal, get_args

import torch
from pydantic.dataclasses import rebuild_dataclass
from vllm.config import cache
from vllm.utils.torch_utils import STR_DTYPE_TO_TORCH_DTYPE
from vllm.v1.kv_cache_interface import KVQuantMode

from splitfuse.vllm import _settings
from splitfuse.vllm._cache_types import INTEGER_TYPES, OWN_TYPES


def register_names() -> None:
    for name, dtype in OWN_TYPES.items():
        if hasattr(cache, "register_kv_cache_dtype"):
            _register(name, getattr(torch, dtype))
        elif _settings.release_is_before((0, 33)):
            _extend_closed_list(name, getattr(torch, dtype))


def _register(name: str, dtype: torch.dtype) -> None:
    mode = KVQuantMode.CUSTOM if name in INTEGER_TYPES else KVQuantMode.NONE
    handler = {"name": name, "torch_dtype": lambda _: dtype, "quant_mode": lambda _: mode}
    cache.register_kv_cache_dtype(name)(type(name, (), handler))


def _extend_closed_list(name: str, dtype: torch.dtype) -> None:
    """vLLM 0.32 has no hook. Its command line, configuration and selector each check a Literal."""
    from vllm.v1.attention import selector

    names = Literal[(*get_args(selector.CacheDType), name)]  # type: ignore[valid-type]
    selector.CacheDType = names
    cache.CacheConfig.__dataclass_fields__["cache_dtype"].type = names
    cache.CacheConfig.__pydantic_fields__["cache_dtype"].annotation = names
    rebuild_dataclass(cache.CacheConfig, force=True)
    STR_DTYPE_TO_TORCH_DTYPE[name] = dtype
