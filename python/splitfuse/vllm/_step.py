"""One forward pass of one group of layers."""

from dataclasses import dataclass

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_dcp_group
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.attention.backends.cpu_attn import CPUAttentionMetadata, CPUAttentionMetadataBuilder
from vllm.v1.kv_cache_interface import AttentionSpec

import splitfuse as sf
from splitfuse.vllm import _settings
from splitfuse.vllm._log import logger, refuse, refuse_after_hand_back
from splitfuse.vllm._metadata import slots_match_lengths, unknown_fields
from splitfuse.vllm._needs import IMAGE_SPANS, REFERENCE_WINDOWS
from splitfuse.vllm._plans import Plans
from splitfuse.vllm._sharing import follow_owners
from splitfuse.vllm._spans import Ranges, Spans, find_spans


@dataclass(kw_only=True)
class Step(CPUAttentionMetadata):
    """Extends the stock metadata, whose fields some models read and vLLM's wrappers replace."""

    batch: sf.Batch
    plans: Plans
    sharded: bool
    spans: Spans | None
    # Gemma 4 clears a field of this name to keep its full-attention layers causal.
    mm_prefix_range: Ranges | None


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
        layers = vllm_config.compilation_config.static_forward_context
        follow_owners(layer_names, layers)
        group = [layers[name] for name in layer_names]
        if len({(bool(layer.impl.handed_back), layer.impl.is_decoder) for layer in group}) > 1:
            refuse(
                f"the group of {layer_names[0]}",
                "its layers differ in their backend or in their kind of attention",
            )
        attention = group[0].impl
        self._paged = attention.has_cache
        self._decoder = attention.is_decoder
        self._handed_back = attention.handed_back
        self._plans = Plans(_settings.share_prefixes() and self._paged)
        self._unknown_fields = unknown_fields()

        # Not the layer's own dcp_world_size: a draft model's is 1 even where its cache is sharded.
        self._shard = None
        parallel = vllm_config.parallel_config
        if self._paged and parallel.decode_context_parallel_size > 1 and kv_cache_spec.dcp_sharded:
            ranks, interleave = get_dcp_group(), parallel.cp_kv_cache_interleave_size
            self._shard = sf.Shard(ranks.rank_in_group, ranks.world_size, interleave)

        # In the other cases, a step's slots need not be those of each request's last tokens.
        self._must_check_slots = (
            self._decoder
            and self._shard is None
            and vllm_config.speculative_config is None
            and not vllm_config.cache_config.kv_sharing_fast_prefill
        )

        self._stock = None
        if self._handed_back:
            if any(layer.head_size_v != layer.head_size for layer in group):
                refuse_after_hand_back("unequal key and value sizes", self._handed_back)
            if self._shard is not None:
                refuse_after_hand_back("decode context parallelism", self._handed_back)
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
        if common.rswa_prefix_lens is not None:
            refuse(REFERENCE_WINDOWS, "this step has some that its model did not declare")
        ranges = common.mm_req_doc_ranges
        has_spans = self._decoder and bool(ranges) and any(ranges.values())
        if self._stock is not None:
            if has_spans:
                refuse_after_hand_back(IMAGE_SPANS, self._handed_back)
            return self._stock.build(common_prefix_len, common, fast_build)
        for name, default in self._unknown_fields.items():
            if getattr(common, name) is not default:
                logger.warning_once(
                    "splitfuse, like vLLM's own backend, ignores the new metadata field %s.", name
                )

        count = common.num_reqs
        q_lens = common.query_start_loc[: count + 1].diff()
        causal = common.causal if self._decoder else False
        if isinstance(causal, torch.Tensor):
            causal = causal[:count]
        spans = None
        if self._paged:
            kv_lens, table = common.seq_lens[:count], common.block_table_tensor[:count]
            if self._must_check_slots:
                self._check_slots(common, has_history=bool((kv_lens > q_lens).any()))
            batch = sf.Batch(q_lens, kv_lens, table, shard=self._shard)
            if has_spans:
                spans = find_spans(ranges, q_lens, kv_lens, causal, table, self._shard)
        else:
            batch = sf.Batch(q_lens, q_lens)
        return Step(
            num_actual_tokens=common.num_actual_tokens,
            max_query_len=common.max_query_len,
            query_start_loc=common.query_start_loc,
            max_seq_len=common.max_seq_len,
            seq_lens=common.seq_lens,
            block_table=common.block_table_tensor,
            slot_mapping=common.slot_mapping,
            scheduler_metadata=None,
            causal=causal,
            batch=batch,
            plans=self._plans,
            sharded=self._shard is not None,
            spans=spans,
            mm_prefix_range=ranges,
        )

    def _check_slots(self, common: CommonAttentionMetadata, has_history: bool) -> None:
        """The start-up check cannot run the model runner, so its first steps are checked here."""
        if not slots_match_lengths(common, self.kv_cache_spec.block_size):
            refuse(
                "this vLLM",
                "its slot_mapping does not follow from seq_lens, query_start_loc and block_table",
            )
        self._must_check_slots = not has_history
