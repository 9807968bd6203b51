"""The module `torch.npu`, and what else makes "npu" a device for PyTorch."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.overrides import _get_current_function_mode_stack
from torch.utils import backend_registration

from splitfuse.ascend import _graphs, _memory, _streams
from splitfuse.ascend._placement import NpuOnCpu
from splitfuse.ascend._recorder import has_device_kernel
from splitfuse.ascend._settings import current

_DEVICES = {"A2": ("Ascend910B3", 223), "310P": ("Ascend310P3", 202)}  # Name and SoC version.

_thread = threading.local()


def set_device(device: object = 0) -> None:
    """Makes the name "npu" work on the calling thread. Every index means the CPU."""
    if not getattr(_thread, "active", False):
        NpuOnCpu().__enter__()
        _thread.active = True


@contextmanager
def _use_device(device: object) -> Iterator[None]:
    yield


def _do_nothing(*args: object, **kwargs: object) -> None:
    """Stands for calls that manage the device's memory, generators and compiler."""


def pick(module: ModuleType, names: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in names.split()}


# What the submodules of `torch.npu` hold. It holds the same itself.
SUBMODULES = {
    "streams": pick(_streams, "Stream Event ExternalEvent"),
    "graphs": pick(
        _graphs,
        """NPUGraph graph graph_pool_handle is_current_stream_capturing make_graphed_callables
        graph_task_group_begin graph_task_group_end
        graph_task_update_begin graph_task_update_end""",
    ),
}


def module_contents() -> dict[str, object]:
    """What `torch.npu` holds."""
    idle = ("empty_cache", "manual_seed", "manual_seed_all", "set_compile_mode")
    return {
        **SUBMODULES["streams"],
        **SUBMODULES["graphs"],
        **pick(_streams, "current_stream default_stream set_stream stream synchronize"),
        **pick(_memory, "mem_get_info memory_allocated max_memory_allocated memory_stats"),
        **dict.fromkeys(idle, _do_nothing),
        "memory_reserved": _memory.memory_allocated,
        "reset_peak_memory_stats": _memory.reset_peak_memory_stats,
        "config": SimpleNamespace(allow_internal_format=False),
        "set_device": set_device,
        "device": _use_device,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "_is_in_bad_fork": lambda: False,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda device=None: _DEVICES[current.chip][0],
        "get_soc_version": lambda: _DEVICES[current.chip][1],
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }


def _run_device_kernel(operator: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the CPU kernel of any operator that has none."""
    if not has_device_kernel(operator):
        raise NotImplementedError(f"{operator} has a kernel for neither the CPU nor the NPU")
    # Compiled code runs without the hook, but the kernel may name the device.
    has_hook = any(isinstance(mode, NpuOnCpu) for mode in _get_current_function_mode_stack())
    keys = torch._C.DispatchKeySet(DispatchKey.PrivateUse1)
    with torch._C._EnableTorchFunction(), nullcontext() if has_hook else NpuOnCpu():
        return operator.redispatch(keys, *args, **kwargs)


def _to_npu(self: Any, device: object = None, non_blocking: bool = False) -> Any:
    return self.to("npu")


def register(module: object) -> torch.library.Library:
    """Teaches PyTorch the device for good, with `module` as `torch.npu`. Keep the result alive."""
    # Renaming the backend alone would break torch.compile, even for CPU tensors.
    setup = getattr(backend_registration, "_setup_privateuseone_for_python_backend", None)
    if setup is None:
        raise RuntimeError(
            f"install() needs Python device backends, which PyTorch {torch.__version__} lacks"
        )
    setup("npu", module)
    for owner in (Tensor, torch.nn.Module):
        owner.npu = _to_npu  # type: ignore[union-attr]
    Tensor.is_npu = property(lambda self: self.device is _memory.REPORTED_DEVICE)  # type: ignore[attr-defined]
    library = torch.library.Library("_", "IMPL")
    library.fallback(_run_device_kernel, "CPU")
    return library
