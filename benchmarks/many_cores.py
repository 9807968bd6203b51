"""Simulates the standard workloads on many threads, from the costs of the plan's own work items.

Each thread takes the costliest item that is left. Nothing waits for memory or for a thread to wake,
so the result is the most that the division of the work allows, not a prediction.
"""

import heapq
import timeit
from collections.abc import Sequence

import splitfuse as sf
from splitfuse.bench import ours, workloads
from splitfuse.bench.case import Case
from splitfuse.bench.inputs import shuffled_pages

WORKLOADS = (
    *("decode/page128", "decode-long", "prefill/2048", "prefill/8192", "chunk", "mixed"),
    *("verify", "sinks", "mla", "prefix", "tiny"),
)
THREADS = (64, 192)


def finish_time(costs: Sequence[int], threads: int) -> int:
    busy_until = [0] * threads
    for cost in costs:
        heapq.heapreplace(busy_until, busy_until[0] + cost)
    return max(busy_until)


def planned(case: Case, threads: int) -> tuple[list[int], float]:
    """The costs of the items, and the seconds that one thread takes to plan them."""
    sf.set_num_threads(threads)
    batch, plan = ours.make_plan(case, shuffled_pages(case, case.page_size))
    return plan.work_costs(), min(timeit.repeat(lambda: plan.update(batch), number=1, repeat=50))


def main() -> None:
    columns = [f"{name} on {threads}" for threads in THREADS for name in ("Items", "Speed-up")]
    print(
        f"| Workload | {' | '.join(columns)} | Planning, µs |\n|---|{'--:|' * (len(columns) + 1)}"
    )
    for workload in workloads.select(WORKLOADS):
        # Smaller items cost more in all, since each reads its keys again.
        alone = sum(planned(workload.case, 1)[0])
        cells = []
        for threads in THREADS:
            costs, seconds = planned(workload.case, threads)
            cells += [f"{len(costs):,}", f"{alone / finish_time(costs, threads):.0f}"]
        print(f"| `{workload.name}` | {' | '.join(cells)} | {seconds * 1e6:.0f} |")


if __name__ == "__main__":
    main()
