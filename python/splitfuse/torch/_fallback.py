"""The SDPA calls that are left to PyTorch. Each reason is a key of `slow_paths` in `stats()`."""

import math
import os
import time
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from splitfuse import _core
from splitfuse.torch._shapes import Sizes

PYTORCH_SDPA = torch.nn.functional.scaled_dot_product_attention

_UNFUSED = SDPBackend.MATH.value
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# The multiply-adds that repay the 15 µs by which a call here costs more than PyTorch's. Its
# 16-bit kernels are the slower ones. Measured on two cores of Ice Lake, like the next limits.
_LEAST_WORK = {torch.float32: 1 << 25, torch.bfloat16: 1 << 21, torch.float16: 1 << 21}
# A head of fewer queries or keys takes PyTorch about as long as one of this many.
_FEW_QUERIES, _FEW_KEYS = 16, 64
_WIDEST_FAST_HEAD = 256
_FEW_ROWS, _LANES = 8, 16
_HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16"))

_falling_back = ContextVar("falling_back", default=False)


def reason_in_tensors(tensors: list[Tensor], dropout_p: float) -> str | None:
    """What a compiler can decide too: it involves no size."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or tensor.is_nested or tensor.layout != torch.strided:
            return "a nested or sparse tensor, or a subclass"
        if not tensor.is_cpu:
            return "a device other than the CPU"
        if tensor.requires_grad and torch.is_grad_enabled():
            return "gradients: use torch.no_grad() for inference"
    if torch._C._are_functorch_transforms_active():
        return "a function transform, such as vmap"
    if dropout_p != 0:
        return "dropout"
    if tensors[0].dtype not in _LEAST_WORK:
        return "float64, or another type that splitfuse lacks"
    return None


def is_watched() -> bool:
    """By a tracer or a dispatch mode, which would not see the work."""
    return torch.jit.is_tracing() or is_in_torch_dispatch_mode()


def pytorch_fuses(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, gqa: bool) -> bool:
    """Its other way is slow, and gives a contiguous result. The rule changes between releases."""
    return torch._fused_sdp_choice(q, k, v, mask, enable_gqa=gqa) != _UNFUSED


def reason_in_speed(sizes: Sizes, dtype: torch.dtype, is_fused: bool) -> str | None:
    pairs = max(sizes.q_len, _FEW_QUERIES) * max(sizes.kv_len, _FEW_KEYS)
    work = sizes.requests * sizes.q_heads * pairs * (sizes.head_dim + sizes.value_dim)
    if work < _LEAST_WORK[dtype]:
        reason = "a call too small to gain"
    elif not is_fused:
        return None
    elif sizes.q_len <= _FEW_QUERIES:
        # Only whole vectors of channels get the kernel for few rows.
        rows = sizes.q_len * sizes.q_heads // sizes.kv_heads
        if dtype != torch.float32 or rows > _FEW_ROWS or sizes.value_dim % _LANES == 0:
            return None
        reason = "a few float32 queries, on heads that do not fill whole vectors"
    elif sizes.head_dim > _WIDEST_FAST_HEAD:
        reason = "heads of over 256 channels, on which PyTorch is faster"
    elif _HAS_AMX and dtype == torch.bfloat16 and "amx" not in _core.isa():
        reason = "bfloat16, for which PyTorch can use AMX"
    else:
        return None
    return None if os.environ.get("SPLITFUSE_SDPA") == "force" else reason


def is_falling_back() -> bool:
    """Whether the call to PyTorch is splitfuse's own, which `accelerate` must let pass."""
    return not torch.compiler.is_compiling() and _falling_back.get()


def fall_back(reason: str, *arguments: Any, **options: Any) -> Tensor:
    if torch.compiler.is_compiling():
        return PYTORCH_SDPA(*arguments, **options)
    start, token = time.perf_counter_ns(), _falling_back.set(True)
    try:
        out = PYTORCH_SDPA(*arguments, **options)
    finally:
        _falling_back.reset(token)
    _core.count_fallback(reason, _num_tokens(out), time.perf_counter_ns() - start)
    return out


def _num_tokens(out: Tensor) -> int:
    """0 where the sizes are ragged or symbolic."""
    if type(out) is not Tensor or out.is_nested or torch.jit.is_tracing():
        return 0
    shape = out.shape
    return math.prod(shape[:-3]) * shape[-2]
