"""Runs `vllm bench serve` against vLLM's own attention and against splitfuse, and prints a table.

Run it with the Python of an environment that has splitfuse and a CPU build of vLLM. Arguments that
it does not know go to `vllm serve`. The servers inherit the environment, and with it LD_PRELOAD and
VLLM_CPU_OMP_THREADS_BIND.
"""

import argparse
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import product
from pathlib import Path
from statistics import median

HOST = "127.0.0.1"
VLLM = str(Path(sys.executable).with_name("vllm"))
ON_LOOPBACK = {"VLLM_HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
ON_CPU = {"VLLM_TARGET_DEVICE": "cpu"}  # Not every build of vLLM finds that out by itself.
# Without a size for its cache, each of the two servers would take most of the machine's memory.
SERVER_DEFAULTS = ["--dtype=bfloat16", "--no-enable-prefix-caching", "--kv-cache-memory-bytes=4G"]
START_LIMIT_S = 900
SERVED_BY_SPLITFUSE = "serves attention"
# Heading, key in vLLM's results, and whether more is better.
FIGURES = [
    ("Output tokens per second", "output_throughput", True),
    ("Time to first token, median ms", "median_ttft_ms", False),
    ("Time per output token, median ms", "median_tpot_ms", False),
    ("Time between tokens, median ms", "median_itl_ms", False),
]


def is_healthy(port: int) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection(HOST, port, timeout=10)) as server:
        server.request("GET", "/health")
        return server.getresponse().status == http.client.OK
    return False


@contextmanager
def vllm_serve(arguments: list[str], variables: dict[str, str], log: Path) -> Iterator[str]:
    """Runs a server on loopback, and gives its URL."""
    with socket.create_server((HOST, 0)) as unused:
        port = unused.getsockname()[1]
    with log.open("w") as output:
        server = subprocess.Popen(
            [VLLM, "serve", *arguments, "--host", HOST, "--port", str(port)],
            env=ON_CPU | os.environ | variables | ON_LOOPBACK,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + START_LIMIT_S
        while not is_healthy(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"vllm serve did not start:\n{log.read_text()[-20_000:]}")
            time.sleep(0.5)
        yield f"http://{HOST}:{port}"
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(30)
        with suppress(ProcessLookupError):  # Any of its workers that are left.
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def bench(url: str, options: argparse.Namespace, prompt_len: int, result: Path) -> dict[str, float]:
    settings = {
        "base-url": url,
        "model": options.model,
        "dataset-name": "random",
        "random-input-len": prompt_len,
        "random-output-len": options.new_tokens,
        "num-prompts": options.requests,
        "num-warmups": int(prompt_len == min(options.prompt_lens)),
        "temperature": 0,
        "result-filename": result,
    }
    command = [VLLM, "bench", "serve", "--ignore-eos", "--save-result", "--disable-tqdm"]
    command += [f"--{name}={value}" for name, value in settings.items()]
    with result.with_suffix(".log").open("w") as log:
        subprocess.run(
            command, env=ON_CPU | os.environ | ON_LOOPBACK, stdout=log, stderr=log, check=True
        )
    figures = json.loads(result.read_text())
    if figures["completed"] != options.requests:
        raise RuntimeError(f"{figures['failed']} requests failed: see {result.with_suffix('.log')}")
    return figures


def measure(
    options: argparse.Namespace, server_arguments: list[str], folder: Path
) -> dict[int, dict[str, list[dict[str, float]]]]:
    """Each round's figures, by prompt length and backend.

    Both servers stay up and take turns, so that a change in the machine's load meets them alike.
    """
    arguments = [options.model, *SERVER_DEFAULTS, *server_arguments]
    with ExitStack() as servers:
        urls = {}
        for name, setting in (("stock", "0"), ("splitfuse", "force")):
            log = folder / f"{name}-server.log"
            urls[name] = servers.enter_context(
                vllm_serve(arguments, {"SPLITFUSE_VLLM": setting}, log)
            )
            if (SERVED_BY_SPLITFUSE in log.read_text()) != (name == "splitfuse"):
                raise RuntimeError(f"the server is not using the {name} backend: see {log}")
        results: dict[int, dict[str, list[dict[str, float]]]] = {}
        for length, number, name in product(
            sorted(options.prompt_lens), range(options.rounds), urls
        ):
            print(f"{name}: prompts of {length:,} tokens, round {number + 1}", file=sys.stderr)
            figures = bench(urls[name], options, length, folder / f"{name}-{length}-{number}.json")
            results.setdefault(length, {}).setdefault(name, []).append(figures)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt-lens", type=int, nargs="+", default=[32, 4000])
    parser.add_argument("--requests", type=int, default=16, help="all sent at once")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    options, server_arguments = parser.parse_known_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers end too.

    folder = Path(tempfile.mkdtemp(prefix="splitfuse-serve-"))
    print(f"Logs and vLLM's full results go to {folder}", file=sys.stderr)
    results = measure(options, server_arguments, folder)

    print("| Prompts | Figure | Stock | splitfuse | Gain (range) |\n|---|---|--:|--:|--:|")
    for length, rounds in results.items():
        for heading, key, more_is_better in FIGURES:
            stock, ours = ([figures[key] for figures in runs] for runs in rounds.values())
            gains = [b / a if more_is_better else a / b for a, b in zip(stock, ours, strict=True)]
            print(
                f"| {options.requests} of {length:,} tokens | {heading} | {median(stock):,.1f} "
                f"| {median(ours):,.1f} | {median(gains):.2f}x "
                f"({min(gains):.2f}-{max(gains):.2f}) |"
            )


if __name__ == "__main__":
    main()
