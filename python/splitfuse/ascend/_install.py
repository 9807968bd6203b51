"""Makes `torch_npu` and its operator namespaces resolve to this package."""

import sys
from collections.abc import Mapping
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any, NoReturn

import torch

from splitfuse.ascend import _compiler, _device
from splitfuse.ascend._graphs import TaskGroup
from splitfuse.ascend._library import define
from splitfuse.ascend._operator import Operator
from splitfuse.ascend._selected_keys import VLLM_ASCEND_OPERATORS
from splitfuse.ascend._settings import Settings, current

_ORIGIN = "splitfuse.ascend"

# Codes for element types that code names while it is imported. No operator here takes them.
_TYPE_CODES = {"hifloat8": 290, "float8_e8m0fnu": 293, "float4_e2m1fn_x2": 296}


class _UnavailableError(AttributeError, NotImplementedError):
    """An AttributeError, so that `hasattr` still tells which operators exist."""


def _new_module(name: str, contents: Mapping[str, object]) -> ModuleType:
    def refuse(attribute: str) -> NoReturn:
        raise _UnavailableError(
            f"{name}.{attribute} is not supported: {_ORIGIN} provides the attention and KV cache "
            "operators only, without the fused prologues, the ring operators or quantised matrices"
        )

    module = module_from_spec(ModuleSpec(name, None, origin=_ORIGIN, is_package=True))
    vars(module).update(contents, __getattr__=refuse)
    sys.modules[name] = module
    return module


def _operators(namespace: str) -> dict[str, Operator[..., Any]]:
    return {
        name: value
        for name, value in vars(sys.modules[_ORIGIN]).items()
        if isinstance(value, Operator) and value.namespace == namespace
    }


def _refuse_real_package(name: str) -> None:
    imported = sys.modules.get(name)
    spec = getattr(imported, "__spec__", None) if imported else find_spec(name)
    origin = getattr(spec, "origin", None)
    if (imported or spec) and origin != _ORIGIN:
        raise RuntimeError(
            f"install() will not replace the {name} that is already installed "
            f"({origin or imported or spec}). Call the operators in {_ORIGIN} directly instead"
        )


def _add_torchair() -> None:
    if "torchair" in sys.modules or find_spec("torchair"):
        return  # The program has a stand-in of its own.
    scope = _device.pick(_compiler, "super_kernel npu_stream_switch npu_wait_tensor")
    contents = _device.pick(_compiler, "CompilerConfig get_npu_backend patch_for_hcom")
    _new_module("torchair", {**contents, "scope": _new_module("torchair.scope", scope)})


@cache
def _install_once() -> list[torch.library.Library]:
    """The cache also keeps the libraries alive, and with them their operators."""
    submodules = {
        name: _new_module(f"torch_npu.npu.{name}", contents)
        for name, contents in _device.SUBMODULES.items()
    }
    device = _new_module("torch_npu.npu", _device.module_contents() | submodules)
    libraries = [_device.register(device)]
    atb = _operators("atb")
    internals = {"_weak_ref_tensor": torch.Tensor.detach, "_NPUTaskGroupHandle": TaskGroup}
    _new_module(
        "torch_npu",
        {
            **_operators("npu"),
            **atb,
            **_TYPE_CODES,
            "__version__": torch.__version__.partition("+")[0],
            "npu": device,
            "atb": _new_module("torch_npu.atb", atb),
            "_C": _new_module("torch_npu._C", internals),
        },
    )
    _new_module("omni_custom_ops", _operators("custom"))
    _add_torchair()
    _compiler.wrap_backends()
    operators = [*_operators("npu").values(), *atb.values(), *_operators("custom").values()]
    return libraries + define([*operators, *VLLM_ASCEND_OPERATORS])


def install(chip: str = "A2", cann_version: str = "8.3.RC1", *, strict: bool = False) -> ModuleType:
    """Lets code written for an Ascend NPU run on the CPU, and returns the `torch_npu` stand-in.

    It lasts as long as the process. Calling it again changes the chip ("A2" or "310P"),
    `torch.version.cann` and strict mode. It refuses to hide a real `torch_npu`.
    """
    Settings().change(chip, strict)  # Checks them before anything is patched.
    for name in ("torch_npu", "omni_custom_ops"):
        _refuse_real_package(name)
    _install_once()
    current.change(chip, strict)
    torch.version.cann = cann_version  # type: ignore[attr-defined]
    _device.set_device()
    return sys.modules["torch_npu"]
