"""Times the prefill and the decode of a model, with stock attention or with ours."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.generation.streamers import BaseStreamer

from splitfuse.transformers.attention import NAME
from splitfuse.transformers.cache import CACHE_KEYWORD, PagedCache

# A checkpoint's generation config may ask for something else.
_PLAIN_DECODING = {
    "do_sample": False,
    "num_beams": 1,
    "use_cache": True,
    "cache_implementation": None,
}


@dataclass(frozen=True)
class Generation:
    """One answer. The prefill yields its first token, and each decode step one more."""

    prompt_length: int
    tokens: list[int]
    prefill_seconds: float
    decode_seconds: float

    @property
    def prefill_speed(self) -> float:
        """Prompt tokens per second."""
        return self.prompt_length / self.prefill_seconds

    @property
    def decode_speed(self) -> float:
        """New tokens per second, or 0 if there was no decode step."""
        return (len(self.tokens) - 1) / self.decode_seconds if len(self.tokens) > 1 else 0.0


def time_generation(
    model: PreTrainedModel,
    prompt_ids: torch.Tensor,
    *,
    max_new_tokens: int,
    stock: bool = False,
    kv_dtype: str | None = None,
    streamer: BaseStreamer | None = None,
    attention: str = NAME,
    **options: Any,
) -> Generation:
    """Generates from `prompt_ids` [1, length], greedily unless `options` for `generate` say not.

    Stock is what Transformers picks for the model by default, with its default cache. Ours runs
    on a `PagedCache` of `kv_dtype`. The model gets its own attention back afterwards.
    """
    if stock and kv_dtype is not None:
        raise ValueError(f"kv_dtype is {kv_dtype}, but the stock cache has the model's type")
    original = model.config._attn_implementation
    model.set_attn_implementation(
        model.get_correct_attn_implementation(None) if stock else attention
    )
    try:
        if not stock:
            if model.config._attn_implementation != attention:
                raise ValueError(f"{type(model).__name__} cannot take another attention function")
            options = {CACHE_KEYWORD: PagedCache(model.config, kv_dtype), **options}
        clock = _Clock(streamer)
        with torch.inference_mode():
            output = model.generate(
                prompt_ids,
                attention_mask=torch.ones_like(prompt_ids),
                max_new_tokens=max_new_tokens,
                streamer=clock,
                **_PLAIN_DECODING | options,
            )
    finally:
        model.set_attn_implementation(original)
    length = prompt_ids.shape[1]
    start, first, last = clock.times[0], clock.times[1], clock.times[-1]
    return Generation(length, output[0, length:].tolist(), first - start, last - first)


class _Clock(BaseStreamer):
    """Notes when `generate` hands over the prompt, and then each token."""

    def __init__(self, streamer: BaseStreamer | None) -> None:
        self.streamer = streamer
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        if self.streamer is not None:
            self.streamer.put(value)

    def end(self) -> None:
        if self.streamer is not None:
            self.streamer.end()
