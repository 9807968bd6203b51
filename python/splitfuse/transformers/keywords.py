"""Translates the keywords that a model gives its attention function, or refuses them by name.

Models forward any spare input to their layers, so no list of harmless names is complete. A keyword
that we do not know is dropped only if the model's code shows that it merely passes through.
"""

from functools import cache
from typing import Any, NamedTuple

import torch

from splitfuse.transformers import selection, sources

# Keywords that `read_keywords` or the attention function honour.
_HONOURED = frozenset(
    {"scaling", "softcap", "s_aux", "is_causal", "sliding_window", "position_bias"}
    | {"cu_seq_lens_q", "cu_seq_lens_k", "cache", "read_index", "write_index"}
)
# Transformers' own keywords for other parts of a model, or that repeat what the honoured ones say.
_INERT = frozenset(
    {"position_ids", "use_cache", "output_hidden_states", "output_router_logits", "seq_idx"}
    | {"num_items_in_batch", "max_length_q", "max_length_k", "deterministic"}
    | {"logits_indices", "logits_processor_args", "splitfuse_new_kv"}
)
_REFUSED = {
    "dropout": "it is for inference only; call model.eval()",
    "output_attentions": 'it never stores the weights; use attn_implementation="eager"',
    "block_table": "it reads the pages of generate_batch from read_index",
}


class Keywords(NamedTuple):
    """What a layer asks for. `causal` and the windows count only where no mask says otherwise."""

    causal: bool
    window: tuple[int, int] | None  # For `generate_batch`, which builds no masks.
    callers_window: tuple[int, int] | None  # For a layer to which its model gives no mask.
    selection: str | None  # The keyword that lists the chosen keys.
    run: dict[str, Any]  # For `Plan.run`.


class _Vocabulary(NamedTuple):
    """What the code of one class of layers says about keywords."""

    accepted: frozenset[str]
    meaningful: frozenset[str] | None  # None if there is no eager attention to go by.
    selections: tuple[str, ...]
    has_own_window: bool


def read_keywords(module: torch.nn.Module, kwargs: dict[str, Any]) -> Keywords:
    layer: type = type(module)
    accepted, meaningful, selections, has_own_window = _vocabulary(layer)
    for name in kwargs.keys() - accepted:
        value = kwargs[name]
        if name in _REFUSED:
            if torch.is_tensor(value) or value:
                raise refusal(module, name, _REFUSED[name])
        elif value is not None and (meaningful is None or name in meaningful):
            raise refusal(module, name, 'it may change the result; use attn_implementation="eager"')

    chosen = None
    for name in selections:
        if kwargs.get(name) is not None:
            if chosen is not None:
                raise refusal(module, name, f"it comes together with {chosen}")
            chosen = name
    causal = kwargs.get("is_causal")
    size = kwargs.get("sliding_window")
    window = None if size is None else (size - 1, size - 1)
    return Keywords(
        bool(getattr(module, "is_causal", False) if causal is None else causal),
        window,
        # A model's own window is a hint for flash attention. Eager attention goes by the mask.
        None if has_own_window else window,
        chosen,
        {
            "scale": kwargs.get("scaling"),
            "softcap": kwargs.get("softcap"),
            "sink_logits": kwargs.get("s_aux"),
        },
    )


def refusal(module: torch.nn.Module, name: str, reason: str) -> ValueError:
    return ValueError(
        f"splitfuse does not take the keyword {name} of {type(module).__name__}: {reason}"
    )


@cache
def _vocabulary(layer: type) -> _Vocabulary:
    references, whole_file = sources.eager_attentions(layer), sources.whole_file(layer)
    read = sources.spelled_out(references).union(*(code.co_varnames for code in references))
    # Code that knows which attention is in use may send us by keyword what eager gets by mask.
    aware = [code for code in whole_file if "_attn_implementation" in code.co_names]
    sent = sources.spelled_out(sources.methods(layer) + aware)
    selections = tuple(sorted(selection.KEYWORDS & sent - read))
    return _Vocabulary(
        accepted=_HONOURED | (_INERT - read) | set(selections),
        meaningful=read | sent if references else None,
        selections=selections,
        has_own_window="sliding_window" in sources.spelled_out(whole_file),
    )
