"""Runs a model's indexer through `sf.select_keys`, where its code computes just that.

Transformers has no hook here, and each release spells the indexer a little differently. So the
model's own code runs, and each step that fits this formula gives a deferred tensor:

    topk(hide(weights @ relu(scale * (q @ k))))

If `topk` is reached, none of them was ever built. Any other use of one builds it as the model said.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from splitfuse.transformers.best_keys import Scores, best_keys, ranges_of
from splitfuse.transformers.deferred import Deferred, resolve
from splitfuse.transformers.masks import MaskPlane
from splitfuse.transformers.ranges import Ranges


@dataclass(frozen=True)
class _Products:
    """[batch, queries, heads, keys]"""

    q: Tensor
    k: Tensor
    scale: float = 1.0
    is_rectified: bool = False


@dataclass(frozen=True)
class _Outside:
    """Bool [batch, queries, keys]: true outside each query's range."""

    ranges: Ranges


_Meaning = _Products | Scores | _Outside


class _Step(Deferred):
    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, meaning: _Meaning, run: Callable[[], Any]
    ) -> None:
        self.meaning, self._run = meaning, run

    def compute(self) -> Tensor:
        with torch._C.DisableTorchFunction():
            return self._run()


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._steps: list[_Step] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if _writes_in_place(name, kwargs):  # It might change what a step has yet to read.
            while self._steps:
                resolve(self._steps.pop())

        def run() -> Any:
            plain_args, plain_kwargs = tree_map_only(_Step, resolve, (args, kwargs))
            return func(*plain_args, **plain_kwargs)

        if kwargs.keys() <= {"dim", "inplace"}:
            operands = [*args, *kwargs.values()]
            match name, [_meaning_of(operand) for operand in operands]:
                case "topk", [Scores() as scores, int(count), *dim] if dim in ([], [-1]):
                    if args[0].ndim == 3 and 0 < count <= args[0].shape[2]:
                        return torch.return_types.topk(best_keys(scores, count))
                case _, meanings if step := _next_step(name, operands, meanings):
                    shape, meaning = step
                    dtype = torch.bool if isinstance(meaning, _Outside) else torch.float32
                    self._steps.append(_Step(shape, dtype, meaning, run))
                    return self._steps[-1]
        return func(*args, **kwargs)


@torch.compiler.disable
def run_watched(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls an indexer's `forward`."""
    if torch.is_autocast_enabled("cpu"):  # Its products would be rounded.
        return forward(*args, **kwargs)
    with _Watcher():
        result = forward(*args, **kwargs)
    return tree_map_only(_Step, resolve, result)


def _writes_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    if name.endswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name != "__invert__")
    return name.endswith("_") or "out" in kwargs or bool(kwargs.get("inplace"))


def _meaning_of(operand: Any) -> Any:
    return operand.meaning if isinstance(operand, _Step) and operand.is_untouched else operand


def _next_step(
    name: str, operands: list[Any], meanings: list[Any]
) -> tuple[tuple[int, ...], _Meaning] | None:
    """The shape and the meaning of an operation's result, if it fits the formula."""
    match name, meanings:
        case "matmul", [Tensor() as q, Tensor() as k] if (
            _is_plain(q, 4) and _is_plain(k, 4) and k.shape[:3] == (len(q), 1, q.shape[3])
        ):
            return (*q.shape[:3], k.shape[3]), _Products(q, k.transpose(2, 3))
        case "mul", [_Products() as products, float(factor)] if factor > 0:
            return operands[0].shape, replace(products, scale=products.scale * factor)
        case "relu", [_Products() as products] | [_Products() as products, False]:
            return operands[0].shape, replace(products, is_rectified=True)
        case "matmul", [Tensor() as weights, _Products(q, k, scale, True)] if _is_plain(
            weights, 4
        ) and weights.shape == (*q.shape[:2], 1, q.shape[2]):
            return (*q.shape[:2], 1, k.shape[2]), Scores(q, k, weights[:, :, 0], scale)
        case "squeeze", [Scores() as scores, -2] if operands[0].ndim == 4:
            return operands[0].shape[:2] + operands[0].shape[3:], scores

        case "lt" | "ge", [Tensor() as keys, Tensor() as edge] if _is_by_key(keys, edge):
            at, num_keys = edge[..., 0].long().numpy(), len(keys)
            sides = (at, np.full_like(at, num_keys)) if name == "lt" else (np.zeros_like(at), at)
            return (*at.shape, num_keys), _Outside(Ranges(*sides))
        case "__or__", [_Outside(left), _Outside(right)] if operands[0].shape == operands[1].shape:
            return operands[0].shape, _Outside(left.intersection(right))
        case "masked_fill", [Scores(seen=None) as scores, _Outside(seen), float(fill)] if (
            fill == -math.inf and operands[0].shape == operands[1].shape
        ):
            return operands[0].shape, replace(scores, seen=seen)
        case "add", [Scores(seen=None) as scores, MaskPlane() as plane] if (
            operands[0].shape == plane.shape
            and plane.mask.is_untouched
            and (ranges := ranges_of(plane.mask.pattern)) is not None
        ):
            return plane.shape, replace(scores, seen=ranges, hidden=torch.finfo(plane.dtype).min)
    return None


def _is_plain(tensor: Tensor, ndim: int) -> bool:
    return (
        type(tensor) is Tensor
        and (tensor.dtype, tensor.ndim, tensor.device.type) == (torch.float32, ndim, "cpu")
        and tensor.numel() > 0
        and not tensor.requires_grad
    )


def _is_by_key(keys: Tensor, edge: Tensor) -> bool:
    """Whether these are the numbers of all keys, and a number for each query."""
    return (
        all(type(each) is Tensor and each.device.type == "cpu" for each in (keys, edge))
        and {keys.dtype, edge.dtype} <= {torch.int32, torch.int64}
        and (keys.ndim, edge.ndim, edge.shape[-1:]) == (1, 3, (1,))
        and torch.equal(keys, torch.arange(len(keys), dtype=keys.dtype))
    )
