"""Which tensors count as being on the device, and how much memory they hold.

All memory is the CPU's. A device tensor is one whose storage carries a mark, so its views have the
mark too. Call these functions with `__torch_function__` off, or from inside it.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor

# The `device` of a device tensor. It equals any other `cpu`, but this very object means the NPU, so
# that `torch.empty(..., device=query.device)` lands beside `query`.
REPORTED_DEVICE = torch.device("cpu")


@dataclass
class _Usage:
    current: int = 0
    peak: int = 0


_usage = _Usage()


class _Allocation:
    """The mark. It lives as long as its storage, and counts the bytes meanwhile."""

    def __init__(self, num_bytes: int) -> None:
        self._num_bytes, self._usage = num_bytes, _usage
        _usage.current += num_bytes
        _usage.peak = max(_usage.peak, _usage.current)

    def __del__(self) -> None:
        self._usage.current -= self._num_bytes


def tensors_in(*values: Any) -> list[Tensor]:
    """The tensors among some arguments or results, in order."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple) or (
            # A list of numbers may be long.
            isinstance(value, list) and value and not isinstance(value[0], int | float)
        ):
            found += tensors_in(*value)
    return found


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    while is_functorch_wrapped_tensor(tensor):
        tensor = get_unwrapped(tensor)
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def is_on_device(tensor: Tensor) -> bool:
    return hasattr(storage_of(tensor), "_npu_allocation")


def mark_on_device(results: Any, inputs: Iterable[Tensor] = ()) -> None:
    """Makes device tensors of `results`, except those in the memory of `inputs`."""
    for tensor in tensors_in(results):
        storage = storage_of(tensor)
        if storage is None or hasattr(storage, "_npu_allocation"):
            continue
        if all(storage is not storage_of(given) for given in inputs):
            storage._npu_allocation = _Allocation(storage.nbytes())  # type: ignore[attr-defined]


def mem_get_info(device: object = None) -> tuple[int, int]:
    """The machine's free and total bytes."""
    page = os.sysconf("SC_PAGE_SIZE")
    return os.sysconf("SC_AVPHYS_PAGES") * page, os.sysconf("SC_PHYS_PAGES") * page


def memory_allocated(device: object = None) -> int:
    return _usage.current


def max_memory_allocated(device: object = None) -> int:
    return _usage.peak


def reset_peak_memory_stats(device: object = None) -> None:
    _usage.peak = _usage.current


def memory_stats(device: object = None) -> dict[str, int]:
    """Nothing is cached, so what is reserved is what is allocated."""
    return {
        f"{kind}_bytes.all.{moment}": num_bytes
        for kind in ("allocated", "reserved")
        for moment, num_bytes in vars(_usage).items()
    }
