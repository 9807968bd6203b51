"""`splitfuse generate`: its options. The work is in `generation`, which imports PyTorch."""

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from splitfuse._extras import require
from splitfuse.cli.interrupts import exit_at_once_on_interrupt
from splitfuse.cli.prompt import read_prompt
from splitfuse.cli.ranks import count_ranks, generate_on_ranks, has_prompt

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class WeightType(Enum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


class CacheType(Enum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    INT8 = "int8"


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
            metavar="TYPE", help="The KV cache: one of those, or int8.", show_default="as --dtype"
        ),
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
    if (num_ranks := count_ranks(ranks)) > 1:
        if compare:
            raise ValueError(f"--compare needs a single rank, but there are {num_ranks}")
        generate_on_ranks(
            num_ranks,
            text=read_prompt(prompt, file, encoding, raw=not chat) if has_prompt() else None,
            model=model,
            dtype=dtype.value,
            chat=chat,
            timeout=timeout,
            kv_dtype=(kv_dtype or dtype).value,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            seed=seed,
        )
        return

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
        kv_dtype=(kv_dtype or dtype).value,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed,
    )
    if compare:
        generation.compare(task, terminal)
    else:
        generation.run(task, terminal)
