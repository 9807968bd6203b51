"""The plug-in's file, its checks of the host, and the C++ tests on the real ggml."""

import pytest
from llama_programs import BIN, LLAMA_DIR, PLUGIN, our_lines, run

CPU_BACKEND = BIN / "libggml-cpu.so"


def test_only_the_entry_point_is_exported():
    symbols = run("nm", "--dynamic", "--defined-only", "--format=just-symbols", PLUGIN).stdout
    assert symbols.split() == ["ggml_backend_init"]


def test_it_brings_no_openmp_and_no_ggml():
    lines = run("readelf", "--dynamic", PLUGIN).stdout.splitlines()
    needed = " ".join(line for line in lines if "(NEEDED)" in line)
    assert "libc.so" in needed
    assert not any(name in needed for name in ("omp", "ggml", "splitfuse"))


def load_in_altered_host(change):
    result = run(LLAMA_DIR / "tests/altered_host", change, CPU_BACKEND, PLUGIN)
    return result.stdout.strip(), our_lines(result.stderr)


def test_it_hooks_a_known_ggml():
    assert load_in_altered_host("nothing") == (
        "registered, hooked",
        ["splitfuse: served 0 of 0 attention calls"],
    )


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("newer", "version 2.0.0"),
        ("older", "version 0.0.6000"),
        ("api", "backend API is version 4"),
        ("size", "tensors have another size"),
        ("type", "q8_0 has another number or size"),
        ("layout", "nodes have another layout"),
        ("meaning", "gives other results"),
    ],
)
def test_it_steps_aside_with_one_line(change, reason):
    state, (line,) = load_in_altered_host(change)
    assert state == "not registered, not hooked"
    assert line.startswith("splitfuse: leaving attention to ggml: ")
    assert reason in line


def test_graphs_on_the_real_ggml():
    run(LLAMA_DIR / "tests/plugin_tests", "--gtest_brief=1", CPU_BACKEND, PLUGIN)


def test_a_wrong_setting_is_named(monkeypatch):
    monkeypatch.setenv("SPLITFUSE_APPROXIMATE", "yes")
    state, (line,) = load_in_altered_host("nothing")
    assert state == "not registered, not hooked"
    assert "SPLITFUSE_APPROXIMATE is 'yes'" in line
