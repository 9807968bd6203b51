"""PyTorch's streams and graphs."""

import math

import pytest
import stand_in
import torch

import splitfuse as sf

CAPACITY = {"max_requests": 2, "max_tokens": 20, "max_kv_len": 600}


def ramp():
    """Q is 0 and value j is j, so a row gives the mean of the positions that it sees."""
    values = torch.arange(600.0).half()[:, None].expand(2, 1, 600, 64).contiguous()
    cache = sf.KVCache.wrap(torch.zeros_like(values).cuda(), values.cuda())
    return torch.zeros(20, 1, 64).half().cuda(), cache


def test_no_length_from_capture_time_survives():
    q, cache = ramp()
    plan = sf.Plan(sf.Batch([1, 1], [8, 8]), cache.geometry, 1, device="cuda", **CAPACITY)
    assert plan.device == "cuda:0"
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = plan.run(q, cache, out_dtype="float32", return_lse=True)
    for q_lens, kv_lens in (([1, 1], [2, 14]), ([18, 1], [30, 600]), ([1], [5])):
        plan.update(sf.Batch(q_lens, kv_lens))
        graph.replay()
        counts = [n for new, kv in zip(q_lens, kv_lens, strict=True) for n in range(kv - new, kv)]
        padding = 20 - len(counts)
        assert out.cpu()[:, 0, 0].tolist() == pytest.approx([n / 2 for n in counts] + [0] * padding)
        expected = [math.log(n + 1) for n in counts] + [-math.inf] * padding
        assert lse.cpu()[:, 0].tolist() == pytest.approx(expected, abs=1e-5)


def test_planning_is_refused_during_capture():
    q, cache = ramp()
    batch = sf.Batch([1], [8])
    plan, graph = sf.Plan(batch, cache, 1, **CAPACITY), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in (
            lambda: plan.update(batch),
            lambda: sf.attention(q, cache, batch),
            lambda: cache.write(q[:1], q[:1], [0]),
            lambda: cache.read([0]),
            lambda: cache.copy_pages([0], [1]),
            lambda: sf.KVCache(1, 16, 1, 64, "float16", device="cuda"),
        ):
            with pytest.raises(ValueError, match="CUDA graph"):
                call()
        out = plan.run(q, cache)
    graph.replay()
    assert out.cpu()[0, 0, 0] == 3.5


def test_work_follows_pytorchs_on_the_current_stream():
    q, cache = ramp()
    plan, side = sf.Plan(sf.Batch([1], [8]), cache, 1), torch.cuda.Stream()
    q.fill_(torch.nan)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        if not stand_in.emulator:
            torch.cuda._sleep(200_000_000)  # On any other stream, the run would still find NaN.
        q.zero_()
        out, lse = plan.run(q, cache, return_lse=True)
        assert sf.merge([out], [lse])[0].cpu()[0, 0, 0] == 3.5
    if stand_in.emulator:
        assert stand_in.emulator.splitfuse_test_last_stream() == side.cuda_stream
