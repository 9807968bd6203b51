"""The `splitfuse` command: one module per subcommand, joined in `app`.

A subcommand imports PyTorch and the like only when it runs, so that `--help` is instant. It reports
what the user can mend by raising one of `_USER_ERRORS`, whose message becomes one line on stderr.
"""

import signal
import sys

from splitfuse._extras import require
from splitfuse.cli.llama_plugin import llama_plugin

__all__ = ["main"]

_USER_ERRORS = (ImportError, MemoryError, OSError, ValueError)


def main() -> None:
    """Runs the command in `sys.argv`, and exits."""
    try:
        if sys.argv[1:] == ["llama-plugin"]:
            return llama_plugin()
        require("cli", "typer", "rich")
        from splitfuse.cli.app import app

        app(prog_name="splitfuse")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except _USER_ERRORS as error:
        sys.exit(f"splitfuse: {' '.join(str(error).split()) or type(error).__name__}")
