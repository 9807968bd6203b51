"""Runs llama.cpp's programs, from the folders that mk/llama.mk fills."""

import os
import re
import subprocess
from pathlib import Path

LLAMA_DIR = Path(os.environ["LLAMA_DIR"])
PLUGIN = Path(os.environ["LLAMA_PLUGIN"])
BIN = LLAMA_DIR / "build/bin"
CONDA_BIN = LLAMA_DIR / "conda/bin"
MODEL = LLAMA_DIR / "SmolLM2-135M-Instruct-q8_0.gguf"
THREADS = os.environ.get("LLAMA_THREADS", "2")


def environment(plugin):
    stock = {name: value for name, value in os.environ.items() if name != "GGML_BACKEND_PATH"}
    return stock | {"SPLITFUSE_LOG": "1"} | ({"GGML_BACKEND_PATH": str(PLUGIN)} if plugin else {})


def run(*command, plugin=True):
    result = subprocess.run(
        command, env=environment(plugin), capture_output=True, text=True, errors="replace"
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result


def our_lines(log):
    return re.findall(r"(?<![\w/-])splitfuse: .*", log)


def served_calls(log):
    """N and M. A program also succeeds if the plug-in declines every call, or never loads."""
    (line,) = our_lines(log)
    counts = re.fullmatch(r"splitfuse: served (\d+) of (\d+) attention calls", line)
    assert counts, line
    return int(counts[1]), int(counts[2])


def assert_all_served(log):
    served, calls = served_calls(log)
    assert served == calls > 0
