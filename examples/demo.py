"""SmolLM2 answers a question about this repository's licence, with stock attention and with ours.

Arguments are passed on to `splitfuse generate`: try `--kv-dtype int8`.
"""

import shlex
import sys
from pathlib import Path

from splitfuse.cli import main

DOCUMENT = Path(__file__).resolve().parents[1] / "LICENSE"
QUESTION = "What does this license allow me to do, and under which conditions?"

sys.argv[1:1] = ["generate", QUESTION, "--file", str(DOCUMENT), "-n", "96", "--compare"]
print("$ splitfuse", shlex.join(sys.argv[1:]), file=sys.stderr)
main()
