"""SmolLM2 in unmodified llama.cpp programs, of two releases."""

import json
import re
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from llama_programs import (
    BIN,
    CONDA_BIN,
    LLAMA_DIR,
    MODEL,
    THREADS,
    assert_all_served,
    environment,
    run,
)

pytestmark = pytest.mark.extended

TEXT = LLAMA_DIR / "source/docs/build.md"
# Where the CPU backend is linked in, programs load other backends only to parse this option.
LOAD_BACKENDS = ("-ot", "nothing=CPU")
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def perplexity(folder, *options, plugin):
    command = (folder / "llama-perplexity", "-m", MODEL, "-f", TEXT, "-t", THREADS, "-fa", "on")
    result = run(*command, *options, plugin=plugin)
    if plugin:
        assert_all_served(result.stderr)
    return float(re.search(r"PPL = ([\d.]+)", result.stdout + result.stderr)[1])


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
@pytest.mark.parametrize(
    ("folder", "options"),
    [
        (BIN, ("-c", "2048", "--chunks", "3")),
        (CONDA_BIN, ("-c", "1024", "--chunks", "2", *LOAD_BACKENDS)),
    ],
    ids=["built", "conda-forge"],
)
def test_perplexity_is_within_half_a_percent_of_stock(folder, options, cache):
    options = (*options, "-ctk", cache, "-ctv", cache)
    stock, ours = (perplexity(folder, *options, plugin=on) for on in (False, True))
    print(f"perplexity {stock} with stock attention, {ours} with splitfuse")
    assert ours == pytest.approx(stock, rel=0.005)


def test_the_approximation_keeps_the_perplexity(monkeypatch):
    options = ("-c", "2048", "--chunks", "2")
    exact = perplexity(BIN, *options, plugin=True)
    monkeypatch.setenv("SPLITFUSE_APPROXIMATE", "1")
    rounded = perplexity(BIN, *options, plugin=True)
    print(f"perplexity {exact} with exact attention, {rounded} with int8 products")
    assert rounded == pytest.approx(exact, rel=0.005)
    assert rounded != exact or "avx512_vnni" not in Path("/proc/cpuinfo").read_text()


@contextmanager
def serving(folder, options, log):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = (folder / "llama-server", "-m", MODEL, "-t", THREADS, "-c", "8192", *options)
    command += ("--host", "127.0.0.1", "--port", str(port))
    with log.open("w") as file:
        server = subprocess.Popen(command, env=environment(True), stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 120
        while not is_ready(port):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield port
    finally:
        server.terminate()
        server.wait(60)


def is_ready(port):
    try:
        with DIRECT.open(f"http://127.0.0.1:{port}/health", timeout=5):
            return True
    except OSError:
        return False


def complete(port, prompt):
    body = {"prompt": prompt, "n_predict": 24, "temperature": 0, "ignore_eos": True}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()
    )
    with DIRECT.open(request, timeout=600) as response:
        return json.load(response)


def prompt_about(password, num_fillers):
    """Only a client's own keys hold its answer."""
    filler = "The grass is green. The sky is blue. The sun is yellow. " * num_fillers
    return f'The password is "{password}". Remember it. {filler}The password is "'


@pytest.mark.parametrize(
    ("folder", "options"),
    [
        (BIN, ()),
        (BIN, ("-ctk", "q8_0", "-ctv", "q8_0")),
        (BIN, ("-np", "4", "--no-kv-unified")),
        (CONDA_BIN, LOAD_BACKENDS),
    ],
    ids=["unified", "unified-q8_0", "streams", "conda-forge"],
)
def test_the_server_answers_four_clients_at_once(folder, options, tmp_path):
    rounds = (["marble", "tiger", "violin", "harbor"], ["pepper", "castle", "rocket", "walnut"])
    with serving(folder, options, tmp_path / "log") as port, ThreadPoolExecutor(4) as clients:
        for passwords in rounds:  # The second reuses the cells of the first.
            prompts = map(prompt_about, passwords, (3, 20, 9, 14))
            replies = list(clients.map(lambda prompt: complete(port, prompt), prompts))
            assert [reply["content"].split('"')[0].strip(".") for reply in replies] == passwords
            assert len({reply["id_slot"] for reply in replies}) == 4
    assert_all_served((tmp_path / "log").read_text())
