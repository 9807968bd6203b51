"""`splitfuse bench`: its tables, files and charts."""

from collections.abc import Iterable
from pathlib import Path

from rich.console import Console

from splitfuse._extras import require
from splitfuse.bench.approximation_report import ApproximationReport
from splitfuse.bench.format_report import FormatReport
from splitfuse.bench.results import Report
from splitfuse.bench.tables import Table, parts_to_markdown, print_parts, print_report, to_markdown
from splitfuse.cli.outputs import require_writable

CacheReport = FormatReport | ApproximationReport
_CHART_SUFFIXES = (".svg", ".png", ".pdf")
_PIPE_WIDTH = 200


def check_outputs(json: Path | None, chart: Path | None) -> None:
    for option, path in (("--json", json), ("--chart", chart)):
        if path:
            require_writable(option, path)
    if chart:
        if chart.suffix not in _CHART_SUFFIXES:
            raise ValueError(f"--chart is {chart}, but must end in {', '.join(_CHART_SUFFIXES)}")
        require("bench", "matplotlib")


def show(
    report: Report, json: Path | None, chart: Path | None, *, markdown: bool, details: bool
) -> None:
    if json:
        report.save(json)
    if markdown:
        print(to_markdown(report, details=details))
    else:
        print_report(report, _console(), details=details)
    if chart:
        from splitfuse.bench.chart import save_chart

        save_chart(report, chart)


def show_caches(
    report: CacheReport, *, json: Path | None, chart: Path | None, markdown: bool
) -> None:
    if json:
        report.save(json)
    show_parts(report.parts(), markdown=markdown)
    if chart:
        from splitfuse.bench.approximation_chart import save_approximation_chart
        from splitfuse.bench.format_chart import save_format_chart

        if isinstance(report, FormatReport):
            save_format_chart(report, chart)
        else:
            save_approximation_chart(report, chart)


def show_parts(parts: Iterable[str | Table], *, markdown: bool) -> None:
    if markdown:
        print(parts_to_markdown(parts))
    else:
        print_parts(parts, _console())


def _console() -> Console:
    console = Console()
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console
