"""`splitfuse bench --report`: every instruction set of this CPU, checked and timed, in one file."""

from __future__ import annotations

import platform
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import splitfuse as sf
from splitfuse._cpu import cpu_name

from .case import Case, requests
from .results import Report
from .runner import error_of
from .session import Agenda, Session
from .tables import Table, parts_to_markdown, to_markdown


def _checks() -> Iterator[tuple[str, Case]]:
    """Small calls that between them reach every kernel, with sizes that fill no tile."""
    batches = {"decode": (1, 1100), "verify": (5, 700), "prefill": (150, 420)}
    for kind, (q_len, kv_len) in batches.items():
        plain = Case(requests(2, q_len, kv_len), 8, 2, page_size=16, hot=True)
        cases = {
            "bfloat16": plain,
            "float16": replace(plain, dtype="float16", layout="NHD"),
            "float32": replace(plain, dtype="float32", head_dim=80),
            "float32-query": replace(plain, dtype="float32", kv_dtype="bfloat16"),
            "int8": replace(plain, kv_dtype="int8"),
            "int4-rotated": replace(plain, kv_dtype="int4", rotate=True),
            "fp8": replace(plain, kv_dtype="float8_e4m3fn"),
            "window": replace(plain, head_dim=192, value_dim=48, window=333, sinks=5),
            "latent": replace(plain, kv_heads=1, head_dim=576, value_dim=512, values_in_keys=True),
            "int8-products": replace(plain, products="int8"),
        }
        for name, case in cases.items():
            yield f"{kind}/{name}", case


CHECKS = dict(_checks())


class MachineReport:
    """Grows as it runs, so an interrupted run keeps what it has found."""

    def __init__(self, agenda: Agenda) -> None:
        self._agenda = agenda
        self._default = sf.isa()
        self._verdicts = dict.fromkeys(sf.supported_isas(), "not run")
        self._timings: list[Report] = []
        #: The instruction sets that were refused, or gave wrong numbers.
        self.failed: list[str] = []

    def run(self) -> None:
        try:
            for isa in self._verdicts:
                self._check(isa)
            # Nobody runs the portable code where there is another, and it would take the longest.
            for isa in list(self._verdicts)[:-1] or self._verdicts:
                if isa not in self.failed:
                    sf.set_isa(isa)
                    session = Session(self._agenda)
                    self._timings.append(session.report)
                    session.run()
        finally:
            sf.set_isa(self._default)

    def _check(self, isa: str) -> None:
        try:
            sf.set_isa(isa)
        except ValueError as refusal:
            self.failed.append(isa)
            self._verdicts[isa] = f"refused: {refusal}"
            return
        wrong = [
            f"{name} (error {error:.1e})"
            for name, case in CHECKS.items()
            if (error := error_of(case)) > case.promised_error
        ]
        self.failed += [isa] if wrong else []
        self._verdicts[isa] = f"WRONG: {', '.join(wrong)}" if wrong else f"all {len(CHECKS)} right"

    def summary(self) -> Sequence[str | Table]:
        checks = [[isa, verdict] for isa, verdict in self._verdicts.items()]
        parts: list[str | Table] = [
            f"splitfuse {sf.__version__} on {cpu_name()} ({platform.machine()}), "
            f"Linux {platform.release()}. The default kernels are {self._default}.",
            Table("Checks against float64", ["Kernels", "Result"], checks),
        ]
        cells: dict[str, list[str]] = {}
        for report in self._timings:
            for result in report.results:
                lead = f" ({speedup.median:.2f}x)" if (speedup := result.speedup) else ""
                cells.setdefault(result.name, []).append(f"{result.ours.median * 1e3:.4g}{lead}")
        if cells:
            header = ["Workload", *(report.isa for report in self._timings)]
            rows = [[name, *row, *[""] * len(header)][: len(header)] for name, row in cells.items()]
            title = "Milliseconds per call (and the speed over the fastest peer)"
            parts.append(Table(title, header, rows, numeric=True))
        return parts

    def save(self, path: Path) -> None:
        sections = ["# Machine report", parts_to_markdown(self.summary())]
        for report in self._timings:
            sections += [f"## {report.isa}", to_markdown(report, details=True)]
        path.write_text("\n\n".join(sections) + "\n")
