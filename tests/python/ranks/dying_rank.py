"""Three ranks that no launcher watches. Rank 1 is killed between two layers."""

import os
import signal

import numpy as np
import pytest
import torch.distributed as dist
from rank_support import fork_ranks

import splitfuse as sf
from splitfuse.distributed import CommunicationError, Grid, ParallelPlan, TorchCommunicator


def main():
    dist.barrier()
    communicator = TorchCommunicator(timeout=10)
    cache, rows = sf.KVCache(1, 16, 1, 8, "float32"), np.ones((1, 1, 8), np.float32)
    plan = ParallelPlan(communicator, Grid(3), sf.Batch([1], [1], [[0]]), cache, 1)
    with pytest.raises(CommunicationError, match=r"to rank \d was lost|rank \d did not answer"):
        plan.run(rows, rows, rows, cache)
        if communicator.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        plan.run(rows, rows, rows, cache)


if __name__ == "__main__":
    print(fork_ranks(3, main))
