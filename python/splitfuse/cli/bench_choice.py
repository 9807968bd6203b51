"""`splitfuse bench`: the workloads that its options stand for."""

from collections.abc import Iterable
from enum import Enum
from typing import Any

from splitfuse._extras import require
from splitfuse.bench import sweeps, workloads
from splitfuse.bench.approximation_report import APPROXIMATIONS_WORKLOAD
from splitfuse.bench.case import Case
from splitfuse.bench.format_report import FORMATS_WORKLOAD
from splitfuse.bench.workloads import MODEL, Workload
from splitfuse.cli.generate import DEFAULT_MODEL
from splitfuse.cli.interrupts import exit_at_once_on_interrupt

RESHAPED_BY_DEFAULT = ("decode/page128", "verify", "prefill/2048", "chunk/512")


class Sweep(Enum):
    CLIFFS = "cliffs"
    ALL_CLIFFS = "all-cliffs"
    VALUES = "values"
    SCALING = "scaling"


def choose(
    names: list[str],
    sweep: list[Sweep],
    requests: str | None,
    model: str | None,
    shape: dict[str, Any],
    seed: int,
) -> list[Workload]:
    if shape and (sweep or MODEL in names):
        option = next(iter(shape)).replace("_", "-")
        raise ValueError(f"--{option} does not apply to a sweep or to the {MODEL} workload")
    chosen = workloads.select(name for name in names if name != MODEL)
    if requests is not None:
        chosen.append(Workload("custom", Case(workloads.parse_requests(requests))))
    if not (chosen or names or sweep):
        reshaped = shape or model
        chosen = workloads.select(RESHAPED_BY_DEFAULT) if reshaped else list(workloads.DEFAULT)
    if model and chosen:
        shape = _model_shape(model) | shape
        chosen = [
            workloads.reshape(each, {"model": model}) if each.case.model else each
            for each in chosen
        ]
    elif model and MODEL not in names and Sweep.VALUES not in sweep:
        raise ValueError("--model does not apply to the cliff and scaling sweeps")
    chosen = [workloads.reshape(each, shape) for each in chosen]

    for each in dict.fromkeys(sweep):
        if each is Sweep.VALUES:
            source = model or DEFAULT_MODEL
            chosen += sweeps.values(source, _model_shape(source))
        elif each is Sweep.SCALING:
            chosen += sweeps.scaling()
        else:
            chosen += sweeps.cliffs(full=each is Sweep.ALL_CLIFFS, seed=seed)
    return chosen


def _model_shape(name: str) -> dict[str, Any]:
    with exit_at_once_on_interrupt():
        require("bench", "torch", "transformers")
        from splitfuse.bench.models import attention_shape
    return attention_shape(name)


def print_workloads(chosen: Iterable[Workload], model: str | None) -> None:
    for each in chosen:
        targets = "; ".join(target.describe() for target in each.targets) or "none"
        print(f"{each.name}\n    {each.case.describe()}\n    target: {targets}")
    if model:
        print(f"{MODEL}\n    {model}, beside stock Transformers; only if named")


def print_all_workloads() -> None:
    print_workloads(workloads.STANDARD, DEFAULT_MODEL)
    print(f"{FORMATS_WORKLOAD}\n    what each cache format costs a model; only if named")
    print(f"{APPROXIMATIONS_WORKLOAD}\n    a model's speed against its error; only if named")
