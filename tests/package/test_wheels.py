"""The wheels that `make wheel` left in dist/, on Pythons that can reach no compiler."""

import json
import os
import platform
import re
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UV = os.environ.get("UV", "uv")
PYTHONS = os.environ.get("WHEEL_TEST_PYTHONS", platform.python_version()).split()
WHEELS = sorted(ROOT.glob("dist/*.whl"))
TOOL = (UV, "tool", "run", "--quiet", "--python", sys.executable)

EXAMPLES = re.findall(
    r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE
)
PRINT_OPENMP_RUNTIMES = """
import json, re
print(json.dumps(sorted(set(re.findall(r"/\\S*/lib[gi]?omp\\S*", open("/proc/self/maps").read())))))
"""
ASSERT_SERVED = "import splitfuse; assert set(splitfuse.stats()) - {'pytorch'}"
ASSERT_THREADS_ARE_SHARED = "torch.set_num_threads(1); assert splitfuse.num_threads() == 1"


def test_one_wheel_serves_every_python_from_3_12():
    tags = [wheel.name.split("-")[2:4] for wheel in WHEELS]
    assert tags == [["cp310", "cp310"], ["cp311", "cp311"], ["cp312", "abi3"]]


def test_the_last_wheel_keeps_to_the_stable_abi(run):
    assert "splitfuse/_core.abi3.so" in zipfile.ZipFile(WHEELS[-1]).namelist()
    run(*TOOL, "abi3audit", "--strict", WHEELS[-1])


@pytest.mark.parametrize("wheel", WHEELS, ids=lambda wheel: wheel.name)
def test_auditwheel_accepts_the_tag(run, wheel):
    report = " ".join(run(*TOOL, "auditwheel", "show", wheel).split())
    tag = re.search(r'consistent with the following platform tag: "(\w+)"', report)[1]
    assert tag.startswith("manylinux") and tag in wheel.name
    libraries = {name for name in zipfile.ZipFile(wheel).namelist() if ".so" in name}
    others = {name for name in libraries if not name.startswith("splitfuse/_core.")}
    assert others == {"splitfuse/lib/libgomp.so.1", "splitfuse/libggml-splitfuse.so"}


@pytest.fixture
def environment(run, tmp_path, request):
    """A new environment with the wheel that fits it. Its programs see no other folder in PATH."""

    class Environment:
        def install(self, name):
            only_ours = ("--no-index", "--no-deps", "--find-links", ROOT / "dist")
            for options in (only_ours, ()):
                run(UV, "pip", "install", "-p", tmp_path, "--only-binary", ":all:", *options, name)

        def run(self, *command):
            return run("env", f"PATH={tmp_path / 'bin'}", *command).strip()

        def openmp_runtimes_after(self, *code):
            printed = self.run("python", "-c", "\n".join([*code, PRINT_OPENMP_RUNTIMES]))
            paths = json.loads(printed.splitlines()[-1])
            return [path.partition("site-packages/")[2] or path for path in paths]

    run("env", f"PYENV_VERSION={request.param}", UV, "venv", "--python", request.param, tmp_path)
    yield Environment()
    run("rm", "-r", tmp_path)  # PyTorch takes gigabytes.


@pytest.mark.parametrize("environment", PYTHONS, indirect=True)
def test_without_pytorch(environment):
    environment.install("splitfuse")
    examples = [example for example in EXAMPLES if "import torch" not in example]
    runtimes = environment.openmp_runtimes_after(*examples, ASSERT_SERVED)
    assert runtimes == ["splitfuse/lib/libgomp.so.1"]
    plugin = environment.run("splitfuse", "llama-plugin")
    environment.run("python", "-c", f"import ctypes; ctypes.CDLL({plugin!r}).ggml_backend_init")


@pytest.mark.parametrize("environment", PYTHONS[-1:], indirect=True)
def test_with_pytorch(environment):
    environment.install("splitfuse[torch]")
    assert any("import torch" in example for example in EXAMPLES)
    for imports in ("import splitfuse, torch", "import torch, splitfuse"):
        code = (imports, *EXAMPLES, ASSERT_SERVED, ASSERT_THREADS_ARE_SHARED)
        assert environment.openmp_runtimes_after(*code) == ["torch/lib/libgomp.so.1"]
