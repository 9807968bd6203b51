"""Starts the ranks of a command on this machine, and ends them together.

The launcher imports no PyTorch. It writes one line of JSON to each rank's standard input and keeps
the pipe open, so a rank notices when the launcher is gone, however it ended.
"""

import importlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from splitfuse._core import CommunicationError, bound_cpus, cpu_quota, log_stats

_LOST_A_PEER = 75  # The exit status of a rank whose failure follows from another's.
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 1.0
_LONGEST_START = timedelta(minutes=5)
_PLACE_VARIABLES = ("OMP_PLACES", "GOMP_CPU_AFFINITY")  # They name the CPUs of all ranks together.


def launch(
    function: Callable[..., Any], arguments: dict[str, Any], count: int, timeout: float
) -> list[Any]:
    """Calls function(**arguments) in `count` processes that form a gloo group on loopback.

    Returns each rank's result, which like the arguments must be JSON. Raises ChildProcessError as
    soon as one rank fails.
    """
    with TemporaryDirectory(prefix="splitfuse-") as folder:
        job = {
            "function": [function.__module__, function.__name__],
            "arguments": arguments,
            "count": count,
            "timeout": timeout,
            "folder": folder,
        }
        # The ranks import what this process would, and nothing else from the current folder.
        imports = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
        fixed = imports | {"GLOO_SOCKET_IFNAME": "lo"}
        inherited = {k: v for k, v in os.environ.items() if k not in _PLACE_VARIABLES}
        processes: list[subprocess.Popen[bytes]] = []
        try:
            for rank, (cpus, num_cores) in enumerate(_share_cores(count)):
                with _running_on(cpus):
                    process = subprocess.Popen(
                        [sys.executable, "-m", __name__],
                        stdin=subprocess.PIPE,
                        bufsize=0,
                        env={"OMP_NUM_THREADS": str(num_cores)} | inherited | fixed,
                        start_new_session=True,  # Ctrl-C reaches the launcher, which ends them.
                    )
                processes.append(process)
                assert process.stdin is not None
                line = json.dumps(job | {"rank": rank})
                with open(process.stdin.fileno(), "w", closefd=False) as pipe:
                    print(line, file=pipe)
            _supervise(processes, Path(folder))
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.communicate()
        return [json.loads(Path(folder, f"result-{rank}").read_text()) for rank in range(count)]


def join(timeout: float, **rendezvous: Any) -> None:
    """Joins the world's gloo group: by default the one that torchrun's variables describe."""
    import torch.distributed as dist

    patience = max(timedelta(seconds=timeout), _LONGEST_START)
    try:
        dist.init_process_group("gloo", timeout=patience, **rendezvous)
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise CommunicationError(f"the ranks did not find each other: {reason}") from error


def _share_cores(count: int) -> list[tuple[list[int], int]]:
    """Each rank's CPUs and its number of cores: neighbours, so that a rank stays on one socket."""
    cores: dict[tuple[int, ...], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0).union(bound_cpus())):
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        try:
            core = tuple(
                int((topology / n).read_text()) for n in ("physical_package_id", "core_id")
            )
        except (OSError, ValueError):
            core = (0, cpu)
        cores.setdefault(core, []).append(cpu)
    units = [cores[core] for core in sorted(cores)]
    if len(units) < count:
        units = [[cpu] for unit in units for cpu in unit]
    if len(units) < count:
        return [([cpu for (cpu,) in units], 1)] * count
    each = len(units) // count
    shares = [units[rank * each : (rank + 1) * each] for rank in range(count)]
    threads = max(1, min(each, (cpu_quota() or len(units)) // count))
    return [([cpu for unit in share for cpu in unit], threads) for share in shares]


@contextmanager
def _running_on(cpus: list[int]) -> Iterator[None]:
    """A rank must start on its CPUs, since OpenMP reads them, and may bind to one, as it loads."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _supervise(processes: list[subprocess.Popen[bytes]], folder: Path) -> None:
    """Returns when all have succeeded, or raises the failure that most likely came first."""
    deadline = None
    while any(codes := [process.poll() for process in processes]) or None in codes:
        failed = [rank for rank, code in enumerate(codes) if code]
        causes = [rank for rank in failed if codes[rank] != _LOST_A_PEER]
        if failed and deadline is None:
            deadline = time.monotonic() + _GRACE_SECONDS
        if causes or (deadline is not None and time.monotonic() > deadline):
            rank = (causes or failed)[0]
            raise ChildProcessError(_failure(rank, processes[rank].returncode, folder))
        time.sleep(_POLL_SECONDS)


def _failure(rank: int, code: int, folder: Path) -> str:
    if (report := folder / f"error-{rank}").exists():
        return f"rank {rank}: {json.loads(report.read_text())}"
    if code < 0:
        return f"rank {rank} was ended by signal {-code} ({signal.strsignal(-code)})"
    return f"rank {rank} failed with status {code}"


def _exit_with_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(_LOST_A_PEER)


def _serve() -> None:
    """The life of one rank."""
    line = sys.stdin.readline()
    if not line.endswith("\n"):
        sys.exit(_LOST_A_PEER)
    job = json.loads(line)
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    rank, folder = job["rank"], Path(job["folder"])
    module, name = job["function"]
    try:
        store = (folder / "store").as_uri()
        join(job["timeout"], init_method=store, rank=rank, world_size=job["count"])
        result = getattr(importlib.import_module(module), name)(**job["arguments"])
    except (ImportError, MemoryError, OSError, ValueError) as error:
        (folder / f"error-{rank}").write_text(json.dumps(str(error) or type(error).__name__))
        status = _LOST_A_PEER if isinstance(error, CommunicationError) else 1
    else:
        (folder / f"result-{rank}").write_text(json.dumps(result))
        sys.stdout.flush()
        status = 0
    log_stats()
    os._exit(status)  # Taking the group down in good order would wait for the other ranks.


if __name__ == "__main__":
    _serve()
