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
    OpenPanguSinkAttention,
    PanguEmbeddedForCausalLM,
    PanguProMoEV2ForCausalLM,
    PanguUltraMoEForCausalLM,
)

from splitfuse.vllm._log import refuse, refuse_after_hand_back
from splitfuse.vllm._selection import backend_for

__all__ = ["PanguEmbeddedForCausalLM", "PanguProMoEV2ForCausalLM", "PanguUltraMoEForCausalLM"]


class SinkRows:
    """Gives a layer's sink keys and values, as its weights are now.

    The keys are normalised weights. Several of vLLM's loaders and weight updates write weights
    without calling any hook, so the weights' bytes tell when to normalise them again.
    """

    def __init__(self, module: OpenPanguSinkAttention) -> None:
        self._module = module
        self._source: list[bytes] = []
        self._keys = torch.empty(0)

    def __call__(self) -> tuple[torch.Tensor, torch.Tensor]:
        keys, norm = self._module.param_sink_key, self._module.k_layernorm
        source = [x.detach().view(torch.uint8).numpy().tobytes() for x in (keys, norm.weight)]
        if source != self._source:
            self._source, self._keys = source, norm(keys).detach()
        return self._keys, self._module.param_sink_value.detach()


class SinkRowAttention(StaticSinkAttention):
    def __init__(self, *args: Any, sink_len: int, attn_backend: Any = None, **kwargs: Any) -> None:
        what = f"{sink_len} sink rows"
        Attention.__init__(self, *args, attn_backend=backend_for(what), **kwargs)
        if self.impl.handed_back:
            refuse_after_hand_back(what, self.impl.handed_back)
        self.impl.sink_rows = self._refuse_unknown_rows

    def _refuse_unknown_rows(self, *_: torch.Tensor) -> None:
        refuse(f"the sink rows of {self.layer_name}", "it cannot tell which weights they come from")

    update_sink_kv = _refuse_unknown_rows
    forward = Attention.forward
    # One hook, by its names before and since vLLM 0.35.
    get_kv_cache_spec = getattr(Attention, "get_kv_cache_spec", None)
    get_kv_cache_config = getattr(Attention, "get_kv_cache_config", None)


def _connect_sink_rows(module: OpenPanguSinkAttention) -> None:
    module.attn.impl.sink_rows = SinkRows(module)


CustomOp.register_oot(SinkRowAttention, name="StaticSinkAttention")
# The module's constructor calls this, whichever loader follows.
OpenPanguSinkAttention.post_weight_load = _connect_sink_rows
