"""Decode context parallelism, for prompts as well as decodes.

The ranks of a group hold one KV head, each with its own shard of the keys and its own query heads.
Every rank attends all the group's heads to its shard. Then each head's partials go to the rank
that owns the head, which merges them.
"""

import torch
from vllm.distributed import get_dcp_group

import splitfuse as sf


def num_ranks() -> int:
    return get_dcp_group().world_size


def gather_slopes(alibi_slopes: torch.Tensor) -> torch.Tensor:
    """The slopes of all the group's heads."""
    return get_dcp_group().all_gather(alibi_slopes, dim=0)


def attend_across_ranks(
    plan: sf.Plan,
    query: torch.Tensor,
    cache: sf.KVCache,
    *,
    scale: float,
    out: torch.Tensor,
    softcap: float | None = None,
    group_slopes: torch.Tensor | None = None,
    sink_keys: torch.Tensor | None = None,
    sink_values: torch.Tensor | None = None,
    sink_logits: torch.Tensor | None = None,
    products: str = "exact",
) -> None:
    """`plan` and `group_slopes` cover all the group's heads, and the rest this rank's."""
    group = get_dcp_group()
    size, rank = group.world_size, group.rank_in_group
    num_tokens, num_heads, value_dim = out.shape

    # Sinks count once: a head's logit joins its owner's partial, and sink rows the first rank's.
    group_logits = None
    if sink_logits is not None:
        group_logits = torch.full((size, num_heads), -torch.inf, dtype=torch.float32)
        group_logits[rank] = sink_logits
        group_logits = group_logits.flatten()

    # Heads come first and each row ends with its LSE, so that one exchange moves everything.
    sent = torch.empty(size * num_heads, num_tokens, value_dim + 1, dtype=torch.float32)
    lse: torch.Tensor
    _, lse = plan.run(
        group.all_gather(query.contiguous(), dim=1),
        cache,
        scale=scale,
        softcap=softcap,
        alibi_slopes=group_slopes,
        sink_keys=sink_keys if rank == 0 else None,
        sink_values=sink_values if rank == 0 else None,
        sink_logits=group_logits,
        products=products,
        out=sent[..., :-1].transpose(0, 1),
        return_lse=True,
    )
    sent[..., -1] = lse.T

    received = torch.empty_like(sent)
    torch.distributed.all_to_all_single(received, sent, group=group.device_group)
    partials = received.unflatten(0, (size, num_heads))
    outs, lses = partials[..., :-1], partials[..., -1].contiguous()
    sf.merge(list(outs), list(lses), out=out.transpose(0, 1))
