"""Tells the user when a model, or a part of one, cannot use splitfuse."""

import inspect
import warnings
from functools import partial
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from transformers import PreTrainedModel

from splitfuse.transformers.attention import NAME
from splitfuse.transformers.sources import calls_attention_function

_batchable: WeakSet[PreTrainedModel] = WeakSet()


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


def require_batchable(model: PreTrainedModel) -> None:
    """`generate_batch` lays requests end to end, and never asks whether a model can take that."""
    if model in _batchable:
        return
    problem = _problem_with_packing(model.eval()) if _uses_us(model) else "has its own attention"
    if problem is not None:
        raise ValueError(
            f"splitfuse cannot run {type(model).__name__} in generate_batch: the model {problem}; "
            "use generate"
        )
    _batchable.add(model)


@torch.no_grad()
def _problem_with_packing(model: PreTrainedModel) -> str | None:
    """Tries the model on a few tokens."""
    ids, positions = torch.arange(3, 10)[None], torch.tensor([[0, 1, 2, 3, 0, 1, 2]])

    def last_logits(first: int, *bounds: int) -> torch.Tensor:
        edges = torch.tensor(bounds, dtype=torch.int32)
        # With a cache, Transformers makes no mask from the positions, so the bounds alone must do.
        options = {"use_cache": True, "cu_seq_lens_q": edges, "cu_seq_lens_k": edges}
        output = model(input_ids=ids[:, first:], position_ids=positions[:, first:], **options)
        return output.logits[:, -3:].float()

    plain, alone = model(input_ids=ids[:, 4:]).logits.float(), last_logits(4, 0, 3)
    rounding = max(1e-3, 16 * torch.finfo(model.dtype).eps) * plain.norm()
    if (alone - plain).norm() > rounding:
        return "does not count position_ids from 0"
    together = last_logits(0, 0, 4, 7)
    if torch.equal(together, last_logits(0, 0, 7)):
        return "does not hand its keywords on to its attention"
    # A model that declares this is believed, since quantised activations would fail the trial.
    if not model.is_backend_compatible() and (together - plain).norm() > rounding:
        return "does not keep requests apart by position_ids and cu_seq_lens_q"
    return None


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
