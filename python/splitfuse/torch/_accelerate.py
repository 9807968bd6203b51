"""Takes the SDPA calls of code that knows nothing of splitfuse."""

from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any

import torch
from torch.nn.functional import multi_head_attention_forward
from torch.overrides import TorchFunctionMode, redispatch_function

from splitfuse.torch._fallback import PYTORCH_SDPA, is_falling_back
from splitfuse.torch._sdpa import scaled_dot_product_attention

# How an exported program calls it.
_ATEN_SDPA = torch.ops.aten.scaled_dot_product_attention.default


class accelerate(TorchFunctionMode, ContextDecorator):
    """A context, or a decorator, in which this thread's SDPA calls come to splitfuse.

    `splitfuse.stats()` shows which calls were served, and why others were left to PyTorch.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if (func is PYTORCH_SDPA or func is _ATEN_SDPA) and not is_falling_back():
            return scaled_dot_product_attention(*args, **kwargs)
        if func is multi_head_attention_forward and not torch.compiler.is_compiling():
            # A mode is off within a function that it handles, and this one calls SDPA.
            with self:
                return redispatch_function(func, types, args, kwargs)
        return func(*args, **kwargs)
