"""Decode context parallelism, for prompts as well as decodes.

The ranks of a group hold one KV head, each with its own shard of the keys and its own query heads.
Every rank attends all the group's heads to its shard. Then each head's partials go to the rank
that owns the head, which merges them.
"""

from typing import TYPE_CHECKING

import torch
from vllm.distributed import get_dcp_group

import splitfuse as sf
from splitfuse.vllm._step import Step

if TYPE_CHECKING:
    from splitfuse.vllm._attention import SplitfuseAttention


def attend_across_ranks(
    layer: "SplitfuseAttention",
    step: Step,
    query: torch.Tensor,
    cache: sf.KVCache,
    output: torch.Tensor,
) -> None:
    group = get_dcp_group()
    num_ranks, rank = group.world_size, group.rank_in_group
    num_tokens, num_heads, value_dim = output.shape

    if layer.alibi_slopes is not None and layer.group_slopes is None:
        layer.group_slopes = group.all_gather(layer.alibi_slopes, dim=0)
    # Sinks count once: a head's logit joins its owner's partial, and sink rows the first rank's.
    sink_logits = None
    if layer.sinks is not None:
        sink_logits = torch.full((num_ranks, num_heads), -torch.inf, dtype=torch.float32)
        sink_logits[rank] = layer.sinks
        sink_logits = sink_logits.flatten()

    # Heads come first and each row ends with its LSE, so that one exchange moves everything.
    sent = torch.empty(num_ranks * num_heads, num_tokens, value_dim + 1, dtype=torch.float32)
    lse: torch.Tensor
    _, lse = step.plans.get(step, cache, num_ranks * num_heads, layer.window).run(
        group.all_gather(query.contiguous(), dim=1),
        cache,
        scale=layer.scale,
        softcap=layer.softcap,
        alibi_slopes=layer.group_slopes,
        sink_keys=layer.sink_keys if rank == 0 else None,
        sink_values=layer.sink_values if rank == 0 else None,
        sink_logits=sink_logits,
        out=sent[..., :-1].transpose(0, 1),
        return_lse=True,
    )
    sent[..., -1] = lse.T

    received = torch.empty_like(sent)
    torch.distributed.all_to_all_single(received, sent, group=group.device_group)
    partials = received.unflatten(0, (num_ranks, num_heads))
    outs, lses = partials[..., :-1], partials[..., -1].contiguous()
    sf.merge(list(outs), list(lses), out=output.transpose(0, 1))
