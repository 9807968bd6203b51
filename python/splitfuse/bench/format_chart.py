"""A report of `bench formats` as one chart: a row for each format, and a panel for each cost."""

from __future__ import annotations

import math
from pathlib import Path

from matplotlib.axes import Axes

from .chart import OURS_COLOUR, draw_rows, drawing, label
from .format_report import REFERENCE, FormatReport
from .results import Spread


def save_format_chart(report: FormatReport, path: Path) -> None:
    results = report.results
    with drawing(path, (9, 1.25 + 0.27 * len(results))) as figure:
        size, speed, error = figure.subplots(1, 3, sharey=True)
        _draw_bars(size, "KiB per token", [each.bytes_per_token / 1024 for each in results])
        times = [Spread.of(each.decode_seconds or [math.nan]).median * 1e3 for each in results]
        _draw_bars(speed, "Milliseconds per decoded token", times)
        _draw_points(error, f"KL divergence from {REFERENCE}", [r.kl_divergence for r in results])
        for axes in (size, speed, error):
            draw_rows(axes, [each.name for each in results])
        figure.suptitle(report.title, fontsize=11, fontweight="bold")


def _draw_bars(axes: Axes, title: str, values: list[float]) -> None:
    axes.barh(range(len(values)), values, height=0.66, color=OURS_COLOUR, zorder=2)
    for row, value in enumerate(values):
        if math.isfinite(value):
            label(axes, f"{value:,.0f}" if value >= 100 else f"{value:.3g}", (value, row), "data")
    axes.margins(x=0.2)
    axes.set_xlabel(title)


def _draw_points(axes: Axes, title: str, values: list[float]) -> None:
    """Not bars, whose length would mean nothing on a logarithmic axis."""
    points = [(value, row) for row, value in enumerate(values) if 0 < value < math.inf]
    for value, row in points:
        axes.scatter(value, row, 40, OURS_COLOUR, zorder=2)
        label(axes, f"{value:.1e}", (value, row), "data")
    if points:
        axes.set_xscale("log")
        axes.set_xlim(min(points)[0] / 3, max(points)[0] * max(3, _span(points) ** 0.35))
        axes.minorticks_off()
    axes.set_xlabel(title)


def _span(points: list[tuple[float, int]]) -> float:
    return max(points)[0] / min(points)[0]
