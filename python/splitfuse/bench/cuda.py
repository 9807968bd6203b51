"""`splitfuse bench --device cuda`: times calls with CUDA events, and checks their answers."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

import splitfuse as sf

from .cuda_contenders import PEERS, Form, ours
from .inputs import make_inputs
from .reference import Reference
from .results import OURS, Timing
from .tables import Table
from .workloads import Workload

DEFAULT_WORKLOADS = ("decode", "decode-long", "prefill/2048", "prefill/8192")
_ROUNDS = 7
_TURN_SECONDS = 0.02
_COPY_BYTES = 1 << 30


@dataclass
class Row:
    name: str
    shape: str
    kv_bytes: int
    operations: int
    timings: dict[str, Timing] = field(default_factory=dict)
    #: Why, by peer.
    skipped: dict[str, str] = field(default_factory=dict)


@dataclass
class CudaRun:
    gpu: str
    torch_version: str
    #: Bytes read and written per second.
    copy_bandwidth: float
    rows: list[Row]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1))


def measure(
    workloads: Sequence[Workload], peers: Sequence[str] | None, rounds: int | None, rotation: int
) -> CudaRun:
    """Decode goes through `rotation` bytes of caches, to outrun the GPU's L2."""
    if unknown := set(peers or ()) - PEERS.keys():
        raise ValueError(f"there is no peer {min(unknown)!r} on CUDA; choose from {list(PEERS)}")
    for workload in workloads:
        _require_supported(workload)
    if not sf.has_cuda() or not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, and splitfuse and PyTorch built with CUDA")
    names = list(PEERS) if peers is None else peers
    rows = [_measure(each, names, rounds or _ROUNDS, rotation) for each in workloads]
    return CudaRun(torch.cuda.get_device_name(), str(torch.__version__), _copy_bandwidth(), rows)


def _require_supported(workload: Workload) -> None:
    case = workload.case
    has_one_type = {case.dtype, *case.formats} in ({"bfloat16"}, {"float16"})
    extras = (case.selected, case.is_approximate, case.share_prefixes, case.values_in_keys)
    if not has_one_type or any(extras) or case.rotate or case.v_dim != case.head_dim:
        raise ValueError(f"{workload.name} is not supported on CUDA: {case.describe()}")


def _seconds_per_call(calls: Sequence[Callable[[], object]], repeats: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    calls[-1]()  # The GPU is busy while the first timed call is queued.
    start.record()
    for call in list(calls) * repeats:
        call()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) / 1e3 / (len(calls) * repeats)


def _copy_bandwidth() -> float:
    source, target = torch.empty(2, _COPY_BYTES, dtype=torch.uint8, device="cuda")
    source.random_()
    return 2 * _COPY_BYTES / _seconds_per_call([lambda: target.copy_(source)], 20)


def _measure(workload: Workload, peers: Sequence[str], rounds: int, rotation: int) -> Row:
    case = workload.case
    row = Row(workload.name, case.describe(), case.kv_bytes, case.operations)
    inputs = make_inputs(case)
    reference = Reference(inputs)
    copies = min(math.ceil(rotation / case.kv_bytes), 64) if case.cold else 1
    entrants: list[tuple[str, Form, int, Timing]] = []

    def enter(name: str, form: Form) -> None:
        with form.context():
            error = reference.error(form.unpack(form.calls[0]()).cpu())
            turn = _seconds_per_call(form.calls, 1) * len(form.calls)
        repeats = max(1, math.ceil(_TURN_SECONDS / turn))
        entrants.append((name, form, repeats, Timing([], form.name, error)))

    enter(OURS, next(ours(inputs, copies)))
    for name in peers:
        try:
            for form in PEERS[name](inputs, copies):
                enter(name, form)
        except RuntimeError as error:
            row.skipped[name] = str(error).partition("\n")[0]
    for _ in range(rounds):
        for _, form, repeats, timing in entrants:
            with form.context():
                timing.seconds.append(_seconds_per_call(form.calls, repeats))
    for name, _, _, timing in sorted(entrants, key=lambda each: each[3].median):
        row.timings.setdefault(name, timing)
    return row


def describe(run: CudaRun) -> Iterator[str | Table]:
    yield f"{run.gpu}, PyTorch {run.torch_version}: copies {run.copy_bandwidth / 1e12:.2f} TB/s"
    names = [OURS, *(name for name in PEERS if any(name in row.timings for row in run.rows))]

    def cells(row: Row, show: Callable[[Timing], str]) -> list[str]:
        return [
            row.name,
            *(show(row.timings[name]) if name in row.timings else "-" for name in names),
        ]

    def rates(row: Row) -> list[str]:
        seconds = row.timings[OURS].median
        peers = [timing.median for name, timing in row.timings.items() if name != OURS]
        return [
            f"{min(peers) / seconds:.2f}" if peers else "-",
            f"{row.kv_bytes / seconds / run.copy_bandwidth:.0%}",
            f"{row.operations / seconds / 1e12:.1f}",
        ]

    yield Table(
        "Microseconds per call",
        ["workload", *names, "over the best peer", "of copy bandwidth", "TFLOP/s"],
        [cells(row, lambda timing: f"{timing.median * 1e6:.1f}") + rates(row) for row in run.rows],
        numeric=True,
    )
    errors = [cells(row, lambda timing: f"{timing.error:.1e}") for row in run.rows]
    yield Table("Largest relative error of a sampled row", ["workload", *names], errors, True)
    skipped = [[name, row.name, why] for row in run.rows for name, why in row.skipped.items()]
    skipped.append(["flashinfer", "all", "the benchmark has no adapter for it"])
    yield Table("Skipped", ["peer", "workload", "reason"], skipped)
