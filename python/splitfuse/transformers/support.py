"""Tells the user when a model, or a part of one, cannot use splitfuse."""

import inspect
import warnings
from functools import partial
from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel

from splitfuse.transformers.attention import NAME
from splitfuse.transformers.sources import calls_attention_function


def explain_missing_classes(file: Any) -> None:
    """Older models look up a class by the attention's name, and would fail with a bare KeyError."""
    for title, table in vars(file).items():
        if title.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
            table.setdefault(NAME, partial(_refuse, table["eager"].__name__))


def _refuse(layer: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        f"{layer} cannot use splitfuse: it has attention code of its own, and does not call "
        'Transformers\' AttentionInterface; load that part with attn_implementation="eager"'
    )


def warn_if_unused(model: PreTrainedModel) -> None:
    if _is_part_of_a_model_being_built(model):
        return
    if not _uses_us(model):
        unused = [model]
    else:
        parts = (part for part in model.modules() if isinstance(part, PreTrainedModel))
        unused = [part for part in parts if _has_attention(part) and not _uses_us(part)]
    titles = {type(part).__name__ for part in unused if part.config._attn_implementation == NAME}
    if titles:
        warnings.warn(
            f"splitfuse is not used by {', '.join(sorted(titles))}: no layer there takes its "
            "attention from Transformers' AttentionInterface, so the model's own code runs",
            stacklevel=3,
        )


def _uses_us(model: torch.nn.Module) -> bool:
    layers: set[type] = {type(layer) for layer in model.modules()}
    return any(map(calls_attention_function, layers))


def _has_attention(model: torch.nn.Module) -> bool:
    return any("Attention" in type(layer).__name__ for layer in model.modules())


def _is_part_of_a_model_being_built(model: PreTrainedModel) -> bool:
    """A backbone without attention is no news if the model around it uses us."""
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(owner, PreTrainedModel) and owner is not model:
            return getattr(getattr(owner, "config", None), "_attn_implementation", None) == NAME
        frame = frame.f_back
    return False
