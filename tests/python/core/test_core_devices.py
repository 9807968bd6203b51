"""Devices in the default build. tests/cuda has the rest."""

import pytest

import splitfuse as sf


def test_the_cpu_is_the_default():
    cache = sf.KVCache(1, 16, 1, 64, "float16")
    assert cache.device == sf.Plan(sf.Batch([1], [1]), cache, 1, device="cpu").device == "cpu"


@pytest.mark.skipif(sf.has_cuda(), reason="this build has CUDA")
@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
def test_a_gpu_is_refused_with_the_remedy(device):
    with pytest.raises(TypeError, match="SPLITFUSE_WITH_CUDA=ON"):
        sf.KVCache(1, 16, 1, 64, "float16", device=device)


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "cuda:256", "cuda:0 "])
def test_other_names_are_refused(device):
    with pytest.raises(ValueError, match="device is"):
        sf.KVCache(1, 16, 1, 64, "float16", device=device)
