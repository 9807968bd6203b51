"""What the benchmark takes from a real model: its shape, a text for it, and its speed."""

from __future__ import annotations

from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from splitfuse import _models as models

from .results import Result, Timing
from .targets import OverBaseline
from .workloads import MODEL

_STOCK = "stock"
# Speeds over stock attention, by the type of our cache. The weights are float32.
_TARGETS = {
    "float32": {"prefill": 1.05, "decode": 1.4},
    "bfloat16": {"prefill": 1.2, "decode": 1.6},
}
_WARM_UP_TOKENS = 64


def attention_shape(name: str) -> dict[str, Any]:
    """The fields of a `Case` that a model's configuration decides."""
    config = models.load_config(name).get_text_config()
    if (q_heads := getattr(config, "num_attention_heads", None)) is None:
        raise ValueError(f"the configuration of {name} names no attention heads")
    if latent := getattr(config, "kv_lora_rank", None):
        sizes = {"head_dim": latent + config.qk_rope_head_dim, "value_dim": latent}
        return {"q_heads": q_heads, "kv_heads": 1, "values_in_keys": True, **sizes}
    # Falcon and StarCoder tell of their one KV head by a flag.
    one_head = getattr(config, "multi_query", False) and not getattr(
        config, "new_decoder_architecture", False
    )
    kv_heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_kv_heads", None)
    return {
        "q_heads": q_heads,
        "kv_heads": 1 if one_head else kv_heads or q_heads,
        "head_dim": getattr(config, "head_dim", None) or config.hidden_size // q_heads,
        "value_dim": getattr(config, "v_head_dim", None),
        "values_in_keys": False,
    }


def reference_text(model: Any, tokenizer: Any, length: int, room: int = 0) -> Tensor:
    """[1, length] tokens of real prose that every Python has: its own language reference."""
    if length + room > (limit := models.context_length(model)):
        raise ValueError(
            f"{model.name_or_path} takes {limit:,} tokens, but this needs {length + room:,}"
        )
    ids = tokenizer.encode("\n".join(topics.values())[: 16 * length], verbose=False)
    if len(ids) < length:
        raise ValueError(f"the text has {len(ids):,} tokens, but this needs {length:,}")
    return torch.tensor([ids[:length]])


def load_with_prompt(name: str, length: int, room: int = 0) -> tuple[Any, Tensor]:
    model, tokenizer = models.load(name, "float32")
    return model, reference_text(model, tokenizer, length, room)


def measure_model(
    name: str,
    rounds: int,
    progress: Callable[[str], None],
    prompt_length: int = 6000,
    new_tokens: int = 64,
) -> list[Result]:
    """Generation through Transformers: the whole prefill, and one decode step."""
    from splitfuse.transformers.timing import time_generation  # Importing it registers ours.

    progress(f"loading {name}")
    model, prompt = load_with_prompt(name, prompt_length, new_tokens)
    contenders: dict[str, dict[str, Any]] = {_STOCK: {"stock": True}}
    contenders |= {kv_dtype: {"kv_dtype": kv_dtype} for kv_dtype in _TARGETS}
    for options in contenders.values():
        time_generation(model, prompt[:, :_WARM_UP_TOKENS], max_new_tokens=2, **options)

    timings = {each: {"prefill": Timing([]), "decode": Timing([])} for each in contenders}
    for index in range(rounds):
        for contender, options in contenders.items():
            progress(f"round {index + 1}, {contender}")
            generation = time_generation(
                model, prompt, max_new_tokens=new_tokens, min_new_tokens=new_tokens, **options
            )
            timings[contender]["prefill"].seconds.append(generation.prefill_seconds)
            timings[contender]["decode"].seconds.append(1 / generation.decode_speed)

    results = []
    for kv_dtype, targets in _TARGETS.items():
        for phase, ratio in targets.items():
            result = Result(
                f"{MODEL}/{phase}-{kv_dtype}",
                f"{name}, {prompt_length} + {new_tokens} tokens, float32 over {kv_dtype}",
                timings[kv_dtype][phase],
                baselines={_STOCK: timings[_STOCK][phase]},
            )
            result.verdicts.append(OverBaseline(ratio, _STOCK).judge(result))
            results.append(result)
    return results
