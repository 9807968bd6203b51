"""Times llama.cpp deep in a context, with its own attention and with the splitfuse plug-in."""

import argparse
import json
import os
import re
import subprocess
import sys


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", help="the program llama-bench")
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("plugin", help="what `splitfuse llama-plugin` prints")
    parser.add_argument("--depth", type=int, default=8192, help="tokens already in the context")
    parser.add_argument("--threads", type=int, help="by default, llama-bench's choice")
    return parser.parse_args()


def measure(arguments, options, plugin=None):
    """Tokens a second, for a prompt and for generation."""
    environment = {name: value for name, value in os.environ.items() if name != "GGML_BACKEND_PATH"}
    if plugin:
        environment |= {"GGML_BACKEND_PATH": plugin, "SPLITFUSE_LOG": "1"}
    command = [arguments.llama_bench, "-m", arguments.model, "-d", str(arguments.depth)]
    command += ["-p", "512", "-n", "64", "-r", "2", "-o", "json", *options]
    if arguments.threads:
        command += ["-t", str(arguments.threads)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"llama-bench failed:\n{result.stderr}")
    if plugin and not re.search(r"splitfuse: served ([1-9]\d*) of \1 ", result.stderr):
        sys.exit(f"The plug-in did not serve every attention call:\n{result.stderr}")
    return [test["avg_ts"] for test in json.loads(result.stdout)]


def main():
    arguments = parse_arguments()
    print(f"Tokens a second, after {arguments.depth:,} tokens of context. This takes minutes.\n")
    print(f"{'':28}{'prompt':>8}{'generation':>12}", flush=True)

    def report(name, *options, plugin=None):
        prompt, generation = measure(arguments, options, plugin)
        print(f"{name:28}{prompt:8.1f}{generation:12.1f}", flush=True)
        return prompt, generation

    stock = [report(f"llama.cpp, -fa {setting}", "-fa", setting) for setting in ("0", "1")]
    ours = report("llama.cpp with splitfuse", "-fa", "1", plugin=arguments.plugin)
    prompt, generation = (speed / max(peers) for speed, *peers in zip(ours, *stock, strict=True))
    print(f"{'over the faster of the two':28}{prompt:7.1f}x{generation:11.1f}x")


if __name__ == "__main__":
    main()
