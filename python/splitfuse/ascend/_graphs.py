"""Graphs, which replay recorded work, and task groups, the parts of them that can be replaced."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import NoReturn

import torch

from splitfuse.ascend import _streams
from splitfuse.ascend._recorder import Launch, Recorder, Task, active_recorder
from splitfuse.ascend._streams import Stream

Pool = tuple[int, int]

_CAPTURE_ERROR_MODES = ("global", "thread_local", "relaxed")
_DURING_CAPTURE = "during graph capture, when the device has computed nothing yet"

_pool_numbers = count(1)


@dataclass(eq=False)
class TaskGroup:
    """The handle of a group. Outside a graph it has no tasks, since its calls ran at once."""

    tasks: list[Task] | None = None
    operators: list[str] = field(default_factory=list)

    def __call__(self) -> None:
        for task in self.tasks or ():
            task()


class _ThreadState(threading.local):
    capturing: "NPUGraph | None" = None
    open_group: TaskGroup | None = None
    updated_group: TaskGroup | None = None


_state = _ThreadState()


def is_current_stream_capturing() -> bool:
    return _state.capturing is not None


def graph_pool_handle() -> Pool:
    """A token. Graphs share no memory here, whatever their pools."""
    return 0, next(_pool_numbers)


def _require_no_recording(name: str) -> None:
    if _state.capturing is not None:
        raise RuntimeError(f"{name} was called during graph capture")
    _require_no_open_group(name)


class NPUGraph:
    """Work for the device, recorded once and replayed without its Python."""

    def __init__(self) -> None:
        self._tasks: list[Task] = []
        self._pool: Pool | None = None  # None until a capture begins.
        self._replayed_on = _streams.default_stream()
        self._until_capture_ends = ExitStack()

    def __del__(self) -> None:
        self._replayed_on.cancel(self._tasks)

    def capture_begin(self, pool: Pool | None = None, capture_error_mode: str = "global") -> None:
        if capture_error_mode not in _CAPTURE_ERROR_MODES:
            raise ValueError(
                f"capture_error_mode is {capture_error_mode!r}, but must be one of "
                f"{_CAPTURE_ERROR_MODES}"
            )
        _require_no_recording("NPUGraph.capture_begin")
        if self._pool is not None:
            raise RuntimeError(
                "NPUGraph.capture_begin: it holds a graph already, so reset it first"
            )
        self._pool = pool or graph_pool_handle()
        _state.capturing = self
        # Compiled code would hide its operators from the recorder.
        self._until_capture_ends.enter_context(torch.compiler.set_stance("force_eager"))
        Recorder(self._tasks, _DURING_CAPTURE).start()

    def capture_end(self) -> None:
        if _state.capturing is not self:
            raise RuntimeError("NPUGraph.capture_end: there was no capture_begin on this thread")
        if _state.open_group is not None:
            self.reset()
            raise RuntimeError("NPUGraph.capture_end: a task group was never ended")
        _state.capturing = None
        _recorder().stop()
        self._until_capture_ends.close()

    def replay(self) -> None:
        """Runs the record, up to its end or the first `ExternalEvent` that is clear."""
        _require_no_recording("NPUGraph.replay")
        self._require_captured("replay")
        own = set(map(id, self._tasks))
        if any(id(task) in own for task in self._replayed_on.tasks):
            raise RuntimeError(f"NPUGraph.replay was called again {_streams.PAUSED}")
        self._replayed_on = _streams.current_stream()
        self._replayed_on.submit(self._tasks)

    def reset(self) -> None:
        """Forgets the record, and what is left of a paused replay."""
        if _state.capturing is self:
            _close_group()
            self.capture_end()
        self._replayed_on.cancel(self._tasks)
        self._tasks, self._pool = [], None

    def pool(self) -> Pool | None:
        self._require_captured("pool")
        return self._pool

    def _require_captured(self, name: str) -> None:
        if self._pool is None:
            raise RuntimeError(f"NPUGraph.{name}: nothing has been captured")


@contextmanager
def graph(
    npu_graph: NPUGraph,
    pool: Pool | None = None,
    stream: Stream | None = None,
    auto_dispatch_capture: bool = False,
    capture_error_mode: str = "global",
) -> Iterator[None]:
    """Captures the block into `npu_graph`, which is left empty if the block raises."""
    if auto_dispatch_capture:
        raise NotImplementedError(
            "torch.npu.graph: auto_dispatch_capture=True is not supported. Use task groups"
        )
    _streams.synchronize()
    with _streams.stream(stream or Stream()):
        npu_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        except BaseException:
            npu_graph.reset()
            raise
        npu_graph.capture_end()


def make_graphed_callables(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        "torch.npu.make_graphed_callables is not supported. Capture with torch.npu.graph"
    )


def _recorder() -> Recorder:
    recorder = active_recorder()
    assert recorder is not None
    return recorder


def note_task(name: str) -> None:
    """Adds an operator that runs at once to the open task group, if there is one."""
    if _state.open_group is not None:
        _state.open_group.operators.append(name)


def _close_group() -> TaskGroup | None:
    group, _state.open_group = _state.open_group, None
    if group is None or group.tasks is None:
        return group
    if _state.capturing is None:
        _recorder().stop()
    else:
        _recorder().tasks = _state.capturing._tasks
    group.operators = [
        task.name if isinstance(task, Launch) else "an event" for task in group.tasks
    ]
    return group


def _require_no_open_group(name: str) -> None:
    # It is closed, so that one failed step does not fail all later ones.
    if _close_group() is not None:
        raise RuntimeError(f"{name}: the task group or update before this one was never ended")


def _end(name: str, *, update: bool) -> TaskGroup:
    group = _close_group()
    if group is None or update != (_state.updated_group is not None):
        raise RuntimeError(f"{name}_end: there was no {name}_begin")
    if "an event" in group.operators:
        raise RuntimeError(f"{name}_end: an ExternalEvent must be used outside the group")
    return group


def graph_task_group_begin(stream: Stream) -> None:
    _require_no_open_group("graph_task_group_begin")
    _state.open_group, _state.updated_group = TaskGroup(), None
    if _state.capturing is not None:
        _state.capturing._tasks.append(_state.open_group)
        _recorder().tasks = _state.open_group.tasks = []


def graph_task_group_end(stream: Stream) -> TaskGroup:
    return _end("graph_task_group", update=False)


def graph_task_update_begin(stream: Stream, handle: TaskGroup) -> None:
    if not isinstance(handle, TaskGroup):
        raise RuntimeError("graph_task_update_begin: handle must come from graph_task_group_end")
    _require_no_recording("graph_task_update_begin")
    _state.open_group, _state.updated_group = TaskGroup(), handle
    if handle.tasks is not None:
        _state.open_group.tasks = []
        Recorder(_state.open_group.tasks, read_error=None).start()


def graph_task_update_end(stream: Stream) -> None:
    update, captured = _end("graph_task_update", update=True), _state.updated_group
    assert captured is not None
    if update.operators != captured.operators:
        raise RuntimeError(
            f"graph_task_update_end: the update called {update.operators}, but must call what "
            f"the group captured: {captured.operators}"
        )
    captured.tasks = update.tasks
