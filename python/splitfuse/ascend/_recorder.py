"""Records the operators that are called on device tensors, without running them."""

import math
import threading
from collections.abc import Callable, MutableSequence, Sequence
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map, tree_map_only

from splitfuse.ascend._memory import is_on_device, mark_on_device, storage_of, tensors_in

Task = Callable[[], None]

# The namespace in `torch.ops` of the operators that do this package's work in a graph.
KERNELS = "splitfuse_ascend"
_COLLECTIVES = "c10d"


def _bind(value: Any) -> Any:
    """A device tensor by its memory, and anything else by its value."""
    if isinstance(value, Tensor):
        return value.detach() if is_on_device(value) else value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value


class Launch:
    """One recorded call. Running it puts the results into the tensors that stood for them."""

    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: Any, results: Sequence[Tensor] = ()
    ) -> None:
        self.name = getattr(function, "__name__", repr(function)).removesuffix(".default")
        self._function = function
        self._args, self._kwargs = tree_map(_bind, (tuple(args), kwargs))
        self._results = [result.detach() for result in results]
        self._tensors = tensors_in(self._args, self._results, *self._kwargs.values())
        self._addresses = [tensor.data_ptr() for tensor in self._tensors]

    def __call__(self) -> None:
        if [tensor.data_ptr() for tensor in self._tensors] != self._addresses:
            raise RuntimeError(
                f"the memory of a tensor of {self.name} has moved since it was captured, as after "
                "resize_. An NPU would use the old address: capture the graph again"
            )
        returned = self._function(*self._args, **self._kwargs)
        for result, value in zip(self._results, tensors_in(returned), strict=False):
            if result.shape != value.shape:
                raise RuntimeError(
                    f"a result of {self.name} has shape {list(value.shape)}, but had shape "
                    f"{list(result.shape)} when it was captured"
                )
            if not result.is_set_to(value):
                result.copy_(value)
        if getattr(self._function, "namespace", None) == _COLLECTIVES:
            work = returned[-1] if isinstance(returned, tuple) else returned
            if work is not None:
                torch.distributed.Work.unbox(work).wait()


def _has_kernel(operator: OpOverload, key: DispatchKey) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


def has_device_kernel(operator: OpOverload) -> bool:
    return _has_kernel(operator, DispatchKey.PrivateUse1)


def _calls_other_operators(operator: OpOverload) -> bool:
    """Whether its kernel is code that a device runs on the host, so that its calls are recorded."""
    if _has_kernel(operator, DispatchKey.CPU):
        return False
    return operator.namespace != "aten" or _has_kernel(
        operator, DispatchKey.CompositeImplicitAutograd
    )


def _written_by(operator: OpOverload, args: Any, kwargs: Any) -> list[Tensor]:
    parameters = operator._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False), **kwargs)
    is_collective = operator.namespace == _COLLECTIVES  # Their schemas do not say.
    return tensors_in(*(given.get(p.name) for p in parameters if p.is_write or is_collective))


