"""Draws docs/hosts.svg from the table "In the hosts" of docs/performance.md."""

import re
from itertools import groupby
from pathlib import Path

from splitfuse.bench.chart import OURS_COLOUR, draw_rows, drawing, label

DOCS = Path(__file__).parents[1] / "docs"
STOCK_COLOUR = "#c4c9d0"
ROW = re.compile(r"^\| (\S+) \| ([^|]+) \| ([\d.]+) \| ([\d.]+) \| ", re.MULTILINE)


def main() -> None:
    section = (DOCS / "performance.md").read_text().split("## In the hosts")[1].split("\n## ")[0]
    rows = sorted(ROW.findall(section), key=lambda row: row[1] != "prompt")
    with drawing(DOCS / "hosts.svg", (8, 2.7)) as figure:
        phases = groupby(rows, key=lambda row: row[1])
        for axes, (phase, group) in zip(figure.subplots(1, 2), phases, strict=True):
            hosts, _, *speeds = zip(*group, strict=True)
            bars = zip(("stock", "splitfuse"), speeds, (STOCK_COLOUR, OURS_COLOUR), strict=True)
            for index, (name, figures, colour) in enumerate(bars):
                places = [row - 0.19 + 0.38 * index for row in range(len(hosts))]
                axes.barh(
                    places, list(map(float, figures)), 0.36, color=colour, label=name, zorder=2
                )
                for place, text in zip(places, figures, strict=True):
                    label(axes, text, (float(text), place), "data")
            draw_rows(axes, list(hosts))
            axes.margins(x=0.15)
            axes.set_title(f"{phase.capitalize()}, tokens per second", fontweight="bold")
        figure.legend(handles=axes.containers, loc="outside lower center", ncols=2, frameon=False)


if __name__ == "__main__":
    main()
