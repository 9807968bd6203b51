"""The operators' entries in `torch.ops`, in a form that graphs and compilers can follow.

Neither can follow an operator that returns its own arguments, as many of these do. So while one is
watching, an entry allocates its results, and then has a kernel that returns nothing fill them.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.library import Library

from splitfuse.ascend._memory import tensors_in
from splitfuse.ascend._operator import Operator, is_tracing
from splitfuse.ascend._recorder import KERNELS

AnyOperator = Operator[..., Any]


def _new_tensors(results: Any, *arguments: Any) -> list[Tensor]:
    given = set(map(id, tensors_in(*arguments)))
    return [tensor for tensor in tensors_in(results) if id(tensor) not in given]


def _fill(operator: AnyOperator, results: list[Tensor], /, *args: Any, **kwargs: Any) -> None:
    values = operator.invoke(operator.function, args, kwargs)
    for result, value in zip(results, _new_tensors(values, args, *kwargs.values()), strict=True):
        result.copy_(value)


def _define_kernel(operator: AnyOperator, library: Library) -> Callable[..., None]:
    name = operator.__name__.replace(".", "_")
    if operator.namespace == "_C_ascend":  # Its operators have namesakes in `npu`.
        name += "_of_vllm_ascend"
    library.define(
        f"{name}(Tensor(results!)[] results, {operator.schema_arguments()}) -> ()",
        tags=(torch.Tag.pt2_compliant_tag,),
    )
    library.impl(name, partial(_fill, operator), "CPU")
    torch.library.register_fake(f"{KERNELS}::{name}", lambda *args, **kwargs: None, lib=library)
    return getattr(getattr(torch.ops, KERNELS), name).default


def _enter(
    operator: AnyOperator, kernel: Callable[..., None] | None, /, *args: Any, **kwargs: Any
) -> Any:
    with torch._C.DisableTorchFunction():
        if not is_tracing() and not any(tensor.is_meta for tensor in tensors_in(args)):
            return operator.run_now(*args, **kwargs)
        if kernel is None or operator.allocate is None:
            return operator.invoke(operator.function, args, kwargs)
        arguments = operator.__signature__.bind(*args, **kwargs)
        arguments.apply_defaults()
        results = operator.invoke(operator.allocate, (), arguments.arguments)
        kernel(_new_tensors(results, args, *kwargs.values()), *args, **kwargs)
        return results


def define(operators: Iterable[AnyOperator]) -> list[Library]:
    """Registers each operator and its `.out` form, for as long as the result lives."""
    libraries = {KERNELS: Library(KERNELS, "DEF")}
    for operator in operators:
        if operator.namespace not in libraries:
            libraries[operator.namespace] = Library(operator.namespace, "FRAGMENT")
        library = libraries[operator.namespace]
        for form in filter(None, (operator, getattr(operator, "out", None))):
            kernel = _define_kernel(form, libraries[KERNELS]) if form.allocate else None
            library.define(form.schema(), tags=(torch.Tag.pt2_compliant_tag,))
            library.impl(form.__name__, partial(_enter, form, kernel), "CompositeImplicitAutograd")
            name, _, overload = form.__name__.partition(".")
            packet = getattr(getattr(torch.ops, form.namespace), name)
            form.overload = getattr(packet, overload or "default")
    return list(libraries.values())
