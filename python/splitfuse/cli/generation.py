"""Runs `splitfuse generate`: streams the text and reports the speeds."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel, TextStreamer

from splitfuse.cli.models import context_length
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
    prompt_length = task.prompt_ids.shape[1]
    room = context_length(task.model) - prompt_length
    name = "Stock attention" if stock else f"splitfuse, {task.kv_dtype} cache"
    terminal.note(f"\n{name}: reading {prompt_length:,} prompt tokens")
    if task.temperature > 0:
        torch.manual_seed(task.seed % 2**64)
        options |= {"do_sample": True, "temperature": task.temperature}
    result = time_generation(
        task.model,
        task.prompt_ids,
        stock=stock,
        kv_dtype=None if stock else task.kv_dtype,
        max_new_tokens=min(task.max_new_tokens, room),
        streamer=terminal.streamer(task.tokenizer),
        **options,
    )
    if len(result.tokens) == room < task.max_new_tokens:
        terminal.note(f"Stopped early: the model takes {prompt_length + room:,} tokens in all")
    terminal.note(_speeds(result))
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
