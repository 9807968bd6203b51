"""One layer's latent attention (DeepSeek's MLA), by the two routes of `_latent_step`."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import MLAAttentionImpl

import splitfuse as sf
from splitfuse.vllm import _approximation, _context_parallel, _settings
from splitfuse.vllm._blocks import wrap_latent_blocks
from splitfuse.vllm._latent_step import LatentStep
from splitfuse.vllm._log import log_only_int8, log_serving
from splitfuse.vllm._plans import band_of
from splitfuse.vllm._support import check_latent_layer

# Bounds the expanded keys and values: 128 MiB for DeepSeek-V3's 128 heads in bfloat16.
_KEYS_AT_ONCE = 2048


class LatentAttention(MLAAttentionImpl):
    supports_dcp = True
    supports_pcp = False
    can_return_lse_for_decode = True
    supports_mtp_with_cp_non_trivial_interleave_size = True
    is_decoder = has_cache = True
    handed_back = None

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        sliding_window: int | None,
        kv_cache_dtype: str,
        attn_type: str,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: torch.nn.Module,
        **other_options: Any,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.window = float(scale), band_of(sliding_window)
        self.kv_cache_dtype, self.kv_b_proj = kv_cache_dtype, kv_b_proj
        self.latent_dim, self.key_dim, self.value_dim = kv_lora_rank, qk_nope_head_dim, v_head_dim
        # Or vLLM's layer would exchange queries and results itself, with a kernel for GPUs.
        self.dcp_world_size = 1
        # vLLM clears an attribute of this name when it frees the cache.
        self._kv_view_cache: tuple[object, sf.KVCache] | None = None
        # For the expanded route. On the other, the many heads of a decode would pass for a prefill.
        self._products = "exact"
        self._accept(attn_type, other_options)

    def _accept(self, attn_type: str, other_options: dict[str, Any]) -> None:
        check_latent_layer(get_current_vllm_config(), self.kv_cache_dtype, attn_type, other_options)
        log_serving()
        self._products = _approximation.products()
        if _settings.approximate():
            log_only_int8("latent attention (MLA), whose absorbed route stays exact")

    def most_absorbed_tokens(self) -> int | None:
        """The new tokens at which both routes take as many products. None is never to expand."""
        expanded_dim = self.key_dim + self.value_dim
        saved_by_each_token = 2 * self.latent_dim - expanded_dim
        if self.window is not None or saved_by_each_token <= 0:
            return None
        return self.latent_dim * expanded_dim // saved_by_each_token

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() == 0:  # vLLM is measuring its memory.
            return
        count = slot_mapping.shape[0]  # Any later rows are padding.
        self._pages(kv_cache, k_scale).write(
            kv_c_normed[:count, None], None, slot_mapping, k_rope=_unless_empty(k_pe[:count])
        )

    def forward_mqa(
        self,
        q: tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: LatentStep,
        layer: Any,
    ) -> tuple[torch.Tensor, None]:
        """The absorbed route. `q` has the channels that meet the latents, and the rotary ones."""
        step, cache = attn_metadata, self._pages(kv_c_and_k_pe_cache, layer._k_scale)
        work = step.batch, step.causal, self.window
        if step.spans is not None:
            work = step.spans.cut(self.window, within_window=False)
        out = q[0].new_empty(q[0].shape)
        if step.sharded:
            plan = step.plans.get(*work, cache, _context_parallel.num_ranks() * self.num_heads)
            query = torch.cat(q, dim=-1)
            _context_parallel.attend_across_ranks(plan, query, cache, scale=self.scale, out=out)
        else:
            plan = step.plans.get(*work, cache, self.num_heads)
            plan.run(q[0], cache, q_rope=_unless_empty(q[1]), scale=self.scale, out=out)
        return out, None

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: LatentStep,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: None = None,  # vLLM gives one only to a step with its own `prefill`.
    ) -> None:
        """The expanded route. New keys too come from the cache, so both routes see them rounded."""
        cache = self._pages(kv_c_and_k_pe_cache, k_scale)
        for rows, slots in attn_metadata.prompts:
            output[rows] = self._attend_expanded(q[rows], cache, slots).flatten(1)
        output[attn_metadata.prompts[-1].rows.stop :] = 0

    def _attend_expanded(
        self, q: torch.Tensor, cache: sf.KVCache, slots: torch.Tensor
    ) -> torch.Tensor:
        out = q.new_zeros(len(q), self.num_heads, self.value_dim, dtype=torch.float32)
        lse = out.new_full(out.shape[:2], -torch.inf)
        for first_key in range(0, len(slots), _KEYS_AT_ONCE):
            part = slots[first_key : first_key + _KEYS_AT_ONCE]
            q_start = len(slots) - len(q) - first_key
            rows = slice(max(-q_start, 0), None)  # The others come before these keys.
            part_out, part_lse = sf.attention(
                q[rows],
                self._expand(cache, part, q.dtype),
                sf.Batch([len(q[rows])], [len(part)], q_starts=[max(q_start, 0)]),
                scale=self.scale,
                products=self._products,
                out_dtype="float32",
                return_lse=True,
            )
            sf.merge([out[rows], part_out], [lse[rows], part_lse], out=out[rows], lse=lse[rows])
        return out

    def _expand(self, cache: sf.KVCache, slots: torch.Tensor, dtype: torch.dtype) -> sf.KVCache:
        stored: Any = cache.read(slots, dtype=dtype)
        rope, latents = stored[0][..., self.latent_dim :], stored[1][:, 0]
        projected = self.kv_b_proj(latents)[0].unflatten(1, (self.num_heads, -1))
        keys, values = projected.split([self.key_dim, self.value_dim], dim=-1)
        key_rope = _unless_empty(rope.expand(-1, self.num_heads, -1))
        return sf.KVCache.wrap(keys, values, "NHD", key_rope=key_rope)

    def _pages(self, blocks: torch.Tensor, scale: torch.Tensor) -> sf.KVCache:
        source = blocks.data_ptr(), scale.tolist()  # vLLM views fp8 blocks anew for each call.
        if self._kv_view_cache is None or self._kv_view_cache[0] != source:
            cache = wrap_latent_blocks(blocks, self.kv_cache_dtype, self.latent_dim, scale)
            self._kv_view_cache = source, cache
        return self._kv_view_cache[1]


def _unless_empty(rotary_channels: torch.Tensor) -> torch.Tensor | None:
    return rotary_channels if rotary_channels.shape[-1] else None
