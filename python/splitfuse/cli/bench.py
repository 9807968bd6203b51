"""`splitfuse bench`: its options. The work is in `splitfuse.bench`."""

import functools
import sys
from collections.abc import Callable, Iterable
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import Console
from typer import Argument, Option

from splitfuse._extras import require
from splitfuse.bench import sweeps, workloads
from splitfuse.bench.approximation_report import APPROXIMATIONS_WORKLOAD, ApproximationReport
from splitfuse.bench.case import Case
from splitfuse.bench.format_report import FORMATS_WORKLOAD, FormatReport, parse_pairs
from splitfuse.bench.results import Report
from splitfuse.bench.tables import Table, parts_to_markdown, print_parts, print_report, to_markdown
from splitfuse.bench.workloads import MODEL, Workload
from splitfuse.cli.generate import DEFAULT_MODEL, CacheType, WeightType
from splitfuse.cli.interrupts import exit_at_once_on_interrupt
from splitfuse.cli.outputs import require_writable

if TYPE_CHECKING:
    from splitfuse.bench.session import Agenda

_SHAPE, _METHOD, _OUTPUT = "Shape", "Method", "Output"
_RESHAPED_BY_DEFAULT = ("decode/page128", "verify", "prefill/2048", "chunk/512")
_REPORTED_BY_DEFAULT = (*_RESHAPED_BY_DEFAULT, "mla", "int8/plain", "prefill-int8/2048", "tiny")
_CHART_SUFFIXES = (".svg", ".png", ".pdf")
_PIPE_WIDTH = 200
_LOAD_TAKES_NO_MORE = "--load shows a saved run, and takes only the output options"
_CacheReport = FormatReport | ApproximationReport
_CACHE_REPORTS: dict[str, type[_CacheReport]] = {
    FORMATS_WORKLOAD: FormatReport,
    APPROXIMATIONS_WORKLOAD: ApproximationReport,
}


class Sweep(Enum):
    CLIFFS = "cliffs"
    ALL_CLIFFS = "all-cliffs"
    VALUES = "values"
    SCALING = "scaling"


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
    _check_outputs(json, chart)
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
        show = functools.partial(_show_caches, json=json, chart=chart, markdown=markdown)
        if not load:
            _bench_caches(kind, model or DEFAULT_MODEL, formats, (tokens, rounds, threads), show)
        elif any((model, formats, tokens, rounds, threads)):
            raise ValueError(_LOAD_TAKES_NO_MORE)
        else:
            show(_CACHE_REPORTS[kind].load(load))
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
        _show(Report.load(load), json, chart, markdown=markdown, details=details)
        return

    names = names or []
    chosen = _choose(names, sweep or [], requests, model, shape, seed)
    if list_workloads:
        if not (names or sweep or requests or model or shape):
            chosen = list(workloads.STANDARD)
        for each in chosen:
            targets = "; ".join(target.describe() for target in each.targets) or "none"
            print(f"{each.name}\n    {each.case.describe()}\n    target: {targets}")
        if MODEL in names or not (names or sweep or requests or model or shape):
            print(
                f"{MODEL}\n    {model or DEFAULT_MODEL}, beside stock Transformers; only if named"
            )
        if not (names or sweep or requests or model or shape):
            print(f"{FORMATS_WORKLOAD}\n    what each cache format costs a model; only if named")
            print(
                f"{APPROXIMATIONS_WORKLOAD}\n    a model's speed against its error; only if named"
            )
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
            _show(session.report, json, chart, markdown=markdown, details=details)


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
        _choose(names, [], requests, None, shape, 0),
        None if peers == "all" else [] if peers == "none" else peers.split(","),
        rounds,
        rotation,
    )
    if json:
        run.save(json)
    _print(cuda.describe(run), markdown=markdown)


