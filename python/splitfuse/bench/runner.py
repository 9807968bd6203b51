"""Measures a workload: finds each peer's best form, then lets all contenders take turns."""

from __future__ import annotations

import functools
import math
import os
import statistics
import time
from collections.abc import Callable, Mapping

from splitfuse._formats import describe_pair

from . import ours
from .case import ELEMENT_BYTES, Case
from .ceilings import Ceilings
from .contender import Form, Peer, RefusedError, in_turn
from .inputs import Inputs, make_inputs
from .peers import first_line
from .reference import Reference
from .results import Result, Verdict
from .targets import OverBaseline
from .timing import Entrant, Method
from .workloads import Workload

# Rounding stays well below this, and a wrong mask or a misread layout far above.
_WRONG_ERROR = 0.1
# Forms are tried on a case of at most this many operations: some tens of milliseconds.
_PROBE_OPERATIONS = 12 * 10**9
_PROBE_TURNS = 3
# A form this much slower than the best gets no second try; nor a peer, once time is short.
_HOPELESS = 1.3
_MAX_COPIES = 1024


class _Problem:
    """A case with its numbers and its right answer."""

    def __init__(self, case: Case, method: Method) -> None:
        self.case, self.inputs = case, make_inputs(case)
        self.copies = 1
        if case.cold:
            self.copies = min(math.ceil(method.rotation_bytes / case.kv_bytes), _MAX_COPIES)

    @functools.cached_property
    def peer_inputs(self) -> Inputs:
        return self.inputs.unquantized().simplified()

    @functools.cached_property
    def _reference(self) -> Reference:
        return Reference(self.inputs)

    @functools.cached_property
    def _plain_reference(self) -> Reference:
        return Reference(self.inputs.unquantized())

    def enter(self, form: Form, inputs: Inputs, name: str = "") -> Entrant:
        """A quantised cache is checked against the values that it stores."""
        run = form(inputs, self.copies)
        reference = self._reference if inputs.case.is_quantized else self._plain_reference
        return Entrant(run.calls, lambda returned: reference.error(run.output(returned)), name)


def error_of(case: Case) -> float:
    """Of one call of splitfuse, which is not timed."""
    inputs = make_inputs(case)
    run = ours.prepare(inputs, 1)
    return Reference(inputs).error(run.output(run.calls[0]()))


