"""The includes follow the table in docs/extending.md, and no imports form a circle."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python/splitfuse"


def allowed_folders():
    """From the table's rows: | `folder/` | its job | the folders that it may use |"""
    table = (ROOT / "docs/extending.md").read_text()
    rows = re.findall(r"^\| `src/([\w/]+)/` \|[^|]*\|([^|]*)\|$", table, re.MULTILINE)
    allowed = {}
    for folder, uses in rows:
        named = set(allowed) if "all above" in uses else set(re.findall(r"`([\w/.]+)`", uses))
        allowed[folder] = named
    return allowed


def violations(folder, text, allowed):
    for include in re.findall(r'^#include "(\w+/.+)"', text, re.MULTILINE):
        home = str(Path(include).parent).removesuffix("/targets")
        if not {home, include} & {"splitfuse", folder, *allowed[folder]}:
            yield include


def test_includes_follow_the_table():
    allowed, found = allowed_folders(), {}
    for file in ROOT.glob("src/**/*.*pp"):
        folder = str(file.parent.relative_to(ROOT / "src")).removesuffix("/targets")
        if wrong := list(violations(folder, file.read_text(), allowed)):
            found[str(file.relative_to(ROOT))] = wrong
    assert found == {}
    assert list(violations("core", '#include "plan/schedule.hpp"', allowed))
    assert list(violations("plan", '#include "cpu/routines.hpp"', allowed))


def test_the_llama_plugin_uses_only_the_c_api():
    files = list(ROOT.glob("integrations/ggml/*.*pp"))
    text = "".join(file.read_text() for file in files)
    includes = set(re.findall(r'^#include (?:"|<(?=splitfuse|ggml))(.+).$', text, re.MULTILINE))
    assert includes - {file.name for file in files} == {"splitfuse.h"}


def test_the_table_points_only_up():
    above = set()
    for folder, uses in allowed_folders().items():
        assert {str(Path(use).parent) if "." in use else use for use in uses} <= above
        above.add(folder)


def test_only_the_targets_know_which_target_they_are():
    for file in ROOT.glob("src/cpu/**/*.*pp"):
        if "simd" not in file.parts:
            assert not re.search(r"^#if|kLanes *[<>]=? *16", file.read_text(), re.MULTILINE), file


def name_of(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def imports_of(file, modules):
    package = ".".join(file.relative_to(PACKAGE.parent).parent.parts)
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in modules)
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else ""
            source = ".".join(filter(None, [base, node.module]))
            for alias in node.names:
                member = f"{source}.{alias.name}"
                if member in modules or source in modules:
                    yield member if member in modules else source


@pytest.mark.parametrize("depth", [2, 3], ids=["folders", "modules"])
def test_python_imports_form_no_circle(depth):
    files = {name_of(file): file for file in PACKAGE.rglob("*.py*") if file.suffix != ".pyc"}
    uses = defaultdict(set)
    for name, file in files.items():
        user = ".".join(name.split(".")[:depth])
        if file.suffix == ".py":
            uses[user] |= {".".join(u.split(".")[:depth]) for u in imports_of(file, files)} - {user}
    assert uses["splitfuse.cli"]
    graphlib.TopologicalSorter(uses).prepare()
