"""What the plug-in takes vLLM's description of a step to mean, and checks that it still does."""

from dataclasses import fields

import torch
from vllm.v1.attention import backend

from splitfuse.vllm._start_up import Mismatch

_READ = frozenset(
    {
        "block_table_tensor",
        "causal",
        "max_query_len",
        "max_seq_len",
        "mm_req_doc_ranges",
        "num_actual_tokens",
        "num_reqs",
        "query_start_loc",
        "rswa_prefix_lens",
        "seq_lens",
        "slot_mapping",
    }
)
# These repeat the others, serve other kinds of layer, or are folded in by vLLM's own wrappers.
_WITHOUT_EFFECT = frozenset(
    {
        "dcp_local_seq_lens",
        "dcp_local_seq_lens_cpu_upper_bound",
        "encoder_seq_lens",
        "encoder_seq_lens_cpu",
        "is_prefilling",
        "logits_indices_padded",
        "max_logits_per_req",
        "num_logits_indices",
        "positions",
        "query_start_loc_cpu",
        "replayssm_decode_base_cpu",
        "req_idx",
        "seq_lens_cpu_upper_bound",
    }
)


def _defaults() -> dict[str, object]:
    return {field.name: field.default for field in fields(backend.CommonAttentionMetadata)}


def unknown_fields() -> dict[str, object]:
    """The public fields that this vLLM has added, with their defaults."""
    return {
        name: default
        for name, default in _defaults().items()
        if name not in _READ | _WITHOUT_EFFECT and not name.startswith("_")
    }


def check_fields() -> None:
    """The fields exist, and vLLM draws the same conclusion from the lengths as we do."""
    if missing := _READ - set(_defaults()):
        raise Mismatch(f"its attention metadata has no {', '.join(sorted(missing))}")
    if not hasattr(backend.CommonAttentionMetadata, "compute_num_computed_tokens"):
        return
    starts = torch.tensor([0, 3, 4], dtype=torch.int32)
    common = backend.CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=torch.tensor([5, 8], dtype=torch.int32),
        num_reqs=2,
        num_actual_tokens=4,
        max_query_len=3,
        max_seq_len=8,
        block_table_tensor=torch.tensor([[1], [2]], dtype=torch.int32),
        slot_mapping=torch.tensor([34, 35, 36, 71]),
    )
    ours = common.seq_lens - common.query_start_loc.diff()
    if not ours.tolist() == common.compute_num_computed_tokens().tolist() == [2, 7]:
        raise Mismatch("seq_lens or query_start_loc has a new meaning")


def slots_match_lengths(common: backend.CommonAttentionMetadata, block_size: int) -> bool:
    """Whether vLLM stores each request's last token where we will look for it."""
    starts = common.query_start_loc[: common.num_reqs + 1].tolist()
    for request, length in enumerate(common.seq_lens[: common.num_reqs].tolist()):
        begin, end = starts[request : request + 2]
        if begin == end or (slot := int(common.slot_mapping[end - 1])) < 0:  # Padding.
            continue
        column, row = divmod(length - 1, block_size)
        blocks = common.block_table_tensor[request]
        if not 0 <= column < len(blocks) or slot != int(blocks[column]) * block_size + row:
            return False
    return True