def _report_machine(agenda: "Agenda", path: Path, *, markdown: bool) -> None:
    from splitfuse.bench.machine_report import MachineReport

    report = MachineReport(agenda)
    try:
        report.run()
    finally:
        report.save(path)
        _print(report.summary(), markdown=markdown)
    if report.failed:
        raise ValueError(f"{', '.join(report.failed)} did not pass; {path} has the details")


def _bench_ranks(count: int, options: dict[str, Any], json: Path | None, *, markdown: bool) -> None:
    require("bench", "torch")
    from splitfuse.bench import ranks

    run = ranks.measure(count, **options)
    if json:
        run.save(json)
    _print(ranks.describe(run), markdown=markdown)


def _bench_caches(
    kind: str,
    model: str,
    formats: str | None,
    sizes: tuple[int | None, int | None, int | None],
    show: Callable[[_CacheReport], None],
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
            show(session.report)


def _show_caches(
    report: _CacheReport, *, json: Path | None, chart: Path | None, markdown: bool
) -> None:
    if json:
        report.save(json)
    _print(report.parts(), markdown=markdown)
    if chart:
        from splitfuse.bench.approximation_chart import save_approximation_chart
        from splitfuse.bench.format_chart import save_format_chart

        if isinstance(report, FormatReport):
            save_format_chart(report, chart)
        else:
            save_approximation_chart(report, chart)


def _print(parts: Iterable[str | Table], *, markdown: bool) -> None:
    if markdown:
        print(parts_to_markdown(parts))
    else:
        print_parts(parts, _console())


def _console() -> Console:
    console = Console()
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def _choose(
    names: list[str],
    sweep: list[Sweep],
    requests: str | None,
    model: str | None,
    shape: dict[str, Any],
    seed: int,
) -> list[Workload]:
    if shape and (sweep or MODEL in names):
        option = next(iter(shape)).replace("_", "-")
        raise ValueError(f"--{option} does not apply to a sweep or to the {MODEL} workload")
    chosen = workloads.select(name for name in names if name != MODEL)
    if requests is not None:
        chosen.append(Workload("custom", Case(workloads.parse_requests(requests))))
    if not (chosen or names or sweep):
        reshaped = shape or model
        chosen = workloads.select(_RESHAPED_BY_DEFAULT) if reshaped else list(workloads.DEFAULT)
    if model and chosen:
        shape = _model_shape(model) | shape
        chosen = [
            workloads.reshape(each, {"model": model}) if each.case.model else each
            for each in chosen
        ]
    elif model and MODEL not in names and Sweep.VALUES not in sweep:
        raise ValueError("--model does not apply to the cliff and scaling sweeps")
    chosen = [workloads.reshape(each, shape) for each in chosen]

    for each in dict.fromkeys(sweep):
        if each is Sweep.VALUES:
            source = model or DEFAULT_MODEL
            chosen += sweeps.values(source, _model_shape(source))
        elif each is Sweep.SCALING:
            chosen += sweeps.scaling()
        else:
            chosen += sweeps.cliffs(full=each is Sweep.ALL_CLIFFS, seed=seed)
    return chosen


def _model_shape(name: str) -> dict[str, Any]:
    with exit_at_once_on_interrupt():
        require("bench", "torch", "transformers")
        from splitfuse.bench.models import attention_shape
    return attention_shape(name)


def _check_outputs(json: Path | None, chart: Path | None) -> None:
    for option, path in (("--json", json), ("--chart", chart)):
        if path:
            require_writable(option, path)
    if chart:
        if chart.suffix not in _CHART_SUFFIXES:
            raise ValueError(f"--chart is {chart}, but must end in {', '.join(_CHART_SUFFIXES)}")
        require("bench", "matplotlib")


def _show(
    report: Report, json: Path | None, chart: Path | None, *, markdown: bool, details: bool
) -> None:
    if json:
        report.save(json)
    if markdown:
        print(to_markdown(report, details=details))
    else:
        print_report(report, _console(), details=details)
    if chart:
        from splitfuse.bench.chart import save_chart

        save_chart(report, chart)
