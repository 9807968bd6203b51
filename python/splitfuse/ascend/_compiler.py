"""The device under `torch.compile`, and `torchair`, whose settings and scopes change no result."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from splitfuse._inductor import keep_storage_offsets
from splitfuse.ascend import _streams
from splitfuse.ascend._memory import is_on_device, mark_on_device, tensors_in

Function = Callable[..., Any]


def _run_compiled(compiled: Function, graph: torch.fx.GraphModule, *arguments: Any) -> Any:
    inputs = tensors_in(arguments)
    with torch._C.DisableTorchFunction():
        on_device = any(map(is_on_device, inputs))
    if not on_device:
        return compiled(*arguments)
    if not _streams.current_stream().query():
        with _streams.queue_behind_paused_work():
            return graph(*arguments)
    results = compiled(*arguments)
    with torch._C.DisableTorchFunction():
        mark_on_device(results, inputs)
    return results


def wrap_backends() -> None:
    """Compiled code bypasses the hook that places results, so every backend's code is wrapped."""

    def wrap(compile_graph: Function) -> Function:
        def compile_and_wrap(self: object, graph: Any, *args: Any, **kwargs: Any) -> Function:
            if isinstance(self, torch._TorchCompileInductorWrapper):
                keep_storage_offsets()
            compiled = compile_graph(self, graph, *args, **kwargs)
            return lambda *arguments: _run_compiled(compiled, graph, *arguments)

        return compile_and_wrap

    for backends in (torch._TorchCompileWrapper, torch._TorchCompileInductorWrapper):
        backends.__call__ = wrap(backends.__call__)  # type: ignore[method-assign]


class CompilerConfig:
    """Takes any setting, at any depth."""

    def __getattr__(self, name: str) -> "CompilerConfig":
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, CompilerConfig())


def _run_as_traced(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Function:
    return graph.forward


def get_npu_backend(*, compiler_config: CompilerConfig | None = None) -> Function:
    """A backend that runs the traced graph one operator at a time, with caches in place."""
    return _run_as_traced


def patch_for_hcom() -> None:
    """PyTorch traces the CPU's collectives by itself."""


def super_kernel(scope: str, options: str | None = None) -> AbstractContextManager[None]:
    return nullcontext()


def npu_stream_switch(stream_tag: str, stream_priority: int = 0) -> AbstractContextManager[None]:
    return nullcontext()


def npu_wait_tensor(self: Tensor, dependency: Tensor) -> Tensor:
    return self
