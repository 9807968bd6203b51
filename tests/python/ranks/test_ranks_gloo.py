import numpy as np
import pytest
from rank_support import HERE, python, torchrun

import splitfuse as sf
from oracle import assert_close, attend

pytest.importorskip("torch")
from splitfuse.distributed import Communicator, Grid, ParallelPlan, TorchCommunicator


def test_grids_options_and_mistakes_under_torchrun():
    output = torchrun(8, "--start-method=fork", "--run-path", HERE / "attention_on_ranks.py")
    assert {f"rank {rank} passed" for rank in range(8)} <= set(output.splitlines())


def test_a_communicator_shares_nothing_with_the_groups_other_users():
    output = torchrun(2, "--start-method=fork", "--run-path", HERE / "sharing_a_group.py")
    assert output.splitlines().count("passed") == 2


def test_a_killed_rank_ends_the_others_with_an_error():
    assert python(HERE / "dying_rank.py") == "[0, -9, 0]\n"


def test_one_rank_needs_no_process_group(rng):
    q, k, v = rng.standard_normal((3, 40, 2, 32), np.float32)
    communicator, cache = Communicator(), sf.KVCache(3, 16, 2, 32, "float32")
    plan = ParallelPlan(communicator, Grid(), sf.Batch([40], [40], [[2, 0, 1]]), cache, 2)
    assert_close(plan.run(q, k, v, cache), attend(q, k, v)[0])
    assert plan.row_tokens.tolist() == plan.restore_order.tolist() == list(range(40))
    assert communicator.bytes_sent == 0


def test_the_grid_gives_each_rank_its_heads_and_shard():
    grid = Grid(2, 2, tp=8, interleave=16)
    assert (grid.num_ranks, grid.shard(13)) == (16, sf.Shard(3, 4, 16))
    assert (grid.q_heads(13, 16), grid.group_q_heads(13, 16)) == (range(10, 12), range(8, 12))
    assert grid.kv_heads(13, 2) == range(1, 2)
    assert Grid(1, 2) == Grid(1, 2, tp=2)
    with pytest.raises(ValueError, match=r"tp \(3\) must be a multiple of dcp \(2\)"):
        Grid(1, 2, tp=3)


def test_a_torch_communicator_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        TorchCommunicator()
