"""What a run measured. A report keeps every round, so tables and charts can be made again."""

from __future__ import annotations

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

OURS = "splitfuse"
_FORMAT_VERSION = 1


class Spread(NamedTuple):
    """A median with the lower and upper quartiles."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> Spread:
        if len(samples) == 1:
            return cls(samples[0], samples[0], samples[0])
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return cls(median, low, high)

    @classmethod
    def of_ratios(cls, numerators: Sequence[float], denominators: Sequence[float]) -> Spread:
        """Divides round by round, which cancels the machine's drift, while both took part."""
        return cls.of([a / b for a, b in zip(numerators, denominators, strict=False)])


@dataclass
class Timing:
    #: Of one call, in each round.
    seconds: list[float]
    #: The way of calling that proved fastest.
    form: str = ""
    #: The largest relative L2 error of a sampled row against float64.
    error: float | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclass
class Verdict:
    target: str
    measured: str
    #: None if what the target compares with did not run.
    met: bool | None


@dataclass
class Result:
    name: str
    shape: str
    ours: Timing
    peers: dict[str, Timing] = field(default_factory=dict)
    #: Peers that refused this workload or got it wrong, with the reason.
    skipped: dict[str, str] = field(default_factory=dict)
    #: What a target compares with, other than a peer.
    baselines: dict[str, Timing] = field(default_factory=dict)
    #: The least time that the machine allows, in each round, and the ceiling that sets it.
    limit_seconds: list[float] = field(default_factory=list)
    limited_by: str = ""
    #: Bytes of keys and values that the calls rotate through; 0 if they all reuse one cache.
    rotated_bytes: int = 0
    verdicts: list[Verdict] = field(default_factory=list)

    def speedup_over(self, other: Timing) -> Spread:
        return Spread.of_ratios(other.seconds, self.ours.seconds)

    @property
    def fastest_peer(self) -> str | None:
        return min(self.peers, key=lambda peer: self.speedup_over(self.peers[peer]), default=None)

    @property
    def speedup(self) -> Spread | None:
        """Over the fastest peer."""
        return self.speedup_over(self.peers[peer]) if (peer := self.fastest_peer) else None

    @property
    def share_of_limit(self) -> Spread | None:
        if not self.limit_seconds:
            return None
        return Spread.of_ratios(self.limit_seconds, self.ours.seconds)


@dataclass
class Report:
    cpu: str
    isa: str
    threads: int
    #: Of splitfuse and of each peer that loaded.
    versions: dict[str, str]
    #: Peers that did not load, with the reason.
    missing: dict[str, str] = field(default_factory=dict)
    #: Every measurement of each ceiling, in bytes or operations per second.
    ceilings: dict[str, list[float]] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"format": _FORMAT_VERSION, **asdict(self)}, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Report:
        try:
            fields = json.loads(path.read_text())
            if (version := fields.pop("format")) != _FORMAT_VERSION:
                raise ValueError(f"its format is {version}, not {_FORMAT_VERSION}")
            return cls(**fields | {"results": [_load_result(each) for each in fields["results"]]})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a report of splitfuse bench: {error}") from error


def _load_result(fields: dict[str, Any]) -> Result:
    nested: dict[str, Any] = {
        "ours": Timing(**fields["ours"]),
        "peers": {name: Timing(**each) for name, each in fields["peers"].items()},
        "baselines": {name: Timing(**each) for name, each in fields["baselines"].items()},
        "verdicts": [Verdict(**each) for each in fields["verdicts"]],
    }
    return Result(**fields | nested)
