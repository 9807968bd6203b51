"""What `bench formats` compares, what it measured, and that as a table."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from splitfuse._formats import FORMATS, format_name

from .results import Spread
from .tables import Table, milliseconds
from .targets import format_ratio

FORMATS_WORKLOAD = "formats"
REFERENCE = "float32"
_VERSION = 1


def parse_pairs(text: str | None) -> list[tuple[str, str]]:
    """From "int8,int8/int4", the formats of keys and values. By default each, and the best mix."""
    if text is None:
        pairs = [(name, name) for name in FORMATS]
        pairs.insert(FORMATS.index("int4"), ("int8", "int4"))
        return pairs
    pairs = []
    for entry in text.split(","):
        keys, slash, values = (part.strip() for part in entry.partition("/"))
        pairs.append((keys, values if slash else keys))
        for name in pairs[-1]:
            format_name("an entry of --formats", name or "empty")
    return pairs


@dataclass
class FormatResult:
    name: str
    #: Of keys, values and scales, in all layers.
    bytes_per_token: int
    #: From the reference's next-token distribution, in nats.
    kl_divergence: float
    #: The share of positions whose likeliest token is the reference's.
    same_top_token: float
    #: Of one step of the whole model, in each round.
    decode_seconds: list[float] = field(default_factory=list)


_Result = TypeVar("_Result", bound=FormatResult)
_Report = TypeVar("_Report", bound="CacheReport[Any]")


@dataclass
class CacheReport(Generic[_Result]):
    """One model on several caches."""

    #: The workload that makes it.
    kind: ClassVar[str]
    result_type: ClassVar[type]

    model: str
    tokens: int
    #: The last ones, whose logits are compared.
    positions: int
    cpu: str
    isa: str
    threads: int
    #: The first is the reference.
    results: list[_Result] = field(default_factory=list)
    #: Formats that this model cannot use, with the reason.
    skipped: dict[str, str] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({self.kind: _VERSION, **asdict(self)}, indent=1) + "\n")

    @classmethod
    def load(cls: type[_Report], path: Path) -> _Report:
        try:
            fields = json.loads(path.read_text())
            if fields.pop(cls.kind, None) != _VERSION or not fields["results"]:
                raise ValueError(f"it has no results of version {_VERSION}")
            return cls(
                **fields | {"results": [cls.result_type(**each) for each in fields["results"]]}
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is not a report of splitfuse bench {cls.kind}: {error}"
            ) from error

    @property
    def machine(self) -> str:
        return f"{self.cpu}, {self.threads} threads, {self.isa} kernels."

    @property
    def title(self) -> str:
        return f"{self.model}, {self.tokens:,} tokens ({self.cpu}, {self.threads} threads)"

    def accuracy_cells(self, result: _Result) -> list[str]:
        if result is self.results[0]:
            return ["", ""]
        return [f"{result.kl_divergence:.1e}", f"{result.same_top_token:.1%}"]


def time_cells(seconds: list[float], reference: list[float]) -> list[str]:
    """The median time, and the speed over the reference."""
    if not seconds:
        return ["", ""]
    ratio = "" if seconds is reference else format_ratio(Spread.of_ratios(reference, seconds))
    return [milliseconds(Spread.of(seconds).median), ratio]


class FormatReport(CacheReport[FormatResult]):
    kind, result_type = FORMATS_WORKLOAD, FormatResult

    def parts(self) -> Iterator[str | Table]:
        yield self.machine
        yield (
            f"{self.model} with float32 weights, after {self.tokens:,} tokens. Accuracy is against "
            f"a {REFERENCE} cache, over the last {self.positions} positions."
        )
        header = ["Keys/values", "Bytes per token", "KL divergence", "Same top token"]
        header += ["Decode, ms", f"Speed over {REFERENCE}"]
        yield Table("Cache formats", header, [*map(self._row, self.results)], numeric=True)
        if self.skipped:
            yield Table("Skipped", ["Keys/values", "Reason"], list(self.skipped.items()))

    def _row(self, result: FormatResult) -> list[str]:
        return [
            result.name,
            f"{result.bytes_per_token:,}",
            *self.accuracy_cells(result),
            *time_cells(result.decode_seconds, self.results[0].decode_seconds),
        ]
