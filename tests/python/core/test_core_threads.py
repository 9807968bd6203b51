import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from core_support import FRAMEWORKS, Case

import splitfuse as sf


def test_threads_with_their_own_steps():
    def serve(seed):
        case = Case(np.random.default_rng(seed), framework=FRAMEWORKS[seed % 2])
        for _ in range(20):
            case.cache.write(case.k, case.v, case.slots)
            out = sf.attention(case.q, case.cache, case.batch)
        case.check(out)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(8)))


def test_threads_that_share_a_plan_take_turns(rng):
    case = Case(rng, q_lens=(40, 1), kv_lens=(300, 3000), page_size=16)
    plan = sf.Plan(case.batch, case.cache, case.num_q_heads)
    scales = [0.1, 0.2, 0.3, 0.4]
    alone = {scale: plan.run(case.q, case.cache, scale=scale) for scale in scales}

    def serve(scale):
        for _ in range(20):
            plan.update(case.batch)
            np.testing.assert_array_equal(plan.run(case.q, case.cache, scale=scale), alone[scale])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, scales))


def test_a_run_releases_the_gil(rng):
    case = Case(rng, q_lens=(512,), kv_lens=(512,))
    out = np.empty((512, 4, 16), "float32")  # Allocating it might release the GIL too.
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Now this thread only loses the GIL by giving it up.
    try:
        other.start()
        go.set()
        for _ in range(10_000):
            sf.attention(case.q, case.cache, case.batch, out=out)
            if ran:
                break
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_thread_count_follows_pytorch_unless_it_is_set():
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        assert sf.num_threads() == 3
        sf.set_num_threads(5)
        assert (sf.num_threads(), torch.get_num_threads()) == (5, 3)
    finally:
        sf.set_num_threads(0)
        torch.set_num_threads(before)


IMPORTS = """
import sys
import {first}
assert {first} is sys.modules.get("torch", {first}), "splitfuse imported torch"
import splitfuse, torch

runtimes = {{line.split()[-1] for line in open("/proc/self/maps") if "/libgomp" in line}}
assert len(runtimes) == 1, runtimes
torch.set_num_threads(3)
assert splitfuse.num_threads() == 3
ones = torch.ones(300, 1, 8)
cache = splitfuse.KVCache.wrap(ones, ones, "NHD")
assert torch.allclose(splitfuse.attention(ones, cache, splitfuse.Batch([300], [300])), ones)
"""


@pytest.mark.parametrize("first", ["splitfuse", "torch"])
def test_one_openmp_runtime_in_either_import_order(first):
    subprocess.run([sys.executable, "-c", IMPORTS.format(first=first)], check=True)
