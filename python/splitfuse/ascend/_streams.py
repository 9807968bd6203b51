"""Streams and events. A stream runs each task at once, unless an event holds it back."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import _disable_current_modes

from splitfuse.ascend._recorder import Recorder, Task, active_recorder

PAUSED = (
    "while a replay is paused at an ExternalEvent that nothing has recorded. An NPU would hang: "
    "update the task groups and record their events first"
)

_lock = threading.RLock()
_paused_streams: list["Stream"] = []


class Event:
    """Complete once its stream has reached it. It keeps that time for `elapsed_time`."""

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        if interprocess:
            raise NotImplementedError("Event: interprocess=True is not supported")
        self._recorded_at: float | None = None
        self._queued_on: Stream | None = None

    def record(self, stream: "Stream | None" = None) -> None:
        stream = stream or current_stream()
        if stream.query() or active_recorder():  # A graph is one sequence, and needs no events.
            self._set()
        else:
            self._queued_on = stream
            stream.submit([self._set])

    def wait(self, stream: "Stream | None" = None) -> None:
        if not self.query() and not active_recorder():
            (stream or current_stream()).submit([_Wait(self)])

    def synchronize(self) -> None:
        if not self.query():
            raise RuntimeError(f"Event.synchronize was called {PAUSED}")

    def query(self) -> bool:
        return self._queued_on is None or self._queued_on.query()

    def elapsed_time(self, end_event: "Event") -> float:
        """Milliseconds from this event to `end_event`."""
        if self._recorded_at is None or end_event._recorded_at is None:
            raise RuntimeError("elapsed_time: both events must have been recorded")
        return (end_event._recorded_at - self._recorded_at) * 1000

    def _set(self) -> None:
        self._recorded_at, self._queued_on = time.perf_counter(), None

    def _holds_back(self) -> bool:
        return not self.query()


class ExternalEvent(Event):
    """A flag. A replay pauses at a captured `wait` while it is clear, and `record` sets it."""

    def record(self, stream: "Stream | None" = None) -> None:
        if recorder := active_recorder():
            recorder.tasks.append(self._set)
        else:
            self._set()
            _resume_streams()

    def wait(self, stream: "Stream | None" = None) -> None:
        if recorder := active_recorder():
            recorder.tasks.append(_Wait(self))

    def reset(self, stream: "Stream | None" = None) -> None:
        if recorder := active_recorder():
            recorder.tasks.append(self._clear)
        else:
            self._clear()

    def _clear(self) -> None:
        self._recorded_at = None

    def _holds_back(self) -> bool:
        return self._recorded_at is None


@dataclass(frozen=True)
class _Wait:
    event: Event

    def __call__(self) -> None:
        """Its stream gets here only once the event lets it."""


def _is_held_back(task: Task) -> bool:
    return isinstance(task, _Wait) and task.event._holds_back()


class Stream:
    """A queue of tasks, which is empty unless a replay is paused."""

    def __init__(self, device: object = None, priority: int = 0) -> None:
        self.device = device
        self.priority = priority
        self.tasks: deque[Task] = deque()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        if stream is not self:
            self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        _require_idle("Stream.synchronize", [self])

    def query(self) -> bool:
        return not self.tasks

    def submit(self, tasks: Iterable[Task]) -> None:
        with _lock:
            self.tasks.extend(tasks)
            if self not in _paused_streams:
                _paused_streams.append(self)
            _resume_streams()

    def cancel(self, tasks: Iterable[Task]) -> None:
        with _lock:
            cancelled = set(map(id, tasks))
            kept = [task for task in self.tasks if id(task) not in cancelled]
            if len(kept) < len(self.tasks):
                self.tasks.clear()
                self.submit(kept)

    def _run(self) -> None:
        try:
            while self.tasks and not _is_held_back(self.tasks[0]):
                self.tasks.popleft()()
        except BaseException:
            self.tasks.clear()  # They would use the results of the task that failed.
            raise


def _resume_streams() -> None:
    """Runs every stream as far as it can go. One may release another."""
    with _lock, torch._C.DisableTorchFunction(), _disable_current_modes(), torch.inference_mode():
        while ready := [s for s in _paused_streams if not (s.tasks and _is_held_back(s.tasks[0]))]:
            ready[0]._run()
            _paused_streams[:] = [stream for stream in _paused_streams if stream.tasks]


def _require_idle(name: str, streams: Iterable[Stream]) -> None:
    if recorder := active_recorder():
        recorder.check_read(name)
    with _lock:
        if any(stream.tasks for stream in streams):
            raise RuntimeError(f"{name} was called {PAUSED}")


def synchronize(device: object = None) -> None:
    _require_idle("synchronize", _paused_streams)


def drop_paused_work() -> None:
    with _lock:
        while _paused_streams:
            _paused_streams.pop().tasks.clear()


_DEFAULT_STREAM = Stream()


class _ThreadState(threading.local):
    stream = _DEFAULT_STREAM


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


@contextmanager
def queue_behind_paused_work() -> Iterator[None]:
    """Work for the device joins the current stream's queue."""
    recorder = Recorder(_state.stream.tasks, PAUSED)
    with _lock:
        recorder.start()
        try:
            yield
        finally:
            recorder.stop()
            _state.stream.submit([])  # Another thread may have let the stream finish just before.
