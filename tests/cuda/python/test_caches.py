"""Caches, merges and refusals, on CUDA tensors."""

import pickle

import pytest
import torch
from gpu_cases import normal

import oracle
import splitfuse as sf


@pytest.mark.parametrize("device", ["cuda", "cuda:0", torch.device("cuda", 0)])
def test_a_cache_of_its_own_holds_what_the_cpus_does(device):
    on_gpu = sf.KVCache(5, 16, 2, 64, "bfloat16", device=device)
    on_cpu = sf.KVCache(5, 16, 2, 64, "bfloat16")
    assert (on_gpu.device, on_cpu.device) == ("cuda:0", "cpu")
    assert "device='cuda:0'" in repr(on_gpu)
    k, v = normal(0, torch.float32, 2, 4, 2, 64)
    for cache, place in ((on_gpu, torch.Tensor.cuda), (on_cpu, torch.Tensor.cpu)):
        cache.write(place(k), place(v), [3, -1, 79, 3])
        cache.write(place(v), place(k), place(torch.tensor([20, -1, 21, 22])))
        cache.copy_pages([0, 2], [2, 3])
        cache.copy_slots(place(torch.tensor([79])), [0])
    for got, wanted in zip(on_gpu.read(range(80)), on_cpu.read(torch.arange(80)), strict=True):
        assert got.is_cuda and wanted.any() and torch.equal(got.cpu(), wanted)


def test_the_halves_of_a_request_merge_into_the_whole():
    q = normal(0, torch.float16, 3, 4, 128)
    k, v = normal(1, torch.float16, 2, 100, 2, 128)
    parts = [
        sf.attention(
            q.cuda(),
            sf.KVCache.wrap(k[half].cuda(), v[half].cuda(), "NHD"),
            sf.Batch([3], [50]),
            causal=False,
            out_dtype="float32",
            return_lse=True,
        )
        for half in (slice(50), slice(50, None))
    ]
    out, lse = sf.merge(*zip(*parts, strict=True))
    expected, expected_lse = oracle.attend(q, k, v, causal=False)
    assert out.is_cuda and lse.is_cuda
    oracle.assert_close(out.cpu(), expected, "float16")
    oracle.assert_lse_close(lse.cpu(), expected_lse, "float16")


def test_what_cuda_cannot_do_is_refused_by_name(tmp_path):
    cache = sf.KVCache(1, 16, 1, 64, "float16", device="cuda")
    q, batch = torch.zeros(1, 1, 64, dtype=torch.float16), sf.Batch([1], [4])
    on_gpu, number = q.cuda(), torch.ones(1, dtype=torch.int64).cuda()
    refusals = {
        "q is on the CPU, but must be on cuda:0": lambda: sf.attention(q, cache, batch),
        "out is on the CPU": lambda: sf.attention(on_gpu, cache, batch, out=q.numpy()),
        "alibi_slopes is on the CPU": lambda: sf.attention(on_gpu, cache, batch, alibi_slopes=[1]),
        "q_lens is on cuda:0": lambda: sf.attention(on_gpu, cache, sf.Batch(number, [4])),
        "mask is not supported on CUDA": lambda: sf.attention(on_gpu, cache, batch, mask=on_gpu),
        "dtype is int8": lambda: sf.KVCache(1, 16, 1, 64, "int8", device="cuda"),
        "device is cpu": lambda: sf.Plan(batch, cache, 1, device="cpu"),
        "device is 'mps'": lambda: sf.Plan(batch, cache.geometry, 1, device="mps"),
        "device is 0": lambda: sf.Plan(batch, cache.geometry, 1, device=0),
        "cache is on cuda:0, but must": lambda: cache.save(tmp_path / "cache"),
        "must be on the CPU for this call": lambda: pickle.dumps(cache),
        "prompt is on cuda:0": lambda: sf.Sequences(4, 16).add(number),
    }
    for message, call in refusals.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert list(tmp_path.iterdir()) == []