def _rehearse(operator: OpOverload, args: Any, kwargs: Any, device: str) -> Any:
    """Runs `operator` on zeros on `device`, and returns device tensors like its results."""
    originals: dict[int, Tensor] = {}

    def stand_in(tensor: Tensor) -> Tensor:
        zeros = torch.zeros_like(tensor, device=device)
        originals[id(zeros)] = tensor
        return zeros

    def result_like(tensor: Tensor) -> Tensor:
        if (original := originals.get(id(tensor))) is not None:
            return original if original.shape == tensor.shape else original.resize_(tensor.shape)
        result = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        mark_on_device(result)
        # NaN shows a result that is used before the first replay.
        return result.fill_(math.nan if result.is_floating_point() else 0)

    args, kwargs = tree_map_only(Tensor, stand_in, (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = device
    return tree_map_only(Tensor, result_like, operator(*args, **kwargs))


def _allocate_results(operator: OpOverload, args: Any, kwargs: Any) -> Any:
    # On the CPU its spare results are empty, which the kernel that only finds shapes does not know.
    if operator is torch.ops.aten.native_batch_norm.default:
        return _rehearse(operator, args, kwargs, "cpu")
    try:
        return _rehearse(operator, args, kwargs, "meta")
    except RuntimeError as error:
        if torch.Tag.dynamic_output_shape in operator.tags:
            raise RuntimeError(
                f"{operator} cannot be recorded, as the size of its result depends on device values"
            ) from error
    # The kernel that only finds shapes may be missing, or refuse what the real one takes.
    return _rehearse(operator, args, kwargs, "cpu")


def _finished_collective(operator: OpOverload, args: Any) -> Any:
    """What a collective returns: its first argument, a handle to wait on, or both."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(tensors_in(args[0]))
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return (args[0], work) if len(operator._schema.returns) == 2 else work


class _ThreadState(threading.local):
    recorder: "Recorder | None" = None


_state = _ThreadState()


def active_recorder() -> "Recorder | None":
    return _state.recorder


class Recorder(TorchDispatchMode):
    """Between `start` and `stop`, this thread's work for the device is appended to `tasks`.

    With a `read_error`, which says why, the host cannot read a device value meanwhile.
    """

    def __init__(self, tasks: MutableSequence[Task], read_error: str | None) -> None:
        super().__init__()
        self.tasks = tasks
        self._read_error = read_error
        self._temporaries: WeakSet[torch.UntypedStorage] = WeakSet()

    def start(self) -> None:
        self.__enter__()
        _state.recorder = self

    def stop(self) -> None:
        _state.recorder = None
        self.__exit__(None, None, None)

    def check_read(self, name: str) -> None:
        if self._read_error is not None:
            raise RuntimeError(f"{name} reads a device value on the host {self._read_error}")

    def add_creation(
        self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any
    ) -> None:
        """Records a call that made `result`, on the device, from no device tensor."""
        if "empty" not in getattr(function, "__name__", ""):
            with _disable_current_modes():
                self.tasks.append(Launch(function, args, kwargs, tensors_in(result)))

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _calls_other_operators(func):
            key = DispatchKey.PrivateUse1 if has_device_kernel(func) else DispatchKey.CPU
            with self:
                return func.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)
        with torch._C.DisableTorchFunction():
            if func.is_view or torch.Tag.inplace_view in func.tags:
                return func(*args, **kwargs)
            if not any(map(is_on_device, tensors_in(args, *kwargs.values()))):
                return self._run_on_host(func, args, kwargs)
            if torch.Tag.data_dependent_output in func.tags:
                self.check_read("item(), or a use of a tensor as a number or a condition,")
                return func(*args, **kwargs)
            return self._record(func, args, kwargs)

    def _run_on_host(self, operator: OpOverload, args: Any, kwargs: Any) -> Any:
        if operator.namespace == KERNELS:
            raise RuntimeError(
                f"{operator.overloadpacket.__name__} got only host tensors, which a graph cannot "
                "bind: move them to the device with .npu()"
            )
        results = operator(*args, **kwargs)
        if not operator._schema.is_mutable:
            self._temporaries.update(
                s for t in tensors_in(results) if (s := storage_of(t)) is not None
            )
        return results

    def _record(self, operator: OpOverload, args: Any, kwargs: Any) -> Any:
        for tensor in _written_by(operator, args, kwargs):
            if not is_on_device(tensor):
                self._move_to_device(operator, tensor)
        if not operator._schema.returns:
            self.tasks.append(Launch(operator, args, kwargs))
            return None
        if operator.namespace == _COLLECTIVES:
            self.tasks.append(Launch(operator, args, kwargs))
            return _finished_collective(operator, args)
        results = _allocate_results(operator, args, kwargs)
        if "empty" not in operator.name():
            self.tasks.append(Launch(operator, args, kwargs, tensors_in(results)))
        return results

    def _move_to_device(self, operator: OpOverload, tensor: Tensor) -> None:
        """PyTorch's own code, and traced code, make their temporaries on the plain `cpu`."""
        storage = tensor.untyped_storage()
        if storage not in self._temporaries:
            raise RuntimeError(
                f"{operator.overloadpacket.__name__} writes device values to a host tensor, which "
                "a graph cannot do: move that tensor to the device with .npu()"
            )
        memory = torch.empty(0, dtype=torch.uint8).set_(storage)
        initial = memory.clone()
        mark_on_device(memory)
        self.tasks.append(Launch(Tensor.copy_, (memory, initial), {}))
