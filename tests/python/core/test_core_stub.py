import runpy
from pathlib import Path

PYTHON = Path(__file__).parents[3] / "python"


def test_the_stub_is_current():
    generate = runpy.run_path(str(PYTHON / "bindings/generate_stub.py"))["generate"]
    assert (PYTHON / "splitfuse/_core.pyi").read_text() == generate(), "run `make stubs`"


def test_the_stub_has_no_cpp_types():
    assert "::" not in (PYTHON / "splitfuse/_core.pyi").read_text()
