"""The device name "npu": a hook on every PyTorch call that decides where its results are."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils import _device as default_device
from torch.utils._python_dispatch import _disable_current_modes

from splitfuse.ascend import _streams
from splitfuse.ascend._memory import (
    REPORTED_DEVICE,
    is_on_device,
    mark_on_device,
    storage_of,
    tensors_in,
)
from splitfuse.ascend._recorder import active_recorder

Function = Callable[..., Any]

_GET_DEVICE = Tensor.device.__get__  # type: ignore[attr-defined]
_PARSE_TO = torch._C._nn._parse_to  # `Module.to` hands its result on to `Tensor.to`.
# Their result has the values of their first argument, and may share its memory.
_MOVES = {Tensor.to, Tensor.cpu, Tensor.type_as, torch.as_tensor, torch.asarray, torch.tensor}
# Signs that a tensor's values are read without an operator, and who reads them.
_READERS = {
    Tensor.tolist: "tolist()",
    Tensor.numpy: "numpy()",
    Tensor.__array__: "NumPy",
    Tensor.__dlpack__: "DLPack",
    Tensor.__repr__: "printing a tensor",
    # The core asks this of every tensor that it takes, but only once of those in a `Batch`.
    Tensor.is_neg: "a direct call of splitfuse, unlike torch.ops.splitfuse,",
}


def _is_npu(device: object) -> bool:
    if isinstance(device, torch.device):
        return device.type == "npu" or device is REPORTED_DEVICE
    if isinstance(device, str):
        return device.partition(":")[0] == "npu"
    return type(device) is int  # A bare index means the accelerator.


def _redirect(
    func: Function, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any], bool | None]:
    """The arguments for the CPU, and whether the call named the NPU, if it named a device."""
    kwargs = dict(kwargs)
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    place = 0 if func is _PARSE_TO else 1 if func is Tensor.to else len(args)
    if place < len(args) and isinstance(args[place], torch.device | str | int):
        if _is_npu(args[place]):
            return (*args[:place], "cpu", *args[place + 1 :]), kwargs, True
        return args, kwargs, False

    device = kwargs.get("device")
    default = default_device.CURRENT_DEVICE
    if device is None and default and func in default_device._device_constructors():
        device = default
    if _is_npu(device):
        return args, {**kwargs, "device": "cpu"}, True
    return args, kwargs, None if device is None and func is not Tensor.cpu else False


def _move(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Between host and device, so always a copy."""
    result = func(*args, **kwargs)
    sources = tensors_in(args, *kwargs.values())
    shares_memory = not sources or storage_of(result) is storage_of(sources[0])
    return result.clone() if shares_memory and func is not torch.tensor else result


class NpuOnCpu(TorchFunctionMode):
    """Sends whatever asks for the NPU to the CPU, and marks the results as device tensors."""

    def __torch_function__(
        self,
        func: Function,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is Tensor.pin_memory:
            return args[0]
        if func is torch.device:
            return args[0] if args and args[0] is REPORTED_DEVICE else func(*args, **(kwargs or {}))
        args, kwargs, to_device = _redirect(func, args, kwargs or {})
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if func is _PARSE_TO and (to_device or any(map(is_on_device, tensors_in(args)))):
            return REPORTED_DEVICE, *func(*args, **kwargs)[1:]
        return self._place(func, types, args, kwargs, to_device)

    def _place(
        self,
        func: Function,
        types: Sequence[type],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        to_device: bool | None,
    ) -> Any:
        inputs = tensors_in(*args, *kwargs.values())
        with torch._C.DisableTorchFunction():
            if func in _MOVES and inputs:
                from_device = is_on_device(inputs[0])
                if to_device is None and func in (Tensor.to, Tensor.type_as):
                    to_device = is_on_device(inputs[-1])
            else:
                from_device = any(map(is_on_device, inputs))
        to_device = from_device if to_device is None else to_device
        if not from_device and not to_device:
            return self._call(func, types, args, kwargs)
        if func == _GET_DEVICE:
            return REPORTED_DEVICE

        recorder = active_recorder()
        if recorder is None and not _streams.current_stream().query():
            with _streams.queue_behind_paused_work():
                return self._place(func, types, args, kwargs, to_device)
        crosses = func in _MOVES and from_device != to_device
        if recorder and (func in _READERS or (crosses and from_device)):
            recorder.check_read(_READERS.get(func, f"{func.__name__}()"))
        if recorder and from_device != to_device:
            with _disable_current_modes():
                result = _move(func, args, kwargs) if crosses else func(*args, **kwargs)
        else:
            result = _move(func, args, kwargs) if crosses else self._call(func, types, args, kwargs)
        if to_device:
            with torch._C.DisableTorchFunction():
                mark_on_device(result, inputs)
                if recorder and not from_device and tensors_in(result):
                    recorder.add_creation(func, args, kwargs, result)
        return result

    def _call(
        self, func: Function, types: Sequence[type], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if isinstance(func, OpOverload | OpOverloadPacket):
            with self:  # Its kernel may be Python that was written for the device.
                return redispatch_function(func, types, args, kwargs)
        return func(*args, **kwargs)
