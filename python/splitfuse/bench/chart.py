"""A report as one chart: each contender's speed beside the fastest peer's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import OURS, Report, Result, Spread, Timing

OURS_COLOUR, _INK, _FAINT = "#8fb8f5", "#24292f", "#6e7781"
# Shapes as well as colours, so that the peers can be told apart in any light.
_PEER_MARKS = (
    ("o", "#c77700"),
    ("D", "#c9304b"),
    ("s", "#1a7f4e"),
    ("^", "#7a3fd1"),
    ("v", "#424a53"),
)
_MAX_ROWS = 24
_TIMES = "{x:g}\N{MULTIPLICATION SIGN}"
_STYLE = {"font.size": 9, "text.color": _INK, "svg.fonttype": "none", "svg.hashsalt": OURS}


def save_chart(report: Report, path: Path) -> None:
    """Shows the workloads on which a peer ran; of a long sweep, those that went worst."""
    rows = [(each, speedup) for each in report.results if (speedup := each.speedup)]
    if not rows:
        raise ValueError("there is nothing to chart: no peer ran on any workload")
    title = "Speed relative to the fastest peer"
    if len(rows) > _MAX_ROWS:
        title += f": the worst {_MAX_ROWS} of {len(rows)}"
        rows = sorted(rows, key=lambda row: row[1])[:_MAX_ROWS]

    with drawing(path, (8, 1.25 + 0.25 * len(rows))) as figure:
        axes = figure.subplots()
        _draw_ours(axes, rows)
        _draw_peers(axes, rows)
        _draw_frame(axes, [result.name for result, _ in rows])
        figure.suptitle(
            f"{title} ({report.cpu}, {report.threads} threads)", fontsize=11, fontweight="bold"
        )
        handles = [*axes.containers, *axes.collections]
        figure.legend(handles=handles, loc="outside lower center", ncols=6, frameon=False)


@contextmanager
def drawing(path: Path, inches: tuple[float, float]) -> Iterator[Figure]:
    """A figure in our style, which is saved at the end."""
    with mpl.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=inches, layout="constrained")
        yield figure
        figure.savefig(path, dpi=160, metadata={"Date": None} if path.suffix == ".svg" else None)


def _draw_ours(axes: Axes, rows: list[tuple[Result, Spread]]) -> None:
    medians = [speedup.median for _, speedup in rows]
    axes.barh(range(len(rows)), medians, height=0.66, color=OURS_COLOUR, label=OURS, zorder=2)
    for row, (result, speedup) in enumerate(rows):
        axes.plot([speedup.low, speedup.high], [row, row], color=_INK, linewidth=0.8, zorder=3)
        ratio = f"{speedup.median:.2f}\N{MULTIPLICATION SIGN}"
        label(axes, ratio, (max(speedup.high, 1), row), "data", fontweight="bold")
        if share := result.share_of_limit:
            text = f"{share.median:.0%} of the limit"
            label(axes, text, (1, row), axes.get_yaxis_transform(), color=_FAINT)
    axes.set_xlim(0, 1.11 * max(1, *(speedup.high for _, speedup in rows)))


def label(axes: Axes, text: str, at: tuple[float, float], coordinates: Any, **style: Any) -> None:
    axes.annotate(text, at, (7, 0), coordinates, "offset points", va="center", **style)


def _draw_peers(axes: Axes, rows: list[tuple[Result, Spread]]) -> None:
    speeds: dict[str, list[tuple[float, int]]] = {}
    for row, (result, speedup) in enumerate(rows):
        for peer, timing in result.peers.items():
            speeds.setdefault(peer, []).append((_relative_speed(result, speedup, timing), row))
    for (peer, points), (marker, colour) in zip(speeds.items(), _PEER_MARKS, strict=False):
        x, y = zip(*points, strict=True)
        axes.scatter(x, y, 30, colour, marker=marker, linewidths=0, label=peer, zorder=4)


def _relative_speed(result: Result, speedup: Spread, peer: Timing) -> float:
    return speedup.median / result.speedup_over(peer).median


def _draw_frame(axes: Axes, names: list[str]) -> None:
    draw_rows(axes, names)
    axes.xaxis.set_major_formatter(_TIMES)
    axes.axvline(1, color=_FAINT, linewidth=0.8, zorder=1)


def draw_ratio_axis(axes: Axes) -> None:
    """For points whose height is a ratio."""
    axes.yaxis.set_major_formatter(_TIMES)
    axes.axhline(1, color=_FAINT, linewidth=0.8, zorder=1)
    axes.minorticks_off()
    _draw_grid(axes, "both")


def draw_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    _draw_grid(axes, "x")


def _draw_grid(axes: Axes, axis: Literal["x", "both"]) -> None:
    axes.tick_params(length=0, labelcolor=_INK)
    axes.grid(axis=axis, color="#e6e9ed", zorder=0)
    axes.spines[:].set_visible(False)
