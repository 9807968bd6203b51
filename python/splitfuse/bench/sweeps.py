"""Searches for weak spots: awkward shapes, awkward numbers, and cost that grows too fast."""

from __future__ import annotations

import itertools
import random
from dataclasses import replace
from typing import Any

from .case import FLOAT_TYPES, LAYOUTS, Case, requests
from .targets import OverBaseline, OverPeer
from .workloads import Workload

CLIFFS = "cliffs"

Point = tuple[Any, ...]

# Head size, group, q_len, page size, layout and type. The q_lens lie on both sides of each power
# of two, where tiles fill up and kernels change.
CLIFF_AXES: tuple[Point, ...] = (
    (64, 80, 96, 128, 256),
    (1, 3, 7, 8, 16),
    (1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64),
    (16, 128),
    LAYOUTS,
    FLOAT_TYPES,
)
_CLIFF_SAMPLE = 150


def covering_sample(axes: tuple[Point, ...], count: int, seed: int) -> list[Point]:
    """At least `count` points of the grid, among which any two values of two axes meet."""
    grid = list(itertools.product(*axes))
    random.Random(seed).shuffle(grid)
    pairs = {point: set(itertools.combinations(enumerate(point), 2)) for point in grid}
    unmet = set().union(*pairs.values())
    sample: list[Point] = []
    while unmet or (pairs and len(sample) < count):
        best = max(pairs, key=lambda point: len(pairs[point] & unmet))
        unmet -= pairs.pop(best)
        sample.append(best)
    return sorted(sample)


def cliffs(*, full: bool = False, seed: int = 0) -> list[Workload]:
    """Small caches that stay in the CPU's own, so that waiting for memory hides no slow loop."""
    grid = itertools.product(*CLIFF_AXES)
    workloads = []
    for point in grid if full else covering_sample(CLIFF_AXES, _CLIFF_SAMPLE, seed):
        head_dim, group, q_len, page_size, layout, dtype = point
        case = Case(
            requests(4, q_len, 1024),
            q_heads=2 * group,
            kv_heads=2,
            head_dim=head_dim,
            dtype=dtype,
            page_size=page_size,
            layout=layout,
            hot=True,
        )
        name = f"{CLIFFS}/size{head_dim}-group{group}-q{q_len}-page{page_size}-{layout}-{dtype}"
        workloads.append(Workload(name, case, (OverPeer(1),)))
    return workloads


def values(model: str, shape: dict[str, Any]) -> list[Workload]:
    """Peaked scores and the activations of `model`, whose heads are `shape`, beside normal ones."""
    batches = {"decode": requests(16, 1, 1024), "prefill": requests(1, 1024, 1024)}
    workloads = []
    for kind, batch, dtype in itertools.product(("peaked", "captured"), batches, FLOAT_TYPES):
        normal = Case(batches[batch], dtype=dtype, model=model, hot=True, **shape)
        case = replace(normal, values="peaked" if kind == "peaked" else "captured")
        target = OverBaseline(1 / 1.1, "normal values", (normal,))
        workloads.append(Workload(f"{kind}/{batch}-{dtype}", case, (target,), with_peers=False))
    return workloads


def scaling() -> list[Workload]:
    pairs = {
        "keys": (Case(requests(1, 1, 10_000)), Case(requests(1, 1, 100_000))),
        "requests": (
            Case(requests(100, 1, 4096), page_size=16, hot=True, call="plan"),
            Case(requests(1000, 1, 4096), page_size=16, hot=True, call="plan"),
        ),
    }
    return [
        Workload(
            f"scaling/{name}",
            large,
            (OverBaseline(1 / 11, f"a tenth of the {name}", (small,)),),
            with_peers=False,
        )
        for name, (small, large) in pairs.items()
    ]
