"""These tests run on a GPU, or on an extension that was linked to the emulator."""

import ctypes

import stand_in
import torch

import splitfuse as sf

assert sf.has_cuda(), "these tests need a build with CUDA: see docs/cuda.md"
_extension = ctypes.CDLL(sf._core.__file__)
if hasattr(_extension, "splitfuse_test_run_at_once"):
    stand_in.install(_extension)
else:
    assert torch.cuda.is_available(), "these tests need a GPU that PyTorch can use"
