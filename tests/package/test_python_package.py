"""The wheel, the sdist and the repository each install into a new environment."""

import os
import sys
import zipfile

import pytest

UV = os.environ.get("UV", "uv")

CORE = """
import numpy as np, splitfuse as sf
values = np.arange(8, dtype="float32").reshape(8, 1, 1)
cache = sf.KVCache.wrap(0 * values, values, "NHD")
assert abs(sf.attention(values[:1], cache, sf.Batch([1], [8])).item() - 3.5) < 1e-4
assert "site-packages" in sf.__file__
"""
TORCH = """
import splitfuse.torch, torch
outs, lses = [torch.zeros(1, 1), torch.ones(1, 1)], [torch.zeros(1)] * 2
assert abs(torch.ops.splitfuse.merge(outs, lses)[0].item() - 0.5) < 1e-5
"""
TRANSFORMERS = """
import splitfuse.transformers, torch, transformers
config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2)
model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
with torch.no_grad():
    expected = model(torch.arange(9)[None]).logits
    model.set_attn_implementation("splitfuse")
    torch.testing.assert_close(model(torch.arange(9)[None]).logits, expected)
"""


@pytest.fixture(scope="module")
def dist(run, source, tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--python", sys.executable, "--out-dir", folder, source)
    return {"sdist": next(folder.glob("*.tar.gz")), "wheel": next(folder.glob("*.whl"))}


def assert_asks_for(extra, message):
    assert f"pip install 'splitfuse[{extra}]'" in message
    assert "\n" not in message.strip()


@pytest.mark.parametrize("origin", ["wheel", "sdist", "git"])
def test_pip_install_with_numpy_alone(run, source, dist, tmp_path, origin):
    python = tmp_path / "bin/python"
    run(sys.executable, "-m", "venv", tmp_path)
    run(python, "-m", "pip", "install", dist.get(origin, f"git+file://{source}"))

    packages = next(tmp_path.glob("lib/*/site-packages"))
    installed = {folder.name.partition("-")[0] for folder in packages.glob("*.dist-info")}
    assert installed - {"pip", "setuptools"} == {"numpy", "splitfuse"}
    run(python, "-c", CORE)
    plugin = run(tmp_path / "bin/splitfuse", "llama-plugin").strip()
    assert plugin == str(packages / "splitfuse/libggml-splitfuse.so")
    run(python, "-c", f"import ctypes; ctypes.CDLL({plugin!r}).ggml_backend_init")
    assert_asks_for("cli", run(tmp_path / "bin/splitfuse", "info", fails=True))
    for extra in ("torch", "transformers"):
        traceback = run(python, "-c", f"import splitfuse.{extra}", fails=True)
        assert_asks_for(extra, traceback.splitlines()[-1])

    # The wheel's code and metadata, so its extras are this origin's too.
    with zipfile.ZipFile(dist["wheel"]) as wheel:
        names = wheel.namelist()
        assert {"splitfuse/py.typed", "splitfuse/_core.pyi"} <= set(names)
        assert [name for name in names if not name.startswith("splitfuse")] == []
        for name in names:
            if not name.endswith(("/", ".so", "RECORD")):
                assert (packages / name).read_bytes() == wheel.read(name), name


@pytest.fixture
def install(run, dist, tmp_path):
    def install(extra):
        run(UV, "venv", "--python", sys.executable, tmp_path)
        run(UV, "pip", "install", "--python", tmp_path, f"{dist['wheel']}[{extra}]")
        return tmp_path / "bin"

    yield install
    run("rm", "-r", tmp_path)  # PyTorch takes gigabytes.


@pytest.mark.parametrize(
    ("extra", "program"),
    [("torch", TORCH), ("transformers", TRANSFORMERS)],
    ids=["torch", "transformers"],
)
def test_host_extras(run, install, extra, program):
    run(install(extra) / "python", "-c", program)


def test_cli_extra(run, install):
    command = install("cli") / "splitfuse"
    assert "Kernels" in run(command, "info")
    assert_asks_for("transformers", run(command, "generate", "Hello", fails=True))
    assert_asks_for("bench", run(command, "bench", fails=True))


def test_bench_extra(run, install, tmp_path):
    small = ("--requests", "1x1:64", "--peers", "sdpa", "--rounds", "1", "--rotate", "1")
    run(install("bench") / "splitfuse", "bench", *small, "--chart", tmp_path / "chart.svg")
    assert (tmp_path / "chart.svg").exists()
