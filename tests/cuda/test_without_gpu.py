"""A build with CUDA, on a machine that shows it no GPU."""

import subprocess
import sys

import numpy as np
import pytest

import splitfuse as sf


def test_importing_it_loads_no_cuda():
    code = "import splitfuse; assert splitfuse.has_cuda(); print(open('/proc/self/maps').read())"
    assert "libcuda" not in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_the_gpu_is_refused_and_the_cpu_serves():
    cache, batch = sf.KVCache(1, 16, 1, 64, "float16"), sf.Batch([1], [1])
    for _ in range(2):
        with pytest.raises(ValueError, match="CUDA cannot start"):
            sf.Plan(batch, cache.geometry, 1, device="cuda:0")
    ones = np.ones((1, 1, 64), np.float16)
    cache.write(ones, ones, [0])
    assert np.array_equal(sf.attention(ones, cache, batch), ones)
