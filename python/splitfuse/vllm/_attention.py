"""One layer's attention: a cache write and a run of the step's plan."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

import splitfuse as sf
from splitfuse.vllm import _approximation, _context_parallel
from splitfuse.vllm._blocks import wrap_blocks
from splitfuse.vllm._cache_types import FP8_TYPES, INTEGER_TYPES
from splitfuse.vllm._key_center import key_center, mean_turn
from splitfuse.vllm._log import log_hand_back, log_serving, refuse
from splitfuse.vllm._plans import band_of
from splitfuse.vllm._step import Step
from splitfuse.vllm._support import check_layer, check_options


class SplitfuseAttention(CPUAttentionBackendImpl):
    """The stock class keeps the layer's options, and serves the layer if it is handed back."""

    supports_dcp = True
    can_return_lse_for_decode = True
    supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_options(inspect.signature(super().__init__).bind(*args, **kwargs))
        self.is_decoder = self.attn_type == AttentionType.DECODER
        self.has_cache = self.is_decoder or self.attn_type == AttentionType.ENCODER_DECODER
        self.window = band_of(self.sliding_window)
        self.softcap = self.logits_soft_cap or None
        # Gives the keys and values that every query sees, in a model that has such.
        self.sink_rows: Callable[[], tuple[torch.Tensor, torch.Tensor]] | None = None
        # The ALiBi slopes of all the ranks that share this layer's keys.
        self.group_slopes: torch.Tensor | None = None
        # The layer that writes this layer's blocks, if that is another.
        self.owner: Any = None
        # vLLM clears an attribute of this name when it frees the cache.
        self._kv_view_cache: tuple[torch.Tensor, object, sf.KVCache] | None = None
        # Why vLLM's own backend serves this layer, if it does.
        self.handed_back: str | None = None
        self.keeps_sketch, self._products = False, "exact"
        self._choose_backend()
        self._mean_turn = None
        # The scales of an fp8 checkpoint are those of keys without a centre.
        centers_sketch = self.keeps_sketch and self.kv_cache_dtype not in FP8_TYPES
        if centers_sketch or (self.has_cache and self.kv_cache_dtype in INTEGER_TYPES):
            self._mean_turn = mean_turn(get_current_vllm_config().model_config, self.head_size)

    def _choose_backend(self) -> None:
        config = get_current_vllm_config()
        self.handed_back = check_layer(config, self.kv_cache_dtype, self.attn_type)
        if self.handed_back:
            log_hand_back(self.handed_back)
        else:
            log_serving()
        self.keeps_sketch = _approximation.choose_sketch(config, self)
        self._products = _approximation.products()

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        super().process_weights_after_loading(act_dtype)
        self._kv_view_cache = None  # The centre of the keys follows the weights.

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if self.handed_back:
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
        elif self.has_cache:
            count = slot_mapping.shape[0]
            if key.shape[0] > count:  # The later rows are padding.
                key, value = key[:count], value[:count]
            self._pages(layer, kv_cache).write(key, value, slot_mapping)

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Step | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        step = attn_metadata
        if output_scale is not None or output_block_scale is not None:
            refuse("fused output quantisation", "its output is never quantised")
        if step is None:  # vLLM is measuring its memory, and has no cache yet.
            return output.zero_()
        if self.handed_back:
            super().forward(layer, query, key, value, kv_cache, step, output)
            return output

        if self.has_cache:
            cache = self._pages(layer, kv_cache)
        else:
            cache = sf.KVCache.wrap(key, value, "NHD")
        sink_keys, sink_values = self.sink_rows() if self.sink_rows else (None, None)
        if step.sharded:
            if self.alibi_slopes is not None and self.group_slopes is None:
                self.group_slopes = _context_parallel.gather_slopes(self.alibi_slopes)
            _context_parallel.attend_across_ranks(
                self._plan(layer, step, cache, _context_parallel.num_ranks() * self.num_heads),
                query,
                cache,
                scale=self.scale,
                softcap=self.softcap,
                group_slopes=self.group_slopes,
                sink_keys=sink_keys,
                sink_values=sink_values,
                sink_logits=self.sinks,
                products=self._products,
                out=output,
            )
            return output
        self._plan(layer, step, cache, self.num_heads).run(
            query,
            cache,
            scale=self.scale,
            softcap=self.softcap,
            alibi_slopes=self.alibi_slopes,
            sink_keys=sink_keys,
            sink_values=sink_values,
            sink_logits=self.sinks,
            skip_mass=_approximation.skip_mass(cache),
            products=self._products,
            out=output,
        )
        return output

    def _plan(self, layer: Any, step: Step, cache: sf.KVCache, num_q_heads: int) -> sf.Plan:
        # Gemma 4's windowed layers have this flag. They keep their spans even if they share a
        # step with its full-attention layers, for which the model clears mm_prefix_range.
        if step.spans is None or not (step.mm_prefix_range or layer.mm_prefix_clamp_sliding_window):
            return step.plans.get(step.batch, step.causal, self.window, cache, num_q_heads)
        within_window = layer.mm_prefix_clamp_sliding_window
        beyond_window = not within_window and 0 < self.sliding_window < step.spans.longest()
        if beyond_window and self.alibi_slopes is not None:
            refuse("ALiBi in a span that is longer than the window", "the distances would be wrong")
        return step.plans.get(*step.spans.cut(self.window, within_window), cache, num_q_heads)

    def _pages(self, layer: Any, blocks: torch.Tensor) -> sf.KVCache:
        if self.owner is not None:  # Its scales and its centre give the bytes their meaning.
            pages: sf.KVCache = self.owner.impl._pages(self.owner, self.owner.kv_cache)
            return pages
        scales = layer._k_scale, layer._v_scale
        numbers = self.kv_cache_dtype in FP8_TYPES and [scale.tolist() for scale in scales]
        wrapped = self._kv_view_cache
        if wrapped is None or wrapped[0] is not blocks or wrapped[1] != numbers:
            pages = wrap_blocks(
                blocks,
                self.kv_cache_dtype,
                layer.head_size,
                layer.head_size_v,
                fp8_scales=scales,
                key_center=None if self._mean_turn is None else key_center(layer, self._mean_turn),
                keeps_sketch=self.keeps_sketch,
            )
            wrapped = self._kv_view_cache = blocks, numbers, pages
        return wrapped[2]
