"""Several ranks of one thread against one rank of one thread, on one long request."""

from __future__ import annotations

import json
import statistics
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from splitfuse import _ranks

from . import rank_costs
from .rank_costs import Machine, Request
from .results import Spread
from .tables import Table
from .targets import format_ratio

#: With the speed-up that two ranks must reach. Prompts have few heads, to keep a run short.
WORKLOADS: dict[str, tuple[Request, float | None]] = {
    "prefill": (Request(16384, 16384, q_heads=8, kv_heads=2), 1.8),
    "chunk": (Request(256, 32768, q_heads=8, kv_heads=2), None),
    "decode": (Request(1, 131072, q_heads=32, kv_heads=8), 1.5),
}
_TIMEOUT_SECONDS = 600

# The projection: a model of Llama 3 8B's shape, on 64-core hosts with 100 Gb/s links.
_LENGTH, _LAYERS, _HEADS = 1 << 20, 32, (32, 8)
_CORES, _MEMORY_BYTES_PER_SECOND, _LINK_BYTES_PER_SECOND = 64, 400e9, 10e9


@dataclass(frozen=True)
class Run:
    """Everything that was measured. Times are of one call, in each round."""

    ranks: int
    link_bytes_per_second: float
    seconds_per_message: float
    #: By workload: request, bytes_sent, and the times alone, together and apart.
    workloads: dict[str, dict[str, Any]]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    def request(self, name: str) -> Request:
        return Request(**self.workloads[name]["request"])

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


def measure(ranks: int, *, rounds: int = 5, shrink: int = 1, **heads: int) -> Run:
    """Starts the ranks. `heads` replace the workloads' own, and `shrink` divides every length."""
    requests = {}
    for name, (request, _) in WORKLOADS.items():
        q_len, kv_len = max(1, request.q_len // shrink), request.kv_len // shrink
        request = replace(request, q_len=q_len, kv_len=kv_len, **heads)
        if request.q_heads % request.kv_heads:
            raise ValueError(
                f"--q-heads ({request.q_heads}) must be a multiple of --kv-heads "
                f"({request.kv_heads}); give both"
            )
        requests[name] = asdict(request)
    job = {"requests": requests, "rounds": rounds}
    return Run(ranks, **_ranks.launch(_measure_on_rank, job, ranks, _TIMEOUT_SECONDS)[0])


def _measure_on_rank(**job: Any) -> dict[str, Any]:
    from .rank_timing import measure_all  # Only the ranks import PyTorch.

    return measure_all(timeout=_TIMEOUT_SECONDS, **job)


def describe(run: Run) -> list[str | Table]:
    machine = run.machine()
    return [
        f"{run.ranks} ranks of one thread on gloo over loopback, with heads of size 128 in "
        "bfloat16. One rank reaches "
        f"{machine.operations_per_second / 1e9:.0f} GFLOP/s and "
        f"{machine.memory_bytes_per_second / 1e9:.1f} GB/s; the link "
        f"{machine.link_bytes_per_second / 1e9:.1f} GB/s and "
        f"{machine.seconds_per_message * 1e6:.0f} µs a message.",
        _speeds(run, machine),
        "The limit is the speed-up of ranks that divide the heads and exchange nothing.",
        _traffic(run),
        _projection(machine),
    ]


def _speeds(run: Run, machine: Machine) -> Table:
    rows = []
    for name, measured in run.workloads.items():
        request = run.request(name)
        alone, together, apart = (measured[side] for side in ("alone", "together", "apart"))
        speedup = Spread.of_ratios(alone, together)
        target = WORKLOADS[name][1] if run.ranks == 2 else None
        modelled = rank_costs.seconds(request, run.ranks, machine)
        times = (statistics.median(alone), statistics.median(together), modelled)
        rows.append(
            [
                f"{name} ({request.q_len}, {request.kv_len})",
                f"{request.q_heads} / {request.kv_heads}",
                *(f"{seconds * 1e3:,.1f}" for seconds in times),
                format_ratio(speedup),
                format_ratio(Spread.of_ratios(alone, apart)) if apart else "",
                f"{target}x {'met' if speedup.median >= target else 'missed'}" if target else "",
            ]
        )
    header = ["Workload", "Heads", "1 rank", f"{run.ranks} ranks", "Cost model", "Speed-up"]
    return Table("Milliseconds per call", [*header, "Limit", "Target"], rows, numeric=True)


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
