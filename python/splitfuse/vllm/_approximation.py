"""What SPLITFUSE_APPROXIMATE=1 gives each layer: a prefill in int8, and decodes that skip keys."""

from typing import Any

from vllm.config import VllmConfig

import splitfuse as sf
from splitfuse.vllm import _settings
from splitfuse.vllm._log import log_only_int8

SKIP_MASS = 0.02
SKETCH_CHANNELS = 16  # A sketch's head size is a multiple of this.
# Beyond these, the kernels skip nothing.
_FEWEST_KEYS, _LARGEST_GROUP = 2048, 32

# The layers of the newest engine. vLLM sizes blocks with neither a layer nor its configuration.
_layers: dict[str, Any] = {}


def choose_sketch(config: VllmConfig, attention: Any) -> bool:
    """Whether a layer that is being made keeps a sketch. The log says why not."""
    global _layers
    if not _settings.approximate():
        return False
    _layers = config.compilation_config.static_forward_context
    if attention.handed_back:
        return False
    if obstacle := _obstacle(config, attention):
        log_only_int8(obstacle)
    return obstacle is None


def blocks_have_room_for_sketch() -> bool:
    """All layers have it if one needs it, since vLLM would pad their blocks to one size anyway."""
    attentions = (getattr(layer, "impl", None) for layer in _layers.values())
    return _settings.approximate() and any(getattr(a, "keeps_sketch", False) for a in attentions)


def products() -> str:
    return "int8" if _settings.approximate() else "exact"


def skip_mass(cache: sf.KVCache) -> float:
    """The cache decides, since it may be another layer's."""
    return SKIP_MASS if cache.has_sketch else 0.0


def _obstacle(config: VllmConfig, attention: Any) -> str | None:
    is_sharded = config.parallel_config.decode_context_parallel_size > 1
    obstacles = {
        "encoders and cross attention": not attention.is_decoder,
        "decode context parallelism": is_sharded,
        f"a --max-model-len under {_FEWEST_KEYS}": config.model_config.max_model_len < _FEWEST_KEYS,
        f"sliding windows under {_FEWEST_KEYS} tokens": 0 < attention.sliding_window < _FEWEST_KEYS,
        f"a head size that {SKETCH_CHANNELS} does not divide": (
            attention.head_size % SKETCH_CHANNELS != 0
        ),
        f"over {_LARGEST_GROUP} query heads for each KV head": (
            attention.num_heads > _LARGEST_GROUP * attention.num_kv_heads
        ),
        "ALiBi": attention.alibi_slopes is not None,
        "a soft cap": attention.softcap is not None,
    }
    return next((name for name, applies in obstacles.items() if applies), None)
