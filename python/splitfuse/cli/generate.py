"""`splitfuse generate`: its options. The work is in `generation`, which imports PyTorch."""

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from splitfuse._extras import require
from splitfuse._formats import FORMATS, QUANTIZED_FORMATS
from splitfuse.cli.interrupts import exit_at_once_on_interrupt
from splitfuse.cli.outputs import require_writable
from splitfuse.cli.prompt import read_prompt
from splitfuse.cli.ranks import count_ranks, generate_on_ranks, has_prompt

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class WeightType(Enum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


CacheType = Enum("CacheType", {name.upper(): name for name in FORMATS})  # type: ignore[misc]


def generate(
    prompt: Annotated[
        str | None, Argument(help="The prompt. With --file, it follows the file's text.")
    ] = None,
    *,
    file: Annotated[
        Path | None, Option("--file", "-f", help="A text file, or - for standard input.")
    ] = None,
    encoding: Annotated[
        str | None, Option(help="The file's encoding, if it is not UTF-8, UTF-16 or UTF-32.")
    ] = None,
    model: Annotated[
        str, Option("--model", "-m", help="A name on the Hugging Face hub, or a folder.")
    ] = DEFAULT_MODEL,
    dtype: Annotated[
        WeightType, Option(metavar="TYPE", help="The weights: float32, bfloat16 or float16.")
    ] = WeightType.FLOAT32,
    kv_dtype: Annotated[
        CacheType | None,
        Option(
            metavar="TYPE",
            help=f"The KV cache: one of those, {', '.join(QUANTIZED_FORMATS)}.",
            show_default="as --dtype",
        ),
    ] = None,
    value_dtype: Annotated[
        CacheType | None,
        Option(metavar="TYPE", help="The cache's values alone.", show_default="as --kv-dtype"),
    ] = None,
    approximate: Annotated[
        bool,
        Option("--approximate", help="Go faster: skip the lightest keys, and prefill in int8."),
    ] = False,
    cache: Annotated[
        Path | None,
        Option(metavar="FILE", help="Reuse the prompt that this file holds, and save this one."),
    ] = None,
    max_new_tokens: Annotated[
        int,
        Option("--max-new-tokens", "-n", min=1, metavar="N", help="Stop after this many tokens."),
    ] = 256,
    temperature: Annotated[
        float, Option(metavar="T", help="Sample at this temperature; 0 is greedy.")
    ] = 0.0,
    seed: Annotated[int, Option(metavar="N", help="The seed for sampling.")] = 0,
    chat: Annotated[
        bool,
        Option(
            "--chat/--raw", help="Apply the model's chat template, or continue the text as typed."
        ),
    ] = True,
    compare: Annotated[
        bool, Option("--compare", help="Run stock attention too, and compare text and speed.")
    ] = False,
    ranks: Annotated[
        int | None,
        Option(
            min=1,
            max=256,
            help="Spread the prompt and the cache over this many processes.",
            show_default="1, or those of torchrun",
        ),
    ] = None,
    timeout: Annotated[
        float, Option(help="Seconds that a rank waits for the others before it gives up.")
    ] = 300.0,
) -> None:
    """Generate text with a Transformers model. Text goes to stdout, and speeds to stderr."""
    if temperature != 0 and not 1e-6 <= temperature <= 1e6:
        raise ValueError(f"--temperature is {temperature}, but must be 0, or from 1e-6 to 1e6")
    if compare and cache:
        raise ValueError("--compare times the whole prompt, so it does not go with --cache")
    key_format = (kv_dtype or dtype).value
    value_format = (value_dtype or kv_dtype or dtype).value
    if (num_ranks := count_ranks(ranks)) > 1:
        alone = {"--compare": compare, "--cache": cache, "--approximate": approximate}
        for option, value in alone.items():
            if value:
                raise ValueError(f"{option} needs a single rank, but there are {num_ranks}")
        generate_on_ranks(
            num_ranks,
            text=read_prompt(prompt, file, encoding, raw=not chat) if has_prompt() else None,
            model=model,
            dtype=dtype.value,
            chat=chat,
            timeout=timeout,
            kv_dtype=key_format,
            value_dtype=value_format,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            seed=seed,
        )
        return

    if cache and not cache.is_file():  # One that is there may be only for reading.
        require_writable("--cache", cache)
    text = read_prompt(prompt, file, encoding, raw=not chat)
    with exit_at_once_on_interrupt():
        require("transformers", "torch", "transformers")
        from splitfuse.cli import generation, models

    terminal = generation.Terminal()
    terminal.note(f"Loading {model}")
    network, tokenizer = models.load(model, dtype.value)
    task = generation.Task(
        model=network,
        tokenizer=tokenizer,
        prompt_ids=models.encode(network, tokenizer, text, chat=chat),
        kv_dtype=key_format,
        value_dtype=value_format,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed,
        approximate=approximate,
    )
    if compare:
        generation.compare(task, terminal)
    elif cache:
        generation.run_with_file(task, terminal, cache)
    else:
        generation.run(task, terminal)
