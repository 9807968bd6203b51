"""`install()` changes PyTorch for the rest of a process, so its tests get their own process."""

import shlex
import sys
from pathlib import Path
from subprocess import run

import pytest
import torch

from splitfuse import ascend


def test_importing_patches_nothing():
    assert "torch_npu" not in sys.modules
    assert not hasattr(torch, "npu")
    assert not hasattr(torch.version, "cann")
    assert not hasattr(torch.ops.npu, "npu_fused_infer_attention_score")


def test_a_real_torch_npu_is_not_hidden(tmp_path, monkeypatch):
    (tmp_path / "torch_npu.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match="will not replace the torch_npu"):
        ascend.install()
    assert not hasattr(torch, "npu")


def test_a_wrong_chip_patches_nothing():
    with pytest.raises(ValueError, match="chip is 'B7'"):
        ascend.install("B7")
    assert not hasattr(torch, "npu")


def test_code_written_for_an_npu():
    here = Path(__file__).parent
    paths = shlex.join(map(str, [here, here.parent]))
    options = [
        "-q",
        "-p",
        "splitfuse.ascend.pytest_plugin",
        "-o",
        f"pythonpath={paths}",
    ]
    files = sorted((here / "installed").glob("*.py"))
    result = run([sys.executable, "-m", "pytest", *options, *files], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
