"""Runs `splitfuse generate`: streams the text and reports the speeds."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, TextStreamer

from splitfuse._formats import describe_pair
from splitfuse.cli.models import context_length
from splitfuse.cli.saved_prompt import SavedPrompt
from splitfuse.transformers.cache import CACHE_KEYWORD, PagedCache
from splitfuse.transformers.timing import Generation, time_generation


@dataclass(frozen=True)
class Task:
    """What to generate."""

    model: PreTrainedModel
    tokenizer: Any
    prompt_ids: torch.Tensor
    kv_dtype: str
    max_new_tokens: int
    temperature: float = 0.0
    seed: int = 0
    value_dtype: str | None = None
    approximate: bool = False

    @property
    def formats(self) -> tuple[str, str]:
        """Those of keys and values."""
        return self.kv_dtype, self.value_dtype or self.kv_dtype

    def new_cache(self) -> PagedCache:
        return PagedCache(
            self.model.config,
            self.kv_dtype,
            value_dtype=self.value_dtype,
            approximate=self.approximate,
        )


@dataclass(frozen=True)
class Terminal:
    """Text goes to stdout, and all else to stderr."""

    silent: bool = False

    def note(self, line: str) -> None:
        if not self.silent:
            print(line, file=sys.stderr, flush=True)

    def streamer(self, tokenizer: Any) -> TextStreamer | None:
        if self.silent:
            return None
        return TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)


def run(task: Task, terminal: Terminal, *, stock: bool = False, **options: Any) -> Generation:
    """Generates once. `options` go to `time_generation`."""
    _announce(task, terminal, task.prompt_ids.shape[1], stock=stock)
    if not stock and CACHE_KEYWORD not in options:
        options[CACHE_KEYWORD] = task.new_cache()
    result = _answer(task, terminal, stock=stock, **options)
    terminal.note(_speeds(result))
    return result


def run_with_file(task: Task, terminal: Terminal, path: Path) -> None:
    """Computes only the part of the prompt that the file lacks, and saves it before the answer."""
    saved = SavedPrompt(path, task.model, task.new_cache(), task.formats, terminal.note)
    tokens = task.prompt_ids[0, :-1].tolist()
    num_reused = saved.resume(tokens)
    num_new = len(tokens) + 1 - num_reused
    _announce(task, terminal, num_new)
    seconds = saved.compute(tokens) if num_reused < len(tokens) else 0.0
    failure = None
    try:
        saved.save(tokens)
    except OSError as error:  # The prompt may have taken minutes, so it still gets its answer.
        failure = error
    result = _answer(task, terminal, **{CACHE_KEYWORD: saved.cache})
    seconds += result.prefill_seconds
    terminal.note(_speeds(replace(result, prompt_length=num_new, prefill_seconds=seconds)))
    if failure is not None:
        raise OSError(f"cannot save {path}: {failure.strerror}") from failure


def _announce(task: Task, terminal: Terminal, num_tokens: int, *, stock: bool = False) -> None:
    name = "Stock attention" if stock else f"splitfuse, {describe_pair(*task.formats)} cache"
    if task.approximate and not stock:
        name += ", approximate"
    terminal.note(f"\n{name}: reading {num_tokens:,} prompt tokens")


def _answer(task: Task, terminal: Terminal, **options: Any) -> Generation:
    prompt_length = task.prompt_ids.shape[1]
    room = context_length(task.model) - prompt_length
    if task.temperature > 0:
        torch.manual_seed(task.seed % 2**64)
        options |= {"do_sample": True, "temperature": task.temperature}
    result = time_generation(
        task.model,
        task.prompt_ids,
        max_new_tokens=min(task.max_new_tokens, room),
        streamer=terminal.streamer(task.tokenizer),
        **options,
    )
    if len(result.tokens) == room < task.max_new_tokens:
        terminal.note(f"Stopped early: the model takes {prompt_length + room:,} tokens in all")
    return result


def compare(task: Task, terminal: Terminal) -> None:
    """Generates with stock attention, then with ours, and says how they differ."""
    for is_stock in (False, True):  # Neither should pay for paging in the weights.
        time_generation(task.model, task.prompt_ids[:, :8], stock=is_stock, max_new_tokens=1)
    stock = run(task, terminal, stock=True)
    ours = run(task, terminal)

    ratios = f"prefill {ours.prefill_speed / stock.prefill_speed:.2f}x"
    if ours.decode_speed and stock.decode_speed:
        ratios += f", decode {ours.decode_speed / stock.decode_speed:.2f}x"
    terminal.note(f"\nSpeed over stock: {ratios}. {_agreement(stock.tokens, ours.tokens)}")


def _speeds(result: Generation) -> str:
    line = f"prefill {result.prefill_speed:,.0f} tokens/s ({result.prefill_seconds:.2f} s)"
    if result.decode_speed:
        line += f", decode {result.decode_speed:,.1f} tokens/s ({len(result.tokens)} new tokens)"
    return line


def _agreement(first: list[int], second: list[int]) -> str:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return f"The answers differ from token {index + 1} on."
    return "The answers are the same."
