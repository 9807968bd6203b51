"""The list of subcommands."""

import typer

from splitfuse.cli.bench import bench
from splitfuse.cli.generate import generate
from splitfuse.cli.info import info
from splitfuse.cli.llama_plugin import llama_plugin

app = typer.Typer(
    help="Paged, fused attention for language models on CPUs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(generate)
app.command()(bench)
app.command()(info)
app.command()(llama_plugin)
