"""`splitfuse bench --device cuda`, on tiny shapes."""

import json

import pytest
from typer.testing import CliRunner

from splitfuse.cli.app import app

TINY = ["--device=cuda", "--q-heads=2", "--kv-heads=1", "--head-dim=64", "--rounds=1", "--rotate=1"]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    from splitfuse.bench import cuda

    monkeypatch.setattr(cuda, "_TURN_SECONDS", 0)
    monkeypatch.setattr(cuda, "_COPY_BYTES", 1 << 20)


@pytest.mark.parametrize("requests", ["2x1:1100", "40:40", "20:90"])
def test_each_contender_is_timed_and_checked(requests, tmp_path):
    file = tmp_path / "run.json"
    options = [f"--requests={requests}", "--peers=flash", f"--json={file}"]
    result = CliRunner().invoke(app, ["bench", *TINY, *options], catch_exceptions=False)
    [row] = json.loads(file.read_text())["rows"]
    assert set(row["timings"]) == {"splitfuse", "flash"}, row["skipped"]
    for timing in row["timings"].values():
        assert timing["seconds"][0] > 0 and 0 < timing["error"] < 2**-7
    assert "flashinfer" in result.output


@pytest.mark.parametrize(
    ("option", "message"),
    [("--threads=2", "--device cuda takes"), ("--peers=vllm", "vllm"), ("mla", "mla")],
)
def test_what_only_the_cpu_has_is_refused(option, message):
    with pytest.raises(ValueError, match=message):
        CliRunner().invoke(app, ["bench", "--device=cuda", option], catch_exceptions=False)
