"""One request across many ranks, on a `torch.distributed` process group."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from splitfuse import _core
from splitfuse._core import CommunicationError, Communicator, Grid
from splitfuse._extras import require

require("torch", "torch")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

__all__ = ["CommunicationError", "Communicator", "Grid", "ParallelPlan", "TorchCommunicator"]

_FIRST_TAG = 0x5F00  # Clear of the small tags that the group's other users choose.
_YEAR = 365 * 24 * 3600


class TorchCommunicator(Communicator):
    """The ranks of a gloo process group, by default the whole world.

    `timeout` bounds each wait for other ranks, in seconds.
    """

    def __init__(self, group: dist.ProcessGroup | None = None, *, timeout: float = 300.0) -> None:
        if not dist.is_initialized():
            raise ValueError('call torch.distributed.init_process_group("gloo") first')
        if dist.get_rank(group) < 0:
            raise ValueError("group does not hold this rank")
        if "cpu:gloo" not in (backends := dist.get_backend_config(group)):
            raise ValueError(f"group has the backends {backends}, but needs gloo for the CPU")
        if not 0 < timeout <= _YEAR:
            raise ValueError(f"timeout is {timeout} s, but must be above 0 and at most a year")
        super().__init__(dist.get_rank(group), dist.get_world_size(group))
        self.group = group
        self.timeout = timeout
        self._pending: dict[int, list[tuple[int, Any]]] = defaultdict(list)
        _keep_gloo_from_preempting()

    def _start_send(self, channel: int, peer: int, memory: memoryview) -> None:
        message = torch.frombuffer(memory, dtype=torch.uint8)
        with _losing(peer):
            work = dist.isend(message, group=self.group, group_dst=peer, tag=_FIRST_TAG + channel)
        self._pending[channel].append((peer, work))

    def _start_receive(self, channel: int, peer: int, memory: memoryview) -> None:
        message = torch.frombuffer(memory, dtype=torch.uint8)
        with _losing(peer):
            work = dist.irecv(message, group=self.group, group_src=peer, tag=_FIRST_TAG + channel)
        self._pending[channel].append((peer, work))

    def _wait(self, channel: int) -> None:
        deadline = time.monotonic() + self.timeout
        for peer, work in self._pending[channel]:
            # Whole milliseconds, and at least one: to gloo, 0 means the group's own time-out.
            milliseconds = max(1, math.ceil(1000 * (deadline - time.monotonic())))
            try:
                with _losing(peer):
                    work.wait(timedelta(milliseconds=milliseconds))
            except CommunicationError as error:
                if time.monotonic() < deadline:
                    raise
                silence = f"rank {peer} did not answer within {self.timeout:g} s"
                raise CommunicationError(silence) from error.__cause__
        self._pending[channel].clear()


def _keep_gloo_from_preempting() -> None:
    """Makes gloo's socket threads wait their turn when they wake.

    Such a thread spins on a lock that a sender holds. If it has just taken the sender's core, as
    it does when attention keeps all cores busy, a message costs a time slice: 2.5 ms, not 0.13.
    """
    for task in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # The thread has ended, or the system does not allow it.
            is_gloo = (task / "comm").read_bytes() == b"gloo_tcp_loop\n"
            if is_gloo and os.sched_getscheduler(int(task.name)) == os.SCHED_OTHER:
                os.sched_setscheduler(int(task.name), os.SCHED_BATCH, os.sched_param(0))


@contextmanager
def _losing(peer: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CommunicationError(f"the connection to rank {peer} was lost") from error


@contextmanager
def _joining(communicator: Any) -> Iterator[None]:
    """Tells the other ranks of an error that keeps a call from reaching the library."""
    before = communicator.num_calls if isinstance(communicator, Communicator) else None
    try:
        yield
    except Exception as error:
        if before is not None and communicator.num_calls == before:
            communicator.refuse(str(error).encode(errors="replace").decode())
        raise


def _collective(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(self: "ParallelPlan", *args: Any, **kwargs: Any) -> Any:
        with _joining(self.communicator):
            return method(self, *args, **kwargs)

    return call


class ParallelPlan(_core.ParallelPlan):
    """The work of one step on one rank of a grid.

    All ranks make the same calls with the same batch. If they differ, or one has bad input, the
    call raises on all of them and changes nothing.

    A rank works on its own rows: for each request in turn either all its tokens, or a head and a
    tail chunk of them, padded so that all ranks have as many rows and as much work.
    """

    communicator: Communicator

    if not TYPE_CHECKING:  # The signatures are those of the base class.

        @wraps(_core.ParallelPlan.__init__)
        def __init__(self, communicator: Communicator, *args: Any, **kwargs: Any) -> None:
            with _joining(communicator):
                super().__init__(communicator, *args, **kwargs)
            self.communicator = communicator

        update = _collective(_core.ParallelPlan.update)
        run = _collective(_core.ParallelPlan.run)
        gather = _collective(_core.ParallelPlan.gather)
        convolve = _collective(_core.ParallelPlan.convolve)
        copy_slots = _collective(_core.ParallelPlan.copy_slots)
