"""`splitfuse bench`: its options. The work is in `splitfuse.bench`."""

import functools
import sys
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from splitfuse._extras import require
from splitfuse.bench.approximation_report import APPROXIMATIONS_WORKLOAD, ApproximationReport
from splitfuse.bench.format_report import FORMATS_WORKLOAD, FormatReport, parse_pairs
from splitfuse.bench.results import Report
from splitfuse.bench.workloads import MODEL
from splitfuse.cli.bench_choice import (
    RESHAPED_BY_DEFAULT,
    Sweep,
    choose,
    print_all_workloads,
    print_workloads,
)
from splitfuse.cli.bench_output import CacheReport, check_outputs, show, show_caches, show_parts
from splitfuse.cli.generate import DEFAULT_MODEL, CacheType, WeightType
from splitfuse.cli.interrupts import exit_at_once_on_interrupt
from splitfuse.cli.outputs import require_writable

if TYPE_CHECKING:
    from splitfuse.bench.session import Agenda

_SHAPE, _METHOD, _OUTPUT = "Shape", "Method", "Output"
_REPORTED_BY_DEFAULT = (*RESHAPED_BY_DEFAULT, "mla", "int8/plain", "prefill-int8/2048", "tiny")
_LOAD_TAKES_NO_MORE = "--load shows a saved run, and takes only the output options"
_CACHE_REPORTS: dict[str, type[CacheReport]] = {
    FORMATS_WORKLOAD: FormatReport,
    APPROXIMATIONS_WORKLOAD: ApproximationReport,
}


class Layout(Enum):
    HND = "HND"
    NHD = "NHD"


class Device(Enum):
    CPU = "cpu"
    CUDA = "cuda"


def _size(text: str) -> Any:
    return Option(min=1, help=text, rich_help_panel=_SHAPE)


