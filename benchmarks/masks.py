"""Times masks and biases beside the positions that say the same. They take turns in one process."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

import splitfuse as sf

ROUNDS = 9
# Requests, new tokens, keys and the window.
SHAPES = {
    "causal": (1, 2048, 2048, None),
    "window": (1, 4096, 4096, 256),
    "decode": (4, 1, 32768, 1024),
}


def seconds(call: Callable[[], object]) -> float:
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < 0.1:
        call()
        count += 1
    return elapsed / count


def compare(name: str, requests: int, q_len: int, kv_len: int, window: int | None) -> None:
    q = torch.randn(requests * q_len, 32, 128, dtype=torch.bfloat16)
    k, v = torch.randn(2, requests, 8, kv_len, 128, dtype=torch.bfloat16)
    cache, batch = sf.KVCache.wrap(k, v), sf.Batch([q_len] * requests, [kv_len] * requests)
    distance = torch.arange(kv_len - q_len, kv_len)[:, None] - torch.arange(kv_len)
    mask = ((distance >= 0) & (distance < (window or kv_len))).repeat(requests, 1)
    bias = torch.zeros(mask.shape, dtype=torch.float16).masked_fill(~mask, -torch.inf)

    out = torch.empty_like(q)
    by_position = partial(sf.Plan(batch, cache, 32, window=window).run, q, cache, out=out)
    expected = by_position().clone()
    for keyword, array in (("mask", mask), ("bias", bias)):
        plan = sf.Plan(batch, cache, 32, causal=False)
        masked = partial(plan.run, q, cache, out=out, **{keyword: array})
        assert torch.equal(masked(), expected)
        read = array.view(torch.int64).sum
        rounds = [[seconds(call) for call in (by_position, masked, read)] for _ in range(ROUNDS)]
        plain, ours, reading = (1e3 * statistics.median(each) for each in zip(*rounds, strict=True))
        ratio = statistics.median(each[1] / each[0] for each in rounds)
        print(
            f"{name}: positions {plain:.2f} ms, {keyword} {ours:.2f} ms ({ratio:.2f}x), "
            f"one read of it {reading:.2f} ms"
        )


if __name__ == "__main__":
    for name, shape in SHAPES.items():
        compare(name, *shape)
