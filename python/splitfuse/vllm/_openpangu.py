"""openPangu's learned sink rows. vLLM imports its models through here, which replaces one layer.

vLLM's layer is tied to a GPU backend, and keeps the rows in cache blocks that nothing reserves.
Ours is an ordinary attention layer that gives them to each run, so any number of rows works, and
so do windows, prefix caching and the int8 cache.
"""

from typing import Any

import torch
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.attention import Attention, StaticSinkAttention
from vllm.model_executor.models.openpangu import (
    PanguEmbeddedForCausalLM,
    PanguProMoEV2ForCausalLM,
    PanguUltraMoEForCausalLM,
)

from splitfuse.vllm._backend import SplitfuseBackend
from splitfuse.vllm._support import refuse_after_hand_back

__all__ = ["PanguEmbeddedForCausalLM", "PanguProMoEV2ForCausalLM", "PanguUltraMoEForCausalLM"]


class SinkRowAttention(StaticSinkAttention):
    def __init__(self, *args: Any, sink_len: int, attn_backend: Any = None, **kwargs: Any) -> None:
        Attention.__init__(self, *args, attn_backend=SplitfuseBackend, **kwargs)
        if self.impl.handed_back:
            refuse_after_hand_back(f"{sink_len} sink rows", self.impl.handed_back)

    def update_sink_kv(self, sink_key: torch.Tensor, sink_value: torch.Tensor) -> None:
        self.impl.sink_keys = sink_key.detach()
        self.impl.sink_values = sink_value.detach()

    forward = Attention.forward
    # One hook, by its names in vLLM 0.32 and 0.35.
    get_kv_cache_spec = getattr(Attention, "get_kv_cache_spec", None)
    get_kv_cache_config = getattr(Attention, "get_kv_cache_config", None)


CustomOp.register_oot(SinkRowAttention, name="StaticSinkAttention")
