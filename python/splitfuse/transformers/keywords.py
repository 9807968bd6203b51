"""Translates the keywords that a model gives its attention function, or refuses them by name."""

import inspect
import sys
from functools import cache
from typing import Any, NamedTuple

import torch

# Keywords that `read_keywords` or the attention function honour.
_HONOURED = frozenset(
    {"scaling", "softcap", "s_aux", "is_causal", "sliding_window", "position_bias"}
    | {"cu_seq_lens_q", "cu_seq_lens_k", "cache", "read_index", "write_index"}
)
# Keywords meant for other parts of the model, or that repeat what the honoured ones say.
_INERT = frozenset(
    {"position_ids", "use_cache", "output_hidden_states", "output_router_logits", "seq_idx"}
    | {"num_items_in_batch", "max_length_q", "max_length_k", "deterministic"}
    | {"logits_indices", "logits_processor_args", "splitfuse_new_kv"}
)
_ACCEPTED = _HONOURED | _INERT
_REFUSED = {
    "dropout": "it is for inference only; call model.eval()",
    "output_attentions": 'it never stores the weights; use attn_implementation="eager"',
    "block_table": "it reads the pages of generate_batch from read_index",
}


class Keywords(NamedTuple):
    """What a layer asks for. `causal` and `window` count only where no mask says otherwise."""

    causal: bool
    window: tuple[int, int] | None
    run: dict[str, Any]  # For `Plan.run`.


def read_keywords(module: torch.nn.Module, kwargs: dict[str, Any]) -> Keywords:
    for name in kwargs.keys() - _ACCEPTED:
        value = kwargs[name]
        if value is not None and (name not in _REFUSED or torch.is_tensor(value) or value):
            layer: type = type(module)
            _require_ignorable(layer, name)
    causal = kwargs.get("is_causal")
    size = kwargs.get("sliding_window")
    return Keywords(
        causal=bool(getattr(module, "is_causal", False) if causal is None else causal),
        window=None if size is None else (size - 1, size - 1),
        run={
            "scale": kwargs.get("scaling"),
            "softcap": kwargs.get("softcap"),
            "sink_logits": kwargs.get("s_aux"),
        },
    )


@cache
def _require_ignorable(layer: type, name: str) -> None:
    """Models forward any spare input to their layers, so no list of harmless names is complete.

    One that the model's own eager attention never reads is harmless.
    """
    references = [
        inspect.unwrap(function).__code__
        for base in layer.__mro__
        for title, function in vars(sys.modules[base.__module__]).items()
        if "eager_attention" in title and inspect.isfunction(function)
    ]
    is_read = any(name in code.co_varnames or name in code.co_consts for code in references)
    if name in _REFUSED or is_read or not references:
        reason = _REFUSED.get(name, 'use attn_implementation="eager"')
        raise ValueError(
            f"splitfuse does not take the keyword {name} of {layer.__name__}: {reason}"
        )
