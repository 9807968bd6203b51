"""Streams, events and task groups, for operators that finish before they return.

On an NPU a task group records its calls into a graph, and an update gives them new lengths while
an event holds the replay back. Here a call runs as soon as it is made, so the update is the replay,
and no length from the capture can survive it.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NoReturn


class Event:
    """Always complete. It keeps the time of `record` for `elapsed_time`."""

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        if interprocess:
            raise NotImplementedError("Event: interprocess=True is not supported")
        self._recorded_at: float | None = None

    def record(self, stream: "Stream | None" = None) -> None:
        self._recorded_at = time.perf_counter()

    def wait(self, stream: "Stream | None" = None) -> None:
        """There is never work to wait for."""

    def synchronize(self) -> None:
        """There is never work to wait for."""

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        """Milliseconds from this event to `end_event`."""
        if self._recorded_at is None or end_event._recorded_at is None:
            raise RuntimeError("elapsed_time: both events must have been recorded")
        return (end_event._recorded_at - self._recorded_at) * 1000


class ExternalEvent(Event):
    """The event that holds a captured call back until it is updated."""

    def reset(self, stream: "Stream | None" = None) -> None:
        self._recorded_at = None


class Stream:
    """Always idle."""

    def __init__(self, device: object = None, priority: int = 0) -> None:
        self.device = device
        self.priority = priority

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        """There is never work to wait for."""

    def wait_stream(self, stream: "Stream") -> None:
        """There is never work to wait for."""

    def synchronize(self) -> None:
        """There is never work to wait for."""

    def query(self) -> bool:
        return True


@dataclass
class TaskGroup:
    """The handle of a group: the operators that were called in it, in order."""

    operators: list[str] = field(default_factory=list)


_DEFAULT_STREAM = Stream()


class _ThreadState(threading.local):
    stream = _DEFAULT_STREAM
    open_group: TaskGroup | None = None
    updated_group: TaskGroup | None = None


_state = _ThreadState()


def default_stream(device: object = None) -> Stream:
    return _DEFAULT_STREAM


def current_stream(device: object = None) -> Stream:
    return _state.stream


def set_stream(stream: Stream) -> None:
    _state.stream = stream


@contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    before = _state.stream
    _state.stream = stream or before
    try:
        yield
    finally:
        _state.stream = before


def note_task(name: str) -> None:
    """Adds an operator call to the open task group, if there is one."""
    if _state.open_group is not None:
        _state.open_group.operators.append(name)


def _begin(name: str, updated: TaskGroup | None) -> None:
    if _state.open_group is not None:
        _state.open_group = None  # So that one failed step does not fail all later ones.
        raise RuntimeError(f"{name}: the task group or update before this one was never ended")
    _state.open_group, _state.updated_group = TaskGroup(), updated


def _end(name: str, *, update: bool) -> TaskGroup:
    group, _state.open_group = _state.open_group, None
    if group is None or update != (_state.updated_group is not None):
        raise RuntimeError(f"{name}_end: there was no {name}_begin")
    return group


def graph_task_group_begin(stream: Stream) -> None:
    _begin("graph_task_group_begin", None)


def graph_task_group_end(stream: Stream) -> TaskGroup:
    return _end("graph_task_group", update=False)


def graph_task_update_begin(stream: Stream, handle: TaskGroup) -> None:
    if not isinstance(handle, TaskGroup):
        raise RuntimeError("graph_task_update_begin: handle must come from graph_task_group_end")
    _begin("graph_task_update_begin", handle)


def graph_task_update_end(stream: Stream) -> None:
    update, captured = _end("graph_task_update", update=True), _state.updated_group
    if captured is not None and update != captured:
        raise RuntimeError(
            f"graph_task_update_end: the update called {update.operators}, but must call what "
            f"the group captured: {captured.operators}"
        )


def _refuse_capture(name: str) -> NoReturn:
    raise NotImplementedError(
        f"torch.npu.{name}: whole-model graph capture is not supported. Run the model eagerly; "
        "task groups and their updates work without a graph"
    )


class NPUGraph:
    """Exists so that annotations can name it."""

    def __init__(self) -> None:
        _refuse_capture("NPUGraph")


def graph(*args: object, **kwargs: object) -> NoReturn:
    _refuse_capture("graph")


def make_graphed_callables(*args: object, **kwargs: object) -> NoReturn:
    _refuse_capture("make_graphed_callables")
