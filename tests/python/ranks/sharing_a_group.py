"""Two ranks whose group has other users beside a communicator."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

import splitfuse as sf
from splitfuse.distributed import CommunicationError, Grid, ParallelPlan, TorchCommunicator


def plan_on(communicator):
    cache = sf.KVCache(4, 16, 1, 8, "float32")
    return ParallelPlan(communicator, Grid(2), sf.Batch([64], [64], [[0, 1, 2, 3]]), cache, 1)


def threads_in_opposite_orders_get_their_own_rows():
    communicators = [TorchCommunicator(timeout=60) for _ in range(2)]

    def gather(number):
        time.sleep(0.3 * (number != dist.get_rank()))
        plan = plan_on(communicators[number])
        time.sleep(0.3 * (number != dist.get_rank()))
        return np.unique(plan.gather(np.full((plan.num_rows, 1), number, np.float32))).tolist()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(gather, range(2))) == [[0], [1]]


def the_group_outlives_a_timeout(has_connected):
    communicator = TorchCommunicator(timeout=60)
    if has_connected:
        plan_on(communicator)
    if dist.get_rank() == 0:
        communicator.timeout = 0.2
        with pytest.raises(CommunicationError, match="rank 1 did not answer"):
            plan_on(communicator)
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == 2
    assert plan_on(TorchCommunicator(timeout=60)).num_rows == 32


if __name__ == "__main__":
    dist.init_process_group("gloo")
    threads_in_opposite_orders_get_their_own_rows()
    the_group_outlives_a_timeout(has_connected=False)
    the_group_outlives_a_timeout(has_connected=True)
    dist.barrier()
    print("passed\n", end="", flush=True)
    dist.destroy_process_group()
