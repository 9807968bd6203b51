"""One run of the benchmark, from loading the peers to a full report."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

import splitfuse as sf
from splitfuse._cpu import cpu_name

from .ceilings import Ceilings
from .peers import PEERS, load_peers
from .results import OURS, Report, Result
from .runner import Runner
from .sweeps import CLIFFS
from .timing import Method
from .workloads import MODEL, Workload


@dataclass(frozen=True)
class Agenda:
    workloads: Sequence[Workload]
    #: The model to time as a whole, if any.
    model: str | None = None
    #: By default, all.
    peers: Sequence[str] | None = None
    threads: int | None = None
    method: Method = field(default_factory=Method)


class Session:
    """`report` grows as workloads finish, so an interrupted run keeps what it has measured."""

    def __init__(self, agenda: Agenda) -> None:
        self._agenda, self._console = agenda, Console(stderr=True)
        threads = agenda.threads or sf.num_threads()
        names = list(PEERS) if agenda.peers is None else agenda.peers
        wanted = any(workload.with_peers for workload in agenda.workloads)
        with self._console.status("Loading the peers"):
            self._peers, missing = load_peers(names if wanted else ())
        # Only now, since importing a peer may change the number of threads.
        sf.set_num_threads(threads)
        torch.set_num_threads(threads)
        versions = {OURS: sf.__version__} | {name: p.version for name, p in self._peers.items()}
        self.report = Report(cpu_name(), sf.isa(), threads, versions, missing)

    def run(self) -> None:
        agenda, method = self._agenda, self._agenda.method
        ceilings = Ceilings(method.rotation_bytes, self.report.ceilings)
        brief = replace(method, max_rounds=5, budget_seconds=0.3, turn_seconds=0.002)
        with self._progress() as progress:
            task = progress.add_task("", total=len(agenda.workloads) + bool(agenda.model))
            name = ""

            def show(step: str) -> None:
                progress.update(task, description=escape(f"{name}: {step}"), refresh=True)

            for workload in agenda.workloads:
                name = workload.name
                if name.startswith(f"{CLIFFS}/"):
                    runner = Runner(self._peers, brief, None, show)
                else:
                    runner = Runner(self._peers, method, ceilings, show)
                with torch.inference_mode():
                    self._record(runner.measure(workload))
                progress.advance(task)
            if agenda.model:
                from .models import measure_model  # Only this path needs Transformers.

                name = MODEL
                for result in measure_model(agenda.model, method.rounds or method.min_rounds, show):
                    self._record(result)

    @contextmanager
    def _progress(self) -> Iterator[Progress]:
        # No thread redraws the display and no collection walks the hosts' objects during a turn.
        gc.freeze()
        columns = (SpinnerColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
        try:
            with Progress(
                *columns,
                console=self._console,
                auto_refresh=False,
                transient=True,
                disable=not self._console.is_terminal,
            ) as progress:
                yield progress
        finally:
            gc.unfreeze()

    def _record(self, result: Result) -> None:
        self.report.results.append(result)
        line = f"{result.name}: {result.ours.median * 1e3:.4g} ms"
        if speedup := result.speedup:
            line += f", {speedup.median:.2f}x {result.fastest_peer}"
        if share := result.share_of_limit:
            line += f", {share.median:.0%} of the limit"
        self._console.print(line, style="dim", markup=False, highlight=False, soft_wrap=True)