class Runner:
    def __init__(
        self,
        peers: Mapping[str, Peer],
        method: Method,
        ceilings: Ceilings | None,
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._peers, self._method = peers, method
        self._ceilings, self._progress = ceilings, progress

    def measure(self, workload: Workload) -> Result:
        case = workload.case
        self._progress("preparing")
        peers: dict[str, Entrant] = {}
        if case.call == "plan":
            us = Entrant([ours.prepare_planning(case)])
            result = Result(workload.name, case.describe(), us.timing)
        else:
            result, us, peers = self._enter_all(workload)
        baselines = {
            target.baseline: self._baseline(target.cases)
            for target in workload.targets
            if isinstance(target, OverBaseline)
        }
        self._alternate(case, result, [us, *baselines.values()], list(peers.values()))

        result.baselines = {name: entrant.timing for name, entrant in baselines.items()}
        for name, entrant in peers.items():
            if fault := _fault(entrant):
                result.skipped[name] = fault
            else:
                result.peers[name] = entrant.timing
        result.verdicts = [target.judge(result) for target in workload.targets]
        if (error := us.timing.error) is not None and error > case.promised_error:
            promise = f"an error of at most {case.promised_error:.1e}"
            result.verdicts.append(Verdict(promise, f"{error:.1e}", met=False))
        return result

    def _enter_all(self, workload: Workload) -> tuple[Result, Entrant, dict[str, Entrant]]:
        case = workload.case
        _require_memory(workload, len(self._peers) if workload.with_peers else 0)
        problem = probe = _Problem(case, self._method)
        if not case.cold and (short := case.shortened(_PROBE_OPERATIONS)) != case:
            probe = _Problem(short, self._method)
            probe.enter(ours.prepare, probe.inputs).take_turn(0)  # The peers warm up on it too.
        us = problem.enter(ours.prepare, problem.inputs)
        result = Result(workload.name, case.describe(), us.timing)
        result.rotated_bytes = problem.copies * case.kv_bytes if case.cold else 0

        peers = {}
        for name, peer in self._peers.items() if workload.with_peers else ():
            self._progress(f"trying {name}")
            try:
                peers[name] = self._at_its_best(peer, problem, probe)
            except RefusedError as refusal:
                result.skipped[name] = str(refusal)
        return result, us, peers

    def _at_its_best(self, peer: Peer, problem: _Problem, probe: _Problem) -> Entrant:
        case = problem.case
        if case.is_quantized and not case.is_approximate:  # That is compared with exact attention.
            raise RefusedError(f"has no {describe_pair(*case.formats)} cache")
        forms = peer.forms(problem.peer_inputs.case)
        best, least, faults = None, math.inf, []
        for name, form in forms.items():
            try:
                entrant = probe.enter(form, probe.peer_inputs, name)
                entrant.take_turn(0)
            except Exception as error:  # Each peer has exceptions of its own.
                faults.append(f"fails: {first_line(error)}")
                continue
            if fault := _fault(entrant):
                faults.append(fault)
                continue
            times = entrant.timing.seconds
            while len(forms) > 1 and len(times) < _PROBE_TURNS and min(times) < _HOPELESS * least:
                entrant.take_turn(0)
            if min(times) < least:
                best, least = entrant, min(times)
        if best is None:
            raise RefusedError(faults[0])
        if probe is not problem:
            return problem.enter(forms[best.timing.form], problem.peer_inputs, best.timing.form)
        best.timing.seconds.clear()
        return best

    def _baseline(self, cases: tuple[Case, ...]) -> Entrant:
        if cases[0].call == "plan":
            return Entrant([in_turn([ours.prepare_planning(case) for case in cases])])
        problems = (_Problem(case, self._method) for case in cases)
        parts = [ours.prepare(problem.inputs, problem.copies).calls for problem in problems]
        steps = range(max(map(len, parts)))
        return Entrant([in_turn([calls[step % len(calls)] for calls in parts]) for step in steps])

    def _alternate(
        self, case: Case, result: Result, own: list[Entrant], peers: list[Entrant]
    ) -> None:
        method, start = self._method, time.perf_counter()
        limits: list[dict[str, float]] = []
        for index in range(method.rounds or method.max_rounds):
            if (
                method.rounds is None
                and index
                and time.perf_counter() - start > method.budget_seconds
            ):
                if index >= method.min_rounds:
                    break
                peers = _still_in_the_running(peers)
            self._progress(f"round {index + 1}")
            # An approximation does less than the work that the limit counts.
            if self._ceilings is not None and case.call != "plan" and not case.is_approximate:
                limits.append(self._ceilings.limits(case))
            # Nobody always follows the same rival.
            for entrant in [*own, *peers][:: -1 if index % 2 else 1]:
                entrant.take_turn(method.turn_seconds)
        if limits:
            result.limit_seconds = [max(each.values()) for each in limits]
            result.limited_by = statistics.mode(max(each, key=each.__getitem__) for each in limits)


def _require_memory(workload: Workload, peers: int) -> None:
    """Every contender holds the arrays once, and so do the inputs. Some hold them wider."""
    case = workload.case
    query_elements = sum(q_len for q_len, _ in case.requests) * case.q_heads * case.head_dim
    needed = (case.kv_bytes + 2 * query_elements * ELEMENT_BYTES[case.dtype]) * (2 + peers)
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > installed:
        raise ValueError(
            f"{workload.name} needs at least {needed / 2**30:,.0f} GiB of memory, but this machine "
            f"has {installed / 2**30:,.0f}; choose a smaller shape or fewer peers"
        )


def _fault(entrant: Entrant) -> str | None:
    error = entrant.timing.error
    return f"gives a wrong answer (error {error:.1e})" if error and error > _WRONG_ERROR else None


def _still_in_the_running(peers: list[Entrant]) -> list[Entrant]:
    right = [peer for peer in peers if not _fault(peer)]
    least = min((min(peer.timing.seconds) for peer in right), default=0)
    return [peer for peer in right if min(peer.timing.seconds) < _HOPELESS * least]
