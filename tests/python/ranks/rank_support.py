"""Starts real processes for the tests of several ranks, on loopback."""

import multiprocessing
import os
import socket
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

HERE = Path(__file__).parent
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 600


def environment():
    paths = filter(None, [str(HERE), str(HERE.parent), os.environ.get("PYTHONPATH")])
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }


def python(*arguments):
    """Returns the standard output of a new interpreter, which must succeed."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, env=environment(), capture_output=True, text=True, timeout=PATIENCE
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def torchrun(count, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [f"--nproc-per-node={count}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return python("-m", "torch.distributed.run", *options, *arguments)


def fork_ranks(count, function):
    """Calls `function` on each rank of a new world, and returns their exit codes.

    For a new interpreter: the ranks share its imports, which take longer than their work.
    """
    import torch.distributed as dist

    def run_rank(rank, store):
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=count)
        function()

    with TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=run_rank, args=(rank, store)) for rank in range(count)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    return [rank.exitcode for rank in ranks]


def communicators(*sizes):
    """Inside a rank: for each size a communicator of the first ranks, or None on the others."""
    import torch.distributed as dist

    from splitfuse.distributed import TorchCommunicator

    groups = {size: dist.new_group(range(size)) for size in sizes}
    return {
        size: TorchCommunicator(group, timeout=PATIENCE) if dist.get_rank() < size else None
        for size, group in groups.items()
    }
