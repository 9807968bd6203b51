"""Tensors that exist only if somebody computes with them.

Between the mask function or the cache and the attention function lies a model's own code. Most
models only pass the mask, K and V along, and then neither is ever built. The others get the tensor
that eager attention would have got.
"""

from functools import cached_property
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_CPU = torch.device("cpu")


class Deferred(torch.Tensor):
    """Has a shape and a type, and calls `compute` on the first operation that needs its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype, *_: Any) -> Any:
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_CPU)

    def compute(self) -> torch.Tensor:
        raise NotImplementedError

    @cached_property
    def dense(self) -> torch.Tensor:
        return self.compute()

    @property
    def is_untouched(self) -> bool:
        """Once a model has had the values it may have changed them, and they are what counts."""
        return "dense" not in self.__dict__

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Inference mode sends even a `to` that changes nothing here. Its parts need no values.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        args, kwargs = tree_map_only(Deferred, resolve, (args, kwargs))
        return func(*args, **kwargs)

    # These read a tensor's memory without going through the dispatcher.

    def numpy(self, *, force: bool = False) -> Any:
        return self.dense.numpy(force=force)

    def tolist(self) -> Any:
        return self.dense.tolist()

    def data_ptr(self) -> int:
        return self.dense.data_ptr()

    def untyped_storage(self) -> Any:
        return self.dense.untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:  # type: ignore[override]
        return self.dense.__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.dense.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype})"


def resolve(tensor: torch.Tensor) -> torch.Tensor:
    """An ordinary tensor."""
    return tensor.dense if isinstance(tensor, Deferred) else tensor
