"""Compares one model class under splitfuse with the same class under eager attention."""

import enum
import re
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from checks import CHECKS, NotApplicable
from random_models import first_that_runs, with_splitfuse
from transformers import AttentionInterface

TOLERANCE = 5e-4  # Of a tensor's greatest magnitude. Rounding gives about 1e-6.


class Outcome(enum.Enum):
    """A class gets the last of these that any of its checks has."""

    NOT_RUNNABLE = "cannot be built or run, even with eager"
    MATCH = "match"
    UNUSED = "warned that splitfuse is unused"
    REFUSED = "refused, naming the cause"
    OBSCURE = "obscure error"
    MISMATCH = "silent mismatch"


FAILURES = (Outcome.OBSCURE, Outcome.MISMATCH)


@dataclass
class Verdict:
    """The outcome of each check that eager attention could run, and a remark on it."""

    checks: dict = field(default_factory=dict)

    @property
    def outcome(self):
        return max((outcome for outcome, _ in self.checks.values()), key=list(Outcome).index)


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def judge(model_class, announce=lambda stage: None):
    """`announce` is told whose turn it is, so that a crash or a hang can be blamed on them."""
    announce("eager")
    try:
        eager, config, inputs = first_that_runs(model_class)
    except Exception as error:
        return Verdict({"build": (Outcome.NOT_RUNNABLE, _describe(error))})
    weights, references = eager.state_dict(), {}
    for check in CHECKS:
        try:
            results = _run(check, eager, inputs)
        except Exception:
            continue
        if results and not any(result.isnan().any() for result in results):
            references[check] = results
    if not references:
        return Verdict({"build": (Outcome.NOT_RUNNABLE, "it gives no numbers")})

    announce("splitfuse")
    try:
        ours, warned = with_splitfuse(model_class, config, weights)
    except Exception as error:
        return Verdict({"build": _blame(error)})
    verdict = Verdict()
    with _recorded_calls() as calls:
        for check, expected in references.items():
            try:
                verdict.checks[check.__name__] = _compare(_run(check, ours, inputs), expected)
            except NotApplicable:
                continue
            except Exception as error:
                verdict.checks[check.__name__] = _blame(error)
    if not calls and any(outcome is Outcome.MATCH for outcome, _ in verdict.checks.values()):
        verdict.checks["use"] = (
            (Outcome.UNUSED, "") if warned else (Outcome.MISMATCH, "splitfuse was never called")
        )
    return verdict


def _run(check, model, inputs):
    torch.manual_seed(0)
    return check(model, {name: value.clone() for name, value in inputs.items()})


@contextmanager
def _recorded_calls():
    calls, attend = [], AttentionInterface()["splitfuse"]

    def record(module, *args, **kwargs):
        calls.append(module)
        return attend(module, *args, **kwargs)

    AttentionInterface.register("splitfuse", record)
    try:
        yield calls
    finally:
        AttentionInterface.register("splitfuse", attend)


def _compare(results, expected):
    if [part.shape for part in results] != [part.shape for part in expected]:
        return Outcome.MISMATCH, "the results have other shapes"
    for index, (ours, eager) in enumerate(zip(results, expected, strict=True)):
        if not eager.is_floating_point():
            if not torch.equal(ours, eager):
                return Outcome.MISMATCH, f"result {index} has other integers"
            continue
        # Models mark what is impossible with huge numbers, which must not set the scale.
        scale = eager.abs().where(eager.abs() < 1e8, 0).max().item() if eager.numel() else 0
        if not torch.allclose(ours, eager, rtol=1e-6, atol=TOLERANCE * scale):
            error = (ours - eager).abs().max().item()
            return Outcome.MISMATCH, f"result {index} is off by {error:.2g} in {scale:.2g}"
    return Outcome.MATCH, ""


def _blame(error):
    """A refusal says who refuses. `generate_batch` hands on only the text of an error."""
    is_deliberate = type(error) in (ValueError, TypeError, NotImplementedError, RuntimeError)
    names_us = re.search(r"splitfuse (does|cannot)|use splitfuse|Paged(Cache|\w*Layer)", str(error))
    return Outcome.REFUSED if is_deliberate and names_us else Outcome.OBSCURE, _describe(error)


def _describe(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())[:200]
    return f"{type(error).__name__}: {text} ({place.filename.rsplit('/', 1)[-1]}:{place.lineno})"
