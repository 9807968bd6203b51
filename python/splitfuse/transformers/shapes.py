"""Tells whether a saved cache is of a model with the same shape."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedConfig

from splitfuse.transformers.cache_layers import PagedLayer

# The settings that decide what a layer caches, with the most telling first.
_SETTINGS = (
    "num_hidden_layers",
    "num_key_value_heads",
    "head_dim",
    "num_attention_heads",
    "hidden_size",
    "v_head_dim",
    "kv_lora_rank",
    "qk_rope_head_dim",
    "index_head_dim",
    "layer_types",
    "sliding_window",
    "attention_chunk_size",
    "rope_parameters",
)


def shape_of(config: PreTrainedConfig) -> dict[str, Any]:
    """The decoder's settings, as they come back from JSON."""
    if not isinstance(config, PreTrainedConfig):
        raise TypeError(f"config is a {type(config).__name__}, but must be a model's config")
    decoder = config.get_text_config(decoder=True)
    # Not through attributes, which raise where a setting differs from layer to layer.
    shape = {name: vars(decoder).get(decoder.attribute_map.get(name, name)) for name in _SETTINGS}
    return json.loads(json.dumps(shape | {"model_type": decoder.model_type}, default=str))


def require_same_shape(name: str, saved: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for setting, value in given.items():
        if saved.get(setting, value) != value:
            raise ValueError(
                f"{name} is the cache of another model: its {setting} is {saved[setting]}, "
                f"but this model's is {value}"
            )


class FirstSteps:
    """Counts a model's layers by its calls, for a cache that was loaded without a configuration."""

    def __init__(self, layers: Sequence[Any]) -> None:
        lengths = {
            index: layer.get_seq_length()
            for index, layer in enumerate(layers)
            if isinstance(layer, PagedLayer) and layer.pages is not None
        }
        self._num_layers, self._first = len(layers), min(lengths, default=None)
        # A layer of another length, such as one of cross attention, may sit out a step.
        self._waiting = {index for index in lengths if lengths[index] == lengths[min(lengths)]}

    def are_over_at(self, index: int) -> bool:
        """Notes that a layer is about to be updated. True once the model is known to fit."""
        if self._first is None:
            return True
        starts_again = index == self._first and index not in self._waiting
        if index >= self._num_layers or (starts_again and self._waiting):
            count = "more" if index >= self._num_layers else "fewer"
            raise ValueError(
                f"this cache is of another model: it has {self._num_layers} layers, "
                f"but the model has {count}"
            )
        self._waiting.discard(index)
        return starts_again
