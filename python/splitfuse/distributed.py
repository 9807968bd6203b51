"""One request across many ranks, on a `torch.distributed` process group."""

import itertools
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
from weakref import WeakKeyDictionary

from splitfuse import _core
from splitfuse._core import CommunicationError, Communicator, Grid
from splitfuse._extras import require

require("torch", "torch")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

__all__ = ["CommunicationError", "Communicator", "Grid", "ParallelPlan", "TorchCommunicator"]

_YEAR = 365 * 24 * 3600
_LEAST_SECONDS_TO_CONNECT = 30
#: Numbers the communicators of each group, which is how the ranks pair them.
_COUNTERS: "WeakKeyDictionary[dist.ProcessGroup, Iterator[int]]" = WeakKeyDictionary()


class TorchCommunicator(Communicator):
    """The ranks of a gloo process group, by default the whole world.

    `timeout` bounds each wait for other ranks, in seconds.

    A communicator has connections of its own, so neither its messages nor its failures reach the
    group's other users. The ranks must make a group's communicators in the same order.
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
        host = group or dist.distributed_c10d._get_default_group()
        number = next(_COUNTERS.setdefault(host, itertools.count()))
        self._store = dist.PrefixStore(f"splitfuse/{number}", host.get_group_store())
        self._gloo: Any = None

    def _connected(self) -> Any:
        """Connects on first use, so that making a communicator waits for nobody."""
        if self._gloo is not None:
            return self._gloo
        deadline = time.monotonic() + self.timeout
        store = self._store.clone()  # Waiting blocks a connection to the store for other threads.
        for peer in range(self.size):
            with self._hearing_from(peer, deadline) as patience:
                store.set(f"arrived/{self.rank}", "yes")
                store.wait([f"arrived/{peer}"], patience)
        patience = timedelta(seconds=max(self.timeout, _LEAST_SECONDS_TO_CONNECT))
        try:
            self._gloo = dist.ProcessGroupGloo(store, self.rank, self.size, patience)
        except RuntimeError as error:
            raise CommunicationError("a rank was lost while the ranks connected") from error
        _keep_gloo_from_preempting()
        return self._gloo

    def _start_send(self, channel: int, peer: int, memory: memoryview) -> None:
        self._start(self._connected().send, channel, peer, memory)

    def _start_receive(self, channel: int, peer: int, memory: memoryview) -> None:
        self._start(self._connected().recv, channel, peer, memory)

    def _start(self, move: Callable[..., Any], channel: int, peer: int, memory: memoryview) -> None:
        with _losing(peer):
            work = move([torch.frombuffer(memory, dtype=torch.uint8)], peer, channel)
        self._pending[channel].append((peer, work))

    def _wait(self, channel: int) -> None:
        deadline = time.monotonic() + self.timeout
        for peer, work in self._pending[channel]:
            with self._hearing_from(peer, deadline) as patience:
                work.wait(patience)
        self._pending[channel].clear()

    @contextmanager
    def _hearing_from(self, peer: int, deadline: float) -> Iterator[timedelta]:
        # Whole milliseconds, and at least one: to gloo, 0 means the group's own time-out.
        milliseconds = max(1, math.ceil(1000 * (deadline - time.monotonic())))
        try:
            with _losing(peer):
                yield timedelta(milliseconds=milliseconds)
        except CommunicationError as error:
            if time.monotonic() < deadline - 0.01:  # A store's timer may be a little early.
                raise
            silence = f"rank {peer} did not answer within {self.timeout:g} s"
            raise CommunicationError(silence) from error.__cause__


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
