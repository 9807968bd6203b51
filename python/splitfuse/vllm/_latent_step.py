"""One forward pass of a group of latent layers, and which of two routes each request takes.

Absorbed: vLLM folds the projection of keys and values into the queries and the output, and all
heads attend to the cached latents. Expanded: the latents are projected to each head's keys and
values, which are narrower. That repays the projection only if a request has many new tokens.
"""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from vllm.v1.attention.backend import CommonAttentionMetadata

import splitfuse as sf
from splitfuse.vllm._step import Step, StepBuilder


class Prompt(NamedTuple):
    """A request on the expanded route."""

    rows: slice  # Among the tokens of that route.
    slots: torch.Tensor  # Of all its keys.


@dataclass(kw_only=True)
class LatentStep(Step):
    """`batch` has the absorbed requests, which lead the step. vLLM calls them decodes."""

    prompts: list[Prompt]
    num_decodes: int
    num_prefills: int
    # vLLM's layer asks only whether these are there.
    decode: bool = True
    prefill: None = None


class LatentStepBuilder(StepBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        layers = self.vllm_config.compilation_config.static_forward_context
        limits = [layers[name].impl.most_absorbed_tokens() for name in self.layer_names]
        # LoRA picks adapters by the step's tokens, so it cannot project cached ones.
        may_expand = self._shard is None and self.vllm_config.lora_config is None
        # The V1 runner puts the requests up to this length first. V2 sorts them all by length.
        self.reorder_batch_threshold = max(limits) if may_expand and None not in limits else None

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> LatentStep:
        common = common_attn_metadata
        step = super().build(common_prefix_len, common, fast_build)
        starts = common.query_start_loc[: common.num_reqs + 1].tolist()
        count, limit = common.num_reqs, self.reorder_batch_threshold
        if limit is not None and step.causal is True and step.spans is None:
            short = takewhile(lambda r: starts[r + 1] - starts[r] <= limit, range(count))
            count = len(list(short))

        prompts = []
        step.num_decode_tokens = common.num_actual_tokens
        if count < common.num_reqs:
            batch, absorbed = step.batch, starts[count]
            for request in range(count, common.num_reqs):
                rows = slice(starts[request] - absorbed, starts[request + 1] - absorbed)
                prompts.append(Prompt(rows, self._slots(common, request)))
            step.batch = sf.Batch(
                batch.q_lens[:count], batch.kv_lens[:count], batch.page_table[:count]
            )
            step.num_decode_tokens = absorbed
        return LatentStep(
            **vars(step), prompts=prompts, num_decodes=count, num_prefills=len(prompts)
        )

    def _slots(self, common: CommonAttentionMetadata, request: int) -> torch.Tensor:
        size = self.kv_cache_spec.block_size
        positions = torch.arange(int(common.seq_lens[request]))
        blocks: torch.Tensor = common.block_table_tensor[request, positions // size]
        return blocks.long() * size + positions % size
