"""The centre of a Qwen2 layer's keys, subtracted before an integer cache or a sketch rounds them.

Those keys have a bias in the hundreds in a few channels that the rotary embedding turns slowly.
The centre is the turned bias, averaged over all positions: nearly the bias in those channels, and
nearly 0 in the fast ones. Any centre gives the same attention, but for the rounding.

It comes from the weights. The first keys would do too, but they are often those of vLLM's warm-up,
and else would let one request decide the rounding of all later ones.
"""

import functools
import weakref
from typing import Any

import torch
from vllm.config import ModelConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.rotary_embedding import get_rope

from splitfuse.vllm._log import logger

# The module that holds each attention layer, and so the projection of its keys.
_parents: weakref.WeakKeyDictionary[Attention, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def mean_turn(model: ModelConfig, head_size: int) -> torch.Tensor | None:
    """The mean of exp(i angle) for each pair of channels, or None if keys need no centre.

    Call it while the layer is made.
    """
    text = model.hf_text_config
    if not text.model_type.startswith("qwen2"):
        return None
    _record_parents()
    with torch.device("cpu"):
        rope = get_rope(
            head_size, text.max_position_embeddings, rope_parameters=text.rope_parameters
        )
    table = getattr(rope, "cos_sin_cache", None)
    if table is None or table.shape[1] != head_size:
        return None
    return torch.complex(*table[: model.max_model_len].mean(0, dtype=torch.float32).chunk(2))


def key_center(layer: Attention, turn: torch.Tensor) -> torch.Tensor | None:
    """[kv_heads, head_size], from the weights as they are now."""
    parent = _parents[layer]() if layer in _parents else None
    projection = getattr(parent, "qkv_proj", None)
    if projection is None:
        logger.warning_once(
            "splitfuse cannot find the bias of this model's keys. If it is large, an integer "
            "cache loses much accuracy, and SPLITFUSE_APPROXIMATE=1 skips no keys. "
            "--kv-cache-dtype auto stays accurate."
        )
        return None
    if projection.bias is None or hasattr(parent, "k_norm"):
        return None
    heads = projection.bias.detach().float().view(-1, layer.head_size)
    of_keys = heads[layer.num_heads :][: layer.num_kv_heads]
    center = torch.complex(*of_keys.chunk(2, dim=1)) * turn
    return torch.cat([center.real, center.imag], dim=1)


@functools.cache
def _record_parents() -> None:
    """vLLM gives a backend no way to reach the model, but PyTorch tells as it is put together."""

    def record(parent: torch.nn.Module, _: str, child: torch.nn.Module) -> None:
        if isinstance(child, Attention):
            _parents.setdefault(child, weakref.ref(parent))

    torch.nn.modules.module.register_module_module_registration_hook(record)
