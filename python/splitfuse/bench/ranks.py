"""Several ranks of one thread against one rank of one thread, on one long request."""

from __future__ import annotations

import json
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from splitfuse import _ranks

from . import rank_costs
from .rank_costs import Machine, Request
from .results import Spread
from .tables import Table
from .targets import format_ratio

#: (new tokens, keys), and the speed-up that two ranks must reach.
WORKLOADS: dict[str, tuple[tuple[int, int], float | None]] = {
    "prefill": ((16384, 16384), 1.8),
    "chunk": ((256, 32768), None),
    "decode": ((1, 131072), 1.5),
}
_TIMEOUT_SECONDS = 600

# The projection: a model of Llama 3 8B's shape, on 64-core hosts with 100 Gb/s links.
_LENGTH, _LAYERS, _HEADS = 1 << 20, 32, (32, 8)
_CORES, _MEMORY_BYTES_PER_SECOND, _LINK_BYTES_PER_SECOND = 64, 400e9, 10e9


@dataclass(frozen=True)
class Run:
    """Everything that was measured. Times are of one call, in each round."""

    ranks: int
    q_heads: int
    kv_heads: int
    link_bytes_per_second: float
    seconds_per_message: float
    #: By workload: q_len, kv_len, alone, together, bytes_sent and difference.
    workloads: dict[str, dict[str, Any]]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    def request(self, name: str) -> Request:
        measured = self.workloads[name]
        return Request(measured["q_len"], measured["kv_len"], self.q_heads, self.kv_heads)

    def machine(self) -> Machine:
        """Fitted to the runs of one rank and to the link, and not to the runs of several."""
        prefill, decode = self.request("prefill"), self.request("decode")
        alone = {name: statistics.median(each["alone"]) for name, each in self.workloads.items()}
        return Machine(
            prefill.operations / alone["prefill"],
            decode.kv_len * decode.key_bytes / alone["decode"],
            self.link_bytes_per_second,
            self.seconds_per_message,
        )


def measure(
    ranks: int, *, q_heads: int = 16, kv_heads: int = 4, rounds: int = 3, shrink: int = 1
) -> Run:
    """Starts the ranks. `shrink` divides every length, for a quick look at the machinery."""
    if q_heads % kv_heads:
        raise ValueError(f"--q-heads ({q_heads}) must be a multiple of --kv-heads ({kv_heads})")
    lengths = {
        name: [max(1, length // shrink) for length in sizes]
        for name, (sizes, _) in WORKLOADS.items()
    }
    job = {"lengths": lengths, "q_heads": q_heads, "kv_heads": kv_heads, "rounds": rounds}
    measured = _ranks.launch(_measure_on_rank, job, ranks, _TIMEOUT_SECONDS)[0]
    return Run(ranks, q_heads, kv_heads, **measured)


def _measure_on_rank(**job: Any) -> dict[str, Any]:
    from .rank_timing import measure_all  # Only the ranks import PyTorch.

    return measure_all(timeout=_TIMEOUT_SECONDS, **job)


def describe(run: Run) -> list[str | Table]:
    machine = run.machine()
    return [
        f"{run.ranks} ranks of one thread on gloo over loopback; {run.q_heads} query and "
        f"{run.kv_heads} KV heads of size 128, bfloat16. One rank reaches "
        f"{machine.operations_per_second / 1e9:.0f} GFLOP/s and "
        f"{machine.memory_bytes_per_second / 1e9:.1f} GB/s; the link "
        f"{machine.link_bytes_per_second / 1e9:.1f} GB/s and "
        f"{machine.seconds_per_message * 1e6:.0f} µs a message.",
        _speeds(run, machine),
        _traffic(run),
        _projection(machine),
    ]


def _speeds(run: Run, machine: Machine) -> Table:
    rows = []
    for name, measured in run.workloads.items():
        speedup = Spread.of_ratios(measured["alone"], measured["together"])
        target = WORKLOADS[name][1] if run.ranks == 2 else None
        times = [statistics.median(measured[side]) for side in ("alone", "together")]
        times.append(rank_costs.seconds(run.request(name), run.ranks, machine))
        verdict = f"{target}x {'met' if speedup.median >= target else 'missed'}" if target else ""
        title = f"{name} ({measured['q_len']}, {measured['kv_len']})"
        cells = [f"{seconds * 1e3:,.1f}" for seconds in times]
        rows.append(
            [title, *cells, format_ratio(speedup), verdict, f"{measured['difference']:.0e}"]
        )
    header = ["Workload", "1 rank", f"{run.ranks} ranks", "Cost model", "Speed-up", "Target"]
    return Table("Milliseconds per call", [*header, "Worst row's difference"], rows, numeric=True)


def _traffic(run: Run) -> Table:
    rows = []
    for name, measured in run.workloads.items():
        theirs = run.ranks * rank_costs.bytes_all_gathered(run.request(name), run.ranks)
        rows.append([name, f"{measured['bytes_sent']:,}", f"{theirs:,}"])
    header = ["Workload", "Measured, with the ranks' checks", "vllm-ascend's scheme, calculated"]
    return Table("Bytes sent per call, by all ranks", header, rows, numeric=True)


def _projection(core: Machine) -> Table:
    host = Machine(
        _CORES * core.operations_per_second,
        _MEMORY_BYTES_PER_SECOND,
        _LINK_BYTES_PER_SECOND,
        core.seconds_per_message,
    )
    prefill, decode = Request(_LENGTH, _LENGTH, *_HEADS), Request(1, _LENGTH, *_HEADS)
    rows = [
        [
            str(hosts),
            f"{_LAYERS * _LENGTH * prefill.key_bytes / hosts / 2**30:.0f}",
            f"{_LAYERS * rank_costs.seconds(prefill, hosts, host):,.0f}",
            f"{_LAYERS * rank_costs.seconds(decode, hosts, host) * 1e3:,.0f}",
        ]
        for hosts in (1, 2, 4, 8, 16, 32, 64)
    ]
    title = "A projection, not a measurement: attention over 1M tokens, 32 layers, 64-core hosts"
    header = ["Hosts", "Cache per host, GiB", "Prefill, s", "Decode, ms per token"]
    return Table(title, header, rows, numeric=True)
