"""`splitfuse generate` on several ranks: its own processes, or those that torchrun started."""

import os
import signal
import sys
from typing import Any

from splitfuse import _ranks
from splitfuse._core import CommunicationError
from splitfuse._extras import require


def torchrun_size() -> int | None:
    """The number of ranks, if this process is one of torchrun's."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return None
    return int(os.environ["WORLD_SIZE"])


def count_ranks(asked: int | None) -> int:
    size = torchrun_size()
    if size is not None and asked not in (None, size):
        raise ValueError(f"--ranks is {asked}, but torchrun started {size}")
    return size or asked or 1


def has_prompt() -> bool:
    """Under torchrun only rank 0 reads the prompt, so that no other host needs the file."""
    return torchrun_size() is None or os.environ["RANK"] == "0"


def generate_on_ranks(count: int, **job: Any) -> None:
    """`job` has the arguments of `generate_on_rank`."""
    if not 0 < job["timeout"] <= 1e6:
        raise ValueError(f"--timeout is {job['timeout']:g}, but must be above 0 and at most 1e6")
    require("transformers", "torch", "transformers")
    if torchrun_size() is None:
        _ranks.launch(generate_on_rank, job, count, job["timeout"])
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler waits for the other ranks.
    _ranks.join(job["timeout"])
    try:
        generate_on_rank(**job)
    except CommunicationError as error:
        print(f"splitfuse: {error}", file=sys.stderr, flush=True)
        os._exit(1)  # An orderly exit would wait for the lost rank all over again.

    import torch.distributed as dist

    dist.destroy_process_group()


def generate_on_rank(
    *, text: str | None, model: str, dtype: str, chat: bool, timeout: float, **task_options: Any
) -> None:
    import torch.distributed as dist
    from transformers.utils import logging

    from splitfuse.cli import generation, models
    from splitfuse.distributed import TorchCommunicator
    from splitfuse.transformers.cache import CACHE_KEYWORD
    from splitfuse.transformers.parallel import NAME, spread

    communicator = TorchCommunicator(timeout=timeout)
    terminal = generation.Terminal(silent=communicator.rank > 0)
    if terminal.silent:
        logging.disable_progress_bar()
    terminal.note(f"Loading {model} on {communicator.size} ranks")
    network, tokenizer = models.load(model, dtype)
    texts = [text]
    try:
        dist.broadcast_object_list(texts, src=0)
        dist.barrier()  # Loading may take longer on one host, and is not bound by `timeout`.
    except RuntimeError as error:
        raise CommunicationError("a rank was lost while the model was loading") from error
    prompt_ids = models.encode(network, tokenizer, str(texts[0]), chat=chat)
    task = generation.Task(network, tokenizer, prompt_ids, **task_options)

    length = min(prompt_ids.shape[1] + task.max_new_tokens, models.context_length(network))
    formats: dict[str, Any] = {"dtype": task.kv_dtype, "value_dtype": task.value_dtype}
    with spread(network, communicator, max_length=length, **formats) as cache:
        generation.run(task, terminal, attention=NAME, **{CACHE_KEYWORD: cache})
    held = f"{cache.num_local_tokens:,} of {cache.get_seq_length():,} cached tokens"
    sent = f"{communicator.bytes_sent / 1e6:,.1f} MB"
    terminal.note(f"rank 0 of {communicator.size} holds {held}, and sent {sent}")
    try:
        dist.barrier()  # No rank may close its connections while another still reads from them.
    except RuntimeError as error:
        raise CommunicationError("a rank was lost at the end") from error
