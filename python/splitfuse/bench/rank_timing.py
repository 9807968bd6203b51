"""One rank's side of the ranks benchmark."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, astuple, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import splitfuse as sf
from splitfuse.distributed import Grid, ParallelPlan, TorchCommunicator

from .rank_costs import Request

_PAGE_SIZE = 128
_PERIOD = 1021  # Rows repeat, since drawing them all would take longer than attending.
_SHORT_SECONDS = 0.4
_MAX_DIFFERENCE = 2 * 2**-7  # Each side may be off by the promised error.
_PROBE_BYTES = 16 << 20


def measure_all(requests: dict[str, dict[str, int]], rounds: int, timeout: float) -> dict[str, Any]:
    torch.set_num_threads(1)
    sf.set_num_threads(1)
    communicator = TorchCommunicator(timeout=timeout)
    workloads = {
        name: _measure(communicator, Request(**sizes), rounds) for name, sizes in requests.items()
    }
    link = _probe_link(communicator)
    dist.barrier()
    return {"workloads": workloads, **link}


class _Side:
    """A request whose earlier keys lie in a shard, and a call that plans, writes and attends."""

    def __init__(self, request: Request, communicator: TorchCommunicator | None = None) -> None:
        q_len, kv_len, q_heads, kv_heads, dim = astuple(request)
        generator = torch.Generator().manual_seed(0)
        q, k, v = (
            torch.randn(_PERIOD, count, dim, generator=generator).bfloat16()
            for count in (q_heads, kv_heads, kv_heads)
        )
        grid = Grid(communicator.size if communicator else 1)
        shard = grid.shard(communicator.rank if communicator else 0)
        held = torch.arange(shard.index, max(kv_len, shard.index), shard.count)
        pages = np.random.default_rng(0).permutation(len(held) // _PAGE_SIZE + 1)
        slots = (pages[:, None] * _PAGE_SIZE + np.arange(_PAGE_SIZE)).ravel()[: len(held)]
        self.cache = sf.KVCache(len(pages), _PAGE_SIZE, kv_heads, dim, "bfloat16")
        for first in range(0, len(held), _PERIOD):
            rows = held[first : first + _PERIOD] % _PERIOD
            self.cache.write(k[rows], v[rows], slots[first : first + _PERIOD])

        self.batch = sf.Batch([q_len], [kv_len], pages[None])
        self.plan: sf.Plan | ParallelPlan
        if communicator:
            self.plan = ParallelPlan(communicator, grid, self.batch, self.cache, q_heads)
            positions = torch.from_numpy(self.plan.row_positions)
        else:
            self.plan = sf.Plan(self.batch, self.cache, q_heads)
            positions = torch.arange(kv_len - q_len, kv_len)
        self.q, self.k, self.v = (each[positions % _PERIOD] for each in (q, k, v))
        self.slots = slots[-q_len:]
        self.out = torch.zeros_like(self.q)

    def __call__(self) -> None:
        self.plan.update(self.batch)
        if isinstance(self.plan, ParallelPlan):
            self.plan.run(self.q, self.k, self.v, self.cache, out=self.out)
        else:
            self.cache.write(self.k, self.v, self.slots)
            self.plan.run(self.q, self.cache, out=self.out)


def _measure(communicator: TorchCommunicator, request: Request, rounds: int) -> dict[str, Any]:
    ranks = communicator.size
    together = _Side(request, communicator)
    alone = _Side(request) if communicator.rank == 0 else None
    sides: dict[str, Callable[[], None]] = {"alone": alone or (lambda: None), "together": together}
    if request.kv_heads % ranks == 0:  # What the machine gives ranks that need no exchange.
        share = {"q_heads": request.q_heads // ranks, "kv_heads": request.kv_heads // ranks}
        sides["apart"] = _Side(replace(request, **share))

    before = communicator.bytes_sent
    first_seconds = _slowest(together, 1)  # Also warms up.
    bytes_sent = torch.tensor(communicator.bytes_sent - before)
    dist.all_reduce(bytes_sent)
    is_short = first_seconds < _SHORT_SECONDS
    calls = min(10, max(1, int(_SHORT_SECONDS / 4 / first_seconds)))
    times: dict[str, list[float]] = {"alone": [], "together": [], "apart": []}
    for _ in range(rounds * (2 if is_short else 1)):
        for name, side in sides.items():
            times[name].append(_slowest(side, calls))

    _require_same_rows(request, together, alone)
    return {"request": asdict(request), "bytes_sent": int(bytes_sent), **times}


def _require_same_rows(request: Request, together: _Side, alone: _Side | None) -> None:
    assert isinstance(together.plan, ParallelPlan)
    sample = torch.linspace(0, request.q_len - 1, min(request.q_len, 256)).long()
    rows = together.plan.gather(together.out, sample).float()
    if alone is None:
        return
    expected = alone.out[sample].float()
    difference = float(((rows - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if not difference <= _MAX_DIFFERENCE:
        raise ValueError(f"a row of {request} is {difference:.1e} from one rank's result")


def _slowest(call: Callable[[], Any], count: int) -> float:
    """The time of one call, on the rank that takes longest."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        call()
    seconds = torch.tensor((time.perf_counter() - start) / count)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def _probe_link(communicator: TorchCommunicator) -> dict[str, float]:
    """Times gathers of no rows, which only agree, and of a few large ones."""
    ranks = communicator.size
    batch = sf.Batch([2 * ranks], [2 * ranks], [[0]])
    cache = sf.KVCache(1, 2, 1, 1, "float32")
    plan = ParallelPlan(communicator, Grid(ranks), batch, cache, 1, decode_threshold=0)
    x = torch.zeros(2, _PROBE_BYTES // ranks, dtype=torch.int8)
    out = torch.zeros(2 * ranks, x.shape[1], dtype=torch.int8)
    small = statistics.median(_slowest(lambda: plan.gather(x, []), 20) for _ in range(5))
    large = statistics.median(_slowest(lambda: plan.gather(x, out=out), 1) for _ in range(5))
    return {
        "seconds_per_message": small / (ranks - 1).bit_length(),
        "link_bytes_per_second": (ranks - 1) * x.numel() / large,
    }