def bench(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[WORKLOAD]...",
            help="Such as decode or prefill/2048. By default, all that load no model.",
        ),
    ] = None,
    *,
    list_workloads: Annotated[
        bool, Option("--list", help="Show the workloads and their targets, and run nothing.")
    ] = False,
    sweep: Annotated[list[Sweep] | None, Option(help="Run a sweep; may be repeated.")] = None,
    device: Annotated[
        Device, Option(help="With cuda, the peers are cudnn, flash and flex.")
    ] = Device.CPU,
    ranks: Annotated[
        int | None,
        Option(min=2, max=256, help="Time this many ranks of one thread against one rank."),
    ] = None,
    requests: Annotated[
        str | None,
        Option(
            help="Your own batch, as COUNTxNEW_TOKENS:KEYS, such as 512:4096,31x1:2000.",
            rich_help_panel=_SHAPE,
        ),
    ] = None,
    model: Annotated[
        str | None,
        Option("--model", "-m", help="Take the heads from this model.", rich_help_panel=_SHAPE),
    ] = None,
    q_heads: Annotated[int | None, _size("Query heads.")] = None,
    kv_heads: Annotated[int | None, _size("Key and value heads.")] = None,
    head_dim: Annotated[int | None, _size("The size of a key.")] = None,
    value_dim: Annotated[int | None, _size("The size of a value.")] = None,
    page_size: Annotated[int | None, _size("Tokens to a page.")] = None,
    window: Annotated[int | None, _size("Keys that a query sees.")] = None,
    dtype: Annotated[
        WeightType | None, Option(help="The type of the query.", rich_help_panel=_SHAPE)
    ] = None,
    kv_dtype: Annotated[
        CacheType | None,
        Option(metavar="TYPE", help="The format of the cache.", rich_help_panel=_SHAPE),
    ] = None,
    layout: Annotated[
        Layout | None, Option(help="Heads first or tokens first.", rich_help_panel=_SHAPE)
    ] = None,
    formats: Annotated[
        str | None,
        Option(
            help="For formats: those to compare, as KEYS[/VALUES], such as int8,int8/int4.",
            show_default="all",
            rich_help_panel=_SHAPE,
        ),
    ] = None,
    tokens: Annotated[
        int | None, _size("For formats and approximations: the length of the text.")
    ] = None,
    peers: Annotated[
        str,
        Option(
            help="all, none, or some of sdpa,zentorch,vllm,sglang,onnxruntime.",
            rich_help_panel=_METHOD,
        ),
    ] = "all",
    rounds: Annotated[
        int | None,
        Option(min=1, help="Rounds for all.", show_default="3 to 15", rich_help_panel=_METHOD),
    ] = None,
    threads: Annotated[
        int | None,
        Option(min=1, help="Threads for all.", show_default="all cores", rich_help_panel=_METHOD),
    ] = None,
    rotate: Annotated[
        int, Option(min=1, help="MiB of caches that decode goes through.", rich_help_panel=_METHOD)
    ] = 256,
    seed: Annotated[
        int, Option(help="Picks the sample of the cliff sweep.", rich_help_panel=_METHOD)
    ] = 0,
    json: Annotated[
        Path | None, Option(help="Save every measurement here.", rich_help_panel=_OUTPUT)
    ] = None,
    chart: Annotated[
        Path | None, Option(help="Draw a chart: .svg, .png or .pdf.", rich_help_panel=_OUTPUT)
    ] = None,
    markdown: Annotated[
        bool, Option("--markdown", help="Print the tables as Markdown.", rich_help_panel=_OUTPUT)
    ] = False,
    details: Annotated[
        bool, Option("--details", help="Add shapes, rounds and forms.", rich_help_panel=_OUTPUT)
    ] = False,
    load: Annotated[
        Path | None, Option(help="Show a saved run, and measure nothing.", rich_help_panel=_OUTPUT)
    ] = None,
    report: Annotated[
        Path | None,
        Option(
            help="Check and time every instruction set of this CPU, into one Markdown file.",
            rich_help_panel=_OUTPUT,
        ),
    ] = None,
) -> None:
    """Time splitfuse beside other CPU kernels and the machine's own limit."""
    given = {
        "q_heads": q_heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "value_dim": value_dim,
        "page_size": page_size,
        "window": window,
        "dtype": dtype and dtype.value,
        "kv_dtype": kv_dtype and kv_dtype.value,
        "layout": layout and layout.value,
    }
    shape = {name: value for name, value in given.items() if value is not None}
    check_outputs(json, chart)
    if device is Device.CUDA:
        cpu_only = (
            list_workloads,
            sweep,
            ranks,
            model,
            formats,
            tokens,
            threads,
            seed,
            chart,
            load,
        )
        if any(cpu_only) or details or report:
            raise ValueError(
                "--device cuda takes only workloads, shapes, --peers, --rounds, --rotate, --json "
                "and --markdown"
            )
        method = (peers, rounds, rotate << 20)
        _bench_cuda(names or [], requests, shape, method, json, markdown=markdown)
        return
    kind = next((name for name in names or [] if name in _CACHE_REPORTS), None)
    if report:
        require_writable("--report", report)
        if any((kind, MODEL in (names or []), ranks, list_workloads, json, chart, load, details)):
            raise ValueError("--report takes only workloads that load no model, shapes and methods")
        if not (names or sweep or requests):
            names = list(_REPORTED_BY_DEFAULT)
    if formats is not None and kind != FORMATS_WORKLOAD:
        raise ValueError("--formats applies only to `bench formats`")
    if kind:
        extras = (len(names or []) > 1, sweep, ranks, requests, shape, list_workloads, details)
        if any(extras) or peers != "all":
            own = "--formats, " if kind == FORMATS_WORKLOAD else ""
            raise ValueError(
                f"{kind} runs alone, and takes only --model, {own}--tokens, --rounds, "
                "--threads, --json, --chart, --markdown and --load"
            )
        present = functools.partial(show_caches, json=json, chart=chart, markdown=markdown)
        if not load:
            _bench_caches(kind, model or DEFAULT_MODEL, formats, (tokens, rounds, threads), present)
        elif any((model, formats, tokens, rounds, threads)):
            raise ValueError(_LOAD_TAKES_NO_MORE)
        else:
            present(_CACHE_REPORTS[kind].load(load))
        return
    if tokens:
        raise ValueError("--tokens applies only to `bench formats` and `bench approximations`")
    if ranks:
        others = (names, sweep, requests, model, threads, list_workloads, chart, load, details)
        if any(others) or shape.keys() - {"q_heads", "kv_heads"} or peers != "all":
            raise ValueError(
                "--ranks takes only --q-heads, --kv-heads, --rounds, --json, --markdown"
            )
        _bench_ranks(ranks, shape | ({"rounds": rounds} if rounds else {}), json, markdown=markdown)
        return
    if load:
        if any((names, sweep, requests, model, shape, rounds, threads, list_workloads)) or (
            peers != "all"
        ):
            raise ValueError(_LOAD_TAKES_NO_MORE)
        show(Report.load(load), json, chart, markdown=markdown, details=details)
        return

    names = names or []
    chosen = choose(names, sweep or [], requests, model, shape, seed)
    if list_workloads:
        if names or sweep or requests or model or shape:
            print_workloads(chosen, (model or DEFAULT_MODEL) if MODEL in names else None)
        else:
            print_all_workloads()
        return
    if chart and (peers == "none" or not any(each.with_peers for each in chosen)):
        raise ValueError("--chart compares with peers, but none would run")

    with exit_at_once_on_interrupt():
        loads_model = MODEL in names or any(each.case.model for each in chosen)
        require("bench", "torch", *(["transformers"] if loads_model else []))
        from splitfuse.bench.session import Agenda, Session
        from splitfuse.bench.timing import Method

        agenda = Agenda(
            chosen,
            model=(model or DEFAULT_MODEL) if MODEL in names else None,
            peers=None if peers == "all" else [] if peers == "none" else peers.split(","),
            threads=threads,
            method=Method(rounds=rounds, rotation_bytes=rotate << 20),
        )
        session = Session(agenda)
    if report:
        _report_machine(agenda, report, markdown=markdown)
        return
    try:
        session.run()
    finally:
        if session.report.results:
            show(session.report, json, chart, markdown=markdown, details=details)


