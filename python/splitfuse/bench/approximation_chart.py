"""A report of `bench approximations` as one chart: speed against KL divergence."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes

from .approximation_report import CHUNK, ApproximationReport, ApproximationResult
from .chart import OURS_COLOUR, draw_ratio_axis, drawing, label
from .results import Spread


def save_approximation_chart(report: ApproximationReport, path: Path) -> None:
    with drawing(path, (9, 3.8)) as figure:
        decode, prefill = figure.subplots(1, 2, sharex=True, sharey=True)
        _draw(decode, "A decode step", report.results, lambda each: each.decode_seconds)
        # Skipping has no part in a prefill, so the settings that share one get one point.
        distinct = {tuple(each.prefill_seconds): each for each in reversed(report.results)}
        results = [*reversed(distinct.values())]
        _draw(prefill, f"A prefill of {CHUNK} tokens", results, lambda each: each.prefill_seconds)
        decode.set_ylabel("Speed of the whole model, over exact")
        figure.suptitle(report.title, fontsize=11, fontweight="bold")


def _draw(
    axes: Axes,
    title: str,
    results: list[ApproximationResult],
    seconds: Callable[[ApproximationResult], list[float]],
) -> None:
    exact, *others = results
    for result in others:
        if seconds(result) and 0 < (divergence := result.kl_divergence) < math.inf:
            speed = Spread.of_ratios(seconds(exact), seconds(result))
            axes.plot([divergence] * 2, [speed.low, speed.high], color=OURS_COLOUR, linewidth=1)
            axes.scatter(divergence, speed.median, 40, OURS_COLOUR, zorder=2)
            label(axes, result.name, (divergence, speed.median), "data")
            axes.set_xscale("log")
    axes.margins(x=0.3, y=0.1)
    axes.set(title=title, xlabel="KL divergence from exact attention")
    draw_ratio_axis(axes)
