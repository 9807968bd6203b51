"""One forward pass of one group of layers: its batch, and the plans that the layers share."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_dcp_group
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.attention.backends.cpu_attn import CPUAttentionMetadata, CPUAttentionMetadataBuilder
from vllm.v1.kv_cache_interface import AttentionSpec

import splitfuse as sf
from splitfuse.vllm import _settings
from splitfuse.vllm._support import refuse, refuse_after_hand_back

Band = tuple[int, int] | None


class _Planned(NamedTuple):
    plan: sf.Plan
    batch: sf.Batch
    geometry: sf.CacheGeometry


class Plans:
    """A plan for each head count and window of a group, updated in place from step to step.

    The first layer that needs a plan updates it. So a plan always fits the step that is running,
    even if vLLM has built a later one (a drafter's) in the meantime.
    """

    def __init__(self, share_prefixes: bool) -> None:
        self._share_prefixes = share_prefixes
        self._plans: dict[tuple[int, Band], _Planned] = {}

    def get(self, step: "Step", cache: sf.KVCache, num_q_heads: int, window: Band) -> sf.Plan:
        last = self._plans.get((num_q_heads, window))
        if last is not None and last.batch is step.batch:
            return last.plan
        geometry = cache.geometry
        if last is not None and last.geometry == geometry:
            plan = last.plan
            plan.update(step.batch, causal=step.causal)
        else:
            plan = sf.Plan(
                step.batch,
                geometry,
                num_q_heads,
                causal=step.causal,
                window=window,
                share_prefixes=self._share_prefixes,
            )
        self._plans[num_q_heads, window] = _Planned(plan, step.batch, geometry)
        return plan


@dataclass(kw_only=True)
class Step(CPUAttentionMetadata):
    """Extends the stock metadata, whose fields some models read and vLLM's wrappers replace."""

    batch: sf.Batch
    plans: Plans
    sharded: bool


class StepBuilder(AttentionMetadataBuilder):
    """Translates vLLM's description of a step into a batch."""

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # The layers of a group have one cache type and one kind of attention.
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        attention = layer.impl
        self._paged = attention.has_cache
        self._decoder = attention.is_decoder
        self._plans = Plans(_settings.share_prefixes() and self._paged)

        # Not the layer's own dcp_world_size: a draft model's is 1 even where its cache is sharded.
        self._shard = None
        parallel = vllm_config.parallel_config
        if self._paged and parallel.decode_context_parallel_size > 1 and kv_cache_spec.dcp_sharded:
            group, interleave = get_dcp_group(), parallel.cp_kv_cache_interleave_size
            self._shard = sf.Shard(group.rank_in_group, group.world_size, interleave)

        self._stock = None
        if attention.handed_back:
            if layer.head_size_v != layer.head_size:
                refuse_after_hand_back("unequal key and value sizes", attention.handed_back)
            if self._shard is not None:
                refuse_after_hand_back("decode context parallelism", attention.handed_back)
            self._stock = CPUAttentionMetadataBuilder(
                kv_cache_spec, layer_names, vllm_config, device
            )

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> CPUAttentionMetadata:
        common = common_attn_metadata
        if self._stock is not None:
            return self._stock.build(common_prefix_len, common, fast_build)
        if common.rswa_prefix_lens is not None or any((common.mm_req_doc_ranges or {}).values()):
            refuse(
                "this step",
                "it has image spans or reference windows that its model did not declare",
            )

        count = common.num_reqs
        q_lens = common.query_start_loc[: count + 1].diff()
        if self._paged:
            table = common.block_table_tensor[:count]
            batch = sf.Batch(q_lens, common.seq_lens[:count], table, shard=self._shard)
        else:
            batch = sf.Batch(q_lens, q_lens)
        causal = common.causal if self._decoder else False
        return Step(
            num_actual_tokens=common.num_actual_tokens,
            max_query_len=common.max_query_len,
            query_start_loc=common.query_start_loc,
            max_seq_len=common.max_seq_len,
            seq_lens=common.seq_lens,
            block_table=common.block_table_tensor,
            slot_mapping=common.slot_mapping,
            scheduler_metadata=None,
            causal=causal[:count] if isinstance(causal, torch.Tensor) else causal,
            batch=batch,
            plans=self._plans,
            sharded=self._shard is not None,
        )