def _bench_cuda(
    names: list[str],
    requests: str | None,
    shape: dict[str, Any],
    method: tuple[str, int | None, int],
    json: Path | None,
    *,
    markdown: bool,
) -> None:
    require("bench", "torch")
    from splitfuse.bench import cuda

    if MODEL in names:
        raise ValueError(f"{MODEL} is not supported on CUDA")
    names = names or ([] if requests else list(cuda.DEFAULT_WORKLOADS))
    peers, rounds, rotation = method
    run = cuda.measure(
        choose(names, [], requests, None, shape, 0),
        None if peers == "all" else [] if peers == "none" else peers.split(","),
        rounds,
        rotation,
    )
    if json:
        run.save(json)
    show_parts(cuda.describe(run), markdown=markdown)


def _report_machine(agenda: "Agenda", path: Path, *, markdown: bool) -> None:
    from splitfuse.bench.machine_report import MachineReport

    report = MachineReport(agenda)
    try:
        report.run()
    finally:
        report.save(path)
        show_parts(report.summary(), markdown=markdown)
    if report.failed:
        raise ValueError(f"{', '.join(report.failed)} did not pass; {path} has the details")


def _bench_ranks(count: int, options: dict[str, Any], json: Path | None, *, markdown: bool) -> None:
    require("bench", "torch")
    from splitfuse.bench import ranks

    run = ranks.measure(count, **options)
    if json:
        run.save(json)
    show_parts(ranks.describe(run), markdown=markdown)


def _bench_caches(
    kind: str,
    model: str,
    formats: str | None,
    sizes: tuple[int | None, int | None, int | None],
    present: Callable[[CacheReport], None],
) -> None:
    pairs = parse_pairs(formats)
    with exit_at_once_on_interrupt():
        require("bench", "torch", "transformers")
        from splitfuse.bench.approximations import ApproximationSession
        from splitfuse.bench.formats import FormatSession

    session = (FormatSession if kind == FORMATS_WORKLOAD else ApproximationSession)(model, *sizes)
    progress = functools.partial(print, file=sys.stderr, flush=True)
    try:
        if isinstance(session, FormatSession):
            session.run(pairs, progress)
        else:
            session.run(progress)
    finally:
        if session.report.results:
            present(session.report)
