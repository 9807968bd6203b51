"""What `bench approximations` measured, and that as a table."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from .format_report import REFERENCE, CacheReport, FormatResult, time_cells
from .tables import Table

APPROXIMATIONS_WORKLOAD = "approximations"
#: The tokens of a timed prefill.
CHUNK = 256


@dataclass
class ApproximationResult(FormatResult):
    #: By the attention of one decode step, in all layers.
    bytes_read: int = 0
    #: Of `CHUNK` more tokens through the whole model, in each round.
    prefill_seconds: list[float] = field(default_factory=list)


class ApproximationReport(CacheReport[ApproximationResult]):
    kind, result_type = APPROXIMATIONS_WORKLOAD, ApproximationResult

    def parts(self) -> Iterator[str | Table]:
        yield self.machine
        yield (
            f"{self.model} with float32 weights and a {REFERENCE} cache, at {self.tokens:,} "
            f"tokens. Accuracy is against exact attention, over {self.positions} decoded "
            f"positions. A prefill adds {CHUNK} tokens."
        )
        header = ["Attention", "KL divergence", "Same top token", "Decode reads, MB"]
        header += ["Decode, ms", "Speed", "Prefill, ms", "Speed"]
        yield Table("Approximations", header, [*map(self._row, self.results)], numeric=True)

    def _row(self, result: ApproximationResult) -> list[str]:
        exact = self.results[0]
        return [
            result.name,
            *self.accuracy_cells(result),
            f"{result.bytes_read / 1e6:,.1f}",
            *time_cells(result.decode_seconds, exact.decode_seconds),
            *time_cells(result.prefill_seconds, exact.prefill_seconds),
        ]
