"""Forks, exits, thread counts and the exit log, each in an interpreter of its own."""

import os
import re
import subprocess
import sys

import pytest

STEP = """
import os, sys, threading, time
import numpy as np
import splitfuse as sf

rows = np.random.default_rng(0).standard_normal((1024, 2, 64), np.float32)
cache, batch = sf.KVCache.wrap(rows, rows, "NHD"), sf.Batch([1024], [1024])

def attend():
    return sf.attention(rows, cache, batch)
"""


def python(program, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")}
    result = subprocess.run(
        [sys.executable, "-c", STEP + program],
        env=inherited | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return result


FORK = """
import signal
def in_child(check):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if check() else 1)
    assert os.waitpid(child, 0)[1] == 0
"""


def test_a_forked_child_and_its_parent_attend_on_threads():
    python(
        FORK
        + """
sf.set_num_threads(2)
expected = attend()
in_child(lambda: sf.stats() == {} and np.array_equal(attend(), expected))
assert np.array_equal(attend(), expected)
"""
    )


def test_a_child_attends_after_only_pytorch_used_the_threads():
    python(
        FORK
        + """
import torch
torch.set_num_threads(2)
torch.ones(1 << 22).sin()
in_child(lambda: np.isfinite(attend()).all())
"""
    )


def test_a_plan_that_was_running_during_a_fork_is_refused_in_the_child():
    python(
        FORK
        + """
rows = np.ones((16384, 1, 64), np.float32)
cache, out = sf.KVCache.wrap(rows, rows, "NHD"), np.zeros_like(rows)
plan = sf.Plan(sf.Batch([16384], [16384]), cache, 1)
sf.set_num_threads(1)
threading.Thread(target=lambda: plan.run(rows, cache, out=out)).start()
while not out[-1].any() and not out[-600].any():
    pass

def is_refused():
    try:
        plan.run(rows, cache)
    except ValueError as error:
        return "forked" in str(error)
    return out.all()  # The other thread had finished.

in_child(is_refused)
"""
    )


# The queries stay NumPy's: PyTorch itself may abort if a thread frees a tensor at the exit.
TORCH_CACHE = "import torch; cache = sf.KVCache.wrap(*[torch.from_numpy(rows)] * 2, 'NHD')"


@pytest.mark.parametrize("setup", ["", TORCH_CACHE], ids=["numpy", "torch"])
def test_the_interpreter_ends_while_daemon_threads_attend(setup):
    python(
        f"""
{setup}
def serve():
    while True:
        attend()

class SlowToGo:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)

lingering = SlowToGo()
for _ in range(2):
    threading.Thread(target=serve, daemon=True).start()
time.sleep(0.2)
"""
    )


def test_a_narrow_step_starts_only_the_threads_that_it_needs():
    python(
        """
sf.set_num_threads(64)
before = len(os.listdir("/proc/self/task"))
cache, batch = sf.KVCache.wrap(rows[:, :1], rows[:, :1], "NHD"), sf.Batch([1], [1024])
plan = sf.Plan(batch, cache, 8)
plan.run(np.ones((1, 8, 64), np.float32), cache)
assert len(plan.work_costs()) == 2
assert len(os.listdir("/proc/self/task")) == before + 1
""",
        OPENBLAS_NUM_THREADS="1",
    )


def test_a_narrow_step_leaves_pytorchs_threads_alive():
    python(
        """
import torch
torch.set_num_threads(16)
torch.ones(1 << 22).sin()
before = set(os.listdir("/proc/self/task"))
cache, batch = sf.KVCache.wrap(rows[:, :1], rows[:, :1], "NHD"), sf.Batch([1], [1024])
sf.attention(np.ones((1, 8, 64), np.float32), cache, batch)
torch.ones(1 << 22).sin()
assert set(os.listdir("/proc/self/task")) == before
"""
    )


def test_the_log_sums_up_each_process_at_its_exit():
    program = """
import multiprocessing
attend()
child = multiprocessing.get_context("fork").Process(target=lambda: [attend(), attend()])
child.start()
child.join()
"""
    log = python(program, SPLITFUSE_LOG="1").stderr
    assert re.findall(r"splitfuse: matrix kernel: (\d+) calls, (\d+) tokens", log) == [
        ("2", "2048"),
        ("1", "1024"),
    ]
    assert "splitfuse" not in python(program, SPLITFUSE_LOG="0").stderr


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
@pytest.mark.parametrize("binding", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads"}])
def test_bound_ranks_get_their_own_cpus(binding, tmp_path):
    (tmp_path / "where.py").write_text("import os\ndef cpus(): return [*os.sched_getaffinity(0)]")
    python(
        f"""
sys.path.append({str(tmp_path)!r})
import where
from splitfuse import _ranks
first, second = _ranks.launch(where.cpus, {{}}, 2, 60)
assert set(first).isdisjoint(second), (first, second)
""",
        **binding,
    )
