"""`python -m splitfuse` is the `splitfuse` command."""

from splitfuse.cli import main

main()
