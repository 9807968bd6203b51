"""The device name "npu" and the module `torch.npu`, over CPU tensors."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default_device
from torch.utils import backend_registration

from splitfuse.ascend import _streams
from splitfuse.ascend._settings import current

_DEVICES = {"A2": ("Ascend910B3", 223), "310P": ("Ascend310P3", 202)}  # Name and SoC version.

_thread = threading.local()


def _is_npu(device: object) -> bool:
    if isinstance(device, torch.device):
        return device.type == "npu"
    # A bare index means the accelerator.
    return type(device) is int or (isinstance(device, str) and device.partition(":")[0] == "npu")


class _NpuOnCpu(TorchFunctionMode):
    """Sends whatever asks for the NPU to the CPU, where there is nothing to pin."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is Tensor.pin_memory:
            return args[0]
        if func is torch.device:
            return func(*args, **(kwargs or {}))
        kwargs = dict(kwargs or {})
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        device = kwargs.get("device")
        default = default_device.CURRENT_DEVICE
        if device is None and default and func in default_device._device_constructors():
            device = default
        if _is_npu(device):
            kwargs["device"] = "cpu"
        if func is Tensor.to and len(args) > 1 and _is_npu(args[1]):
            args = (args[0], "cpu", *args[2:])
        elif func is torch._C._nn._parse_to and args and _is_npu(args[0]):  # Module.to
            args = ("cpu", *args[1:])
        return func(*args, **kwargs)


def set_device(device: object = 0) -> None:
    """Makes the name "npu" work on the calling thread. Every index means the CPU."""
    if not getattr(_thread, "active", False):
        _NpuOnCpu().__enter__()
        _thread.active = True


@contextmanager
def _use_device(device: object) -> Iterator[None]:
    yield


def _do_nothing(*args: object, **kwargs: object) -> None:
    """Stands for calls that wait for the device or manage its memory and generators."""


def module_contents() -> dict[str, object]:
    """What `torch.npu` holds."""
    from_streams = (
        *("Event", "ExternalEvent", "Stream", "current_stream", "default_stream", "set_stream"),
        *("stream", "NPUGraph", "graph", "make_graphed_callables", "graph_task_group_begin"),
        *("graph_task_group_end", "graph_task_update_begin", "graph_task_update_end"),
    )
    idle = ("synchronize", "empty_cache", "manual_seed", "manual_seed_all")
    return {
        **{name: getattr(_streams, name) for name in from_streams},
        **dict.fromkeys(idle, _do_nothing),
        "set_device": set_device,
        "device": _use_device,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "_is_in_bad_fork": lambda: False,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda device=None: _DEVICES[current.chip][0],
        "get_soc_version": lambda: _DEVICES[current.chip][1],
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }


def register(module: object) -> None:
    """Teaches PyTorch the device name for good, with `module` as `torch.npu`."""
    # Renaming the backend alone would break torch.compile, even for CPU tensors.
    setup = getattr(backend_registration, "_setup_privateuseone_for_python_backend", None)
    if setup is None:
        raise RuntimeError(
            f"install() needs Python device backends, which PyTorch {torch.__version__} lacks"
        )
    setup("npu", module)
    for owner in (Tensor, torch.nn.Module):
        owner.npu = lambda self, device=None, non_blocking=False: self  # type: ignore[union-attr]
