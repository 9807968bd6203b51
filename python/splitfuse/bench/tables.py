"""A report as tables, for the terminal or as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from .results import OURS, Report, Result, Spread, Timing
from .sweeps import CLIFFS
from .targets import format_ratio

_WORST_CLIFFS = 15
_VERDICTS = {True: "met", False: "missed", None: "not run"}
_STYLES = {"met": "green", "missed": "bold red", "not run": "dim"}


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    #: Align all but the first column to the right.
    numeric: bool = False


def print_report(report: Report, console: Console, *, details: bool) -> None:
    print_parts(_parts(report, details), console)


def print_parts(parts: Iterable[str | Table], console: Console) -> None:
    for part in parts:
        if isinstance(part, str):
            console.print(Text(part), soft_wrap=True)
            continue
        table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for index, name in enumerate(part.header):
            right = part.numeric and index
            table.add_column(name, justify="right" if right else "left", overflow="fold")
        for row in part.rows:
            table.add_row(*(Text(cell, _STYLES.get(cell, "")) for cell in row))
        console.print(Text(f"\n{part.title}", "bold"), table, "")


def to_markdown(report: Report, *, details: bool) -> str:
    return parts_to_markdown(_parts(report, details))


def parts_to_markdown(parts: Iterable[str | Table]) -> str:
    blocks = []
    for part in parts:
        if isinstance(part, str):
            blocks.append(part)
            continue
        rule = ["---", *["--:" if part.numeric else "---"] * (len(part.header) - 1)]
        lines = (
            "| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |"
            for row in (part.header, rule, *part.rows)
        )
        blocks += [f"**{part.title}**", "\n".join(lines)]
    return "\n\n".join(blocks)


def _parts(report: Report, details: bool) -> Iterator[str | Table]:
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    yield f"{report.cpu}, {report.threads} threads, {report.isa} kernels; {versions}."
    if report.ceilings:
        yield f"Ceilings: {', '.join(_ceiling(*each) for each in report.ceilings.items())}."

    cliffs = [each for each in report.results if each.name.startswith(f"{CLIFFS}/")]
    results = [each for each in report.results if not each.name.startswith(f"{CLIFFS}/")]
    tables = [_times(results), _targets(results), _errors(results)]
    yield from (table for table in tables if table.rows)
    if cliffs:
        yield from _cliffs(cliffs)
    if details:
        yield _shapes(report.results)
        if _peer_names(report.results):
            yield _forms(report.results)
    yield from _skipped(report)


def _ceiling(name: str, rates: list[float]) -> str:
    median, low, high = (rate / 1e9 for rate in Spread.of(rates))
    unit = "GB/s" if name == "memory" else "GFLOP/s"
    return f"{name} {median:.0f} {unit} ({low:.0f}-{high:.0f})"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:#.3g}"


def _peer_names(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(peer for result in results for peer in result.peers))


def _contenders(result: Result, peers: Sequence[str]) -> list[Timing | None]:
    return [result.ours, *map(result.peers.get, peers)]


def _times(results: Sequence[Result], title: str = "Milliseconds per call") -> Table:
    peers = _peer_names(results)
    header = ["Workload", OURS, *peers, "Over fastest peer", "Limit", "Of limit"]
    rows = [
        [
            result.name,
            *(milliseconds(each.median) if each else "" for each in _contenders(result, peers)),
            format_ratio(speedup) if (speedup := result.speedup) else "",
            milliseconds(statistics.median(result.limit_seconds)) if result.limit_seconds else "",
            f"{share.median:.0%}" if (share := result.share_of_limit) else "",
        ]
        for result in results
    ]
    used = [index for index in range(len(header)) if any(row[index] for row in rows)]
    header, *rows = ([row[index] for index in used] for row in (header, *rows))
    return Table(title, header, rows, numeric=True)


def _targets(results: Sequence[Result]) -> Table:
    rows = [
        [result.name, verdict.target, verdict.measured, _VERDICTS[verdict.met]]
        for result in results
        for verdict in result.verdicts
    ]
    return Table("Targets", ["Workload", "Target", "Median (quartiles)", "Result"], rows)


def _errors(results: Sequence[Result]) -> Table:
    def error(timing: Timing | None) -> str:
        return "" if timing is None or timing.error is None else f"{timing.error:.1e}"

    peers = _peer_names(results)
    rows = [
        [result.name, *map(error, _contenders(result, peers))]
        for result in results
        if result.ours.error is not None
    ]
    title = "Largest relative error of a sampled row, against float64"
    return Table(title, ["Workload", OURS, *peers], rows, numeric=True)


def _cliffs(results: Sequence[Result]) -> Iterator[str | Table]:
    ranked = sorted(
        ((speedup.median, each) for each in results if (speedup := each.speedup)),
        key=lambda pair: pair[0],
    )
    if not ranked:
        yield _times(results)
    else:
        worst = [result for _, result in ranked[:_WORST_CLIFFS]]
        yield _times(worst, "The worst ratios to the fastest peer, in milliseconds per call")
        ratios = [ratio for ratio, _ in ranked]
        yield (
            f"Slower than the fastest peer on {sum(ratio < 1 for ratio in ratios)} of "
            f"{len(ratios)} shapes. The ratio is {ratios[0]:.2f}x at worst, "
            f"{statistics.median(ratios):.2f}x at the median and {ratios[-1]:.2f}x at best."
        )
    # The first verdict of a cliff is its speed. Any other is a broken accuracy promise.
    if inaccurate := [result for result in results if len(result.verdicts) > 1]:
        yield _targets(inaccurate)
    else:
        yield f"The accuracy promise holds on the sampled rows of all {len(results)} shapes."


def _shapes(results: Sequence[Result]) -> Table:
    rows = [
        [
            result.name,
            result.shape,
            str(len(result.ours.seconds)),
            f"{result.rotated_bytes / 2**20:,.0f} MiB" if result.rotated_bytes else "",
            result.limited_by,
        ]
        for result in results
    ]
    header = ["Workload", "(new tokens, keys)", "Rounds", "Rotates through", "Limited by"]
    return Table("Shapes", header, rows)


def _forms(results: Sequence[Result]) -> Table:
    def form(timing: Timing | None) -> str:
        return f"{timing.form} ({len(timing.seconds)})" if timing else ""

    peers = _peer_names(results)
    rows = [[each.name, *(form(each.peers.get(peer)) for peer in peers)] for each in results]
    return Table("Each peer's best form (and its rounds)", ["Workload", *peers], rows)


def _skipped(report: Report) -> Iterator[Table]:
    rows = [[peer, reason, "all"] for peer, reason in report.missing.items()]
    refusals: dict[tuple[str, str], list[str]] = {}
    for result in report.results:
        for refusal in result.skipped.items():
            refusals.setdefault(refusal, []).append(result.name)
    for refusal, names in sorted(refusals.items()):
        listed = ", ".join(names)
        rows.append([*refusal, listed if len(listed) <= 60 else f"{len(names)} of them"])
    if rows:
        yield Table("Skipped", ["Peer", "Reason", "Workloads"], rows)
