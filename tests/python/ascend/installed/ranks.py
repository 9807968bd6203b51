"""A context-parallel decode in a graph, on real ranks. Run by test_ascend_install.py."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ascend_cases import Requests, on_device

pytestmark = pytest.mark.usefixtures("torch_npu")

RANKS = 2


def decode_on_a_rank(rank, torch_npu, store):
    """Keys are dealt to the ranks in turn, and each rank owns half of the query heads."""
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=120), world_size=RANKS, rank=rank
    )
    case = Requests([1, 1], [41, 1], kv_heads=1)
    shard = Requests([1, 1], [len(k[rank::RANKS]) for k in case.k], kv_heads=1)
    shard.k, shard.v = ([x[rank::RANKS] for x in parts] for parts in (case.k, case.v))
    arguments = on_device(shard.fused("TND", "flat", softmax_lse_flag=True))
    own_heads, steps = torch.zeros(2, 2, 32, dtype=case.dtype, device="npu"), torch.ones(1).npu()
    attend = torch_npu.npu_fused_infer_attention_score.out

    graph, event, stream = torch.npu.NPUGraph(), torch.npu.ExternalEvent(), torch.npu.Stream()
    with torch.npu.graph(graph, stream=stream):
        heads = [torch.empty_like(own_heads) for _ in range(RANKS)]
        dist.all_gather(heads, own_heads)
        dist.all_reduce(steps, async_op=True).wait()
        arguments["query"] = query = torch.cat(heads, dim=1)
        arguments["out"] = out = [torch.empty_like(query), torch.empty(2, 4, 1, device="npu")]
        event.wait(stream)
        event.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        attend(**arguments | {"actual_seq_lengths_kv": [0, 0]})
        handle = torch.npu.graph_task_group_end(stream)
        sent = torch.cat([out[0].float(), out[1]], dim=-1).transpose(0, 1).contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        parts = received.view(RANKS, 4, 33)
        merged, _ = torch_npu.npu_attention_update(
            parts[..., 32].unbind(), parts[..., :32].unbind(), 0
        )

    mine = slice(2 * rank, 2 * rank + 2)
    own_heads.copy_(torch.cat(case.q)[:, mine])
    assert steps.item() == 1
    for step in (1, 2):
        graph.replay()
        torch.npu.graph_task_update_begin(stream, handle)
        attend(**arguments)
        torch.npu.graph_task_update_end(stream)
        event.record(stream)
        expected = [part[:, mine] for part in case.expect()]
        case.check(merged.view(2, 2, 32).transpose(0, 1).to(case.dtype), expected)
        assert steps.item() == RANKS**step
    dist.destroy_process_group()


def test_collectives_are_replayed_around_an_updated_group(torch_npu, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.start_processes(
        decode_on_a_rank, (torch_npu, tmp_path / "store"), RANKS, start_method="fork"
    )
