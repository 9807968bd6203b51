"""What all operators share: a schema, argument checks, and errors in the operator's own words."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Generic, ParamSpec, TypeVar, get_args, get_origin

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitfuse.ascend._graphs import note_task
from splitfuse.ascend._memory import is_on_device, mark_on_device, tensors_in
from splitfuse.ascend._streams import current_stream

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

Integers = Sequence[int] | Tensor | NDArray[np.integer[Any]]

# The second argument of Annotated is the type in the operator's torch schema.
IntegerList = Annotated[Integers | None, "SymInt[]?"]
IntegerTensor = Annotated[Integers, "Tensor"]
OptionalIntegerTensor = Annotated[Integers | None, "Tensor?"]
Output = Annotated[Tensor, "Tensor({}!)"]
OptionalOutput = Annotated[Tensor | None, "Tensor({}!)?"]
OptionalOutputs = Annotated[Sequence[Tensor] | None, "Tensor({}!)[]?"]

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Sequence[Tensor]: "Tensor[]",
    int: "int",
    int | None: "int?",
    float: "float",
    bool: "bool",
    str: "str",
    str | None: "str?",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
    None: "()",
}

# What a direct call must pass. Calls through torch.ops are checked against the schema.
_PYTHON_TYPES: dict[Any, tuple[type, ...]] = {
    Tensor: (Tensor,),
    Output: (Tensor,),
    Tensor | None: (Tensor, type(None)),
    OptionalOutput: (Tensor, type(None)),
    Sequence[Tensor]: (list, tuple),
    OptionalOutputs: (list, tuple, type(None)),
    int: (int, np.integer),
    str: (str,),
}


class OperatorError(RuntimeError, ValueError):
    """A refused call: a RuntimeError as on an NPU, and a ValueError as elsewhere in splitfuse."""


def refuse_given(reason: str, **arguments: object) -> None:
    """Raises for the first of `arguments` that is not None."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} must be left out: {reason}")


def is_tracing() -> bool:
    """Whether a graph or a compiler is watching this thread's operators."""
    return torch._C._len_torch_dispatch_stack() > 0


def _schema_type(annotation: Any) -> str:
    if get_origin(annotation) is Annotated:
        return str(get_args(annotation)[1])
    if get_origin(annotation) is tuple:
        return f"({', '.join(map(_schema_type, get_args(annotation)))})"
    return _SCHEMA_TYPES[annotation]


class Operator(Generic[P, R]):
    """A function under an NPU operator's name.

    Shared code and the core call some arguments by other names. `renames` maps those to the
    operator's own in every error message.

    A function that calls the core, or reads a tensor's values, is opaque to graphs and compilers.
    Unless it returns nothing, `allocates` must tell them the shapes of its results. Any other
    function is traced as the PyTorch code that it is.
    """

    def __init__(
        self,
        name: str,
        function: Callable[P, R],
        *,
        namespace: str,
        signature: inspect.Signature | None = None,
        renames: Mapping[str, str] | None = None,
    ) -> None:
        self.__name__ = name
        self.__doc__ = function.__doc__
        self.__signature__ = signature or inspect.signature(function)
        self.namespace = namespace
        self.function = function
        self.allocate: Callable[..., Any] | None = None
        if self.__signature__.return_annotation is None:
            self.allocate = lambda **arguments: None
        self.overload: Callable[..., R] | None = None  # Its entry in `torch.ops`, once installed.
        self._renames = {"q": "query", "page_table": "block_table", **(renames or {})}
        parameters = self.__signature__.parameters.values()
        self._types = {p.name: _PYTHON_TYPES.get(p.annotation, (object,)) for p in parameters}
        self._required = [p.name for p in parameters if p.default is p.empty]
        self._positional = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY]
        self._lists = [p.name for p in parameters if p.annotation == IntegerList]
        self._tensors = [
            p.name for p in parameters if p.annotation in (IntegerTensor, OptionalIntegerTensor)
        ]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if self.overload is not None and torch.compiler.is_dynamo_compiling():
            return self.overload(**self._as_in_schema(args, kwargs))
        self._check_arguments(args, kwargs)
        if self.overload is not None and (is_tracing() or not current_stream().query()):
            return self.overload(**self._as_in_schema(args, kwargs))
        return self.run_now(*args, **kwargs)

    def run_now(self, *args: Any, **kwargs: Any) -> R:
        if not self.__name__.endswith(("workspace", "infer_output")):  # They launch nothing.
            note_task(self.__name__)
        return self.invoke(self.function, args, kwargs)

    def invoke(self, function: Callable[..., R], args: Any, kwargs: Any) -> R:
        """Calls a part of this operator. The results are on the device if an argument is."""
        # The hook behind the device name "npu" would otherwise run for every `.shape`.
        with torch._C.DisableTorchFunction():
            try:
                results = function(*args, **kwargs)
            except (ValueError, TypeError) as error:
                message = re.sub(r"\w+", lambda w: self._renames.get(w[0], w[0]), str(error))
                raise OperatorError(f"{self.__name__}: {message}") from None
            if self.overload is not None:
                inputs = tensors_in(*args, *kwargs.values())
                if any(map(is_on_device, inputs)):
                    mark_on_device(results, inputs)
            return results

    def allocates(self, allocate: F) -> F:
        """Registers a function that takes every argument by name, and returns unfilled results."""
        self.allocate = allocate
        return allocate

    def alias(self, namespace: str, **defaults: Any) -> "Operator[..., R]":
        """The same operator in another namespace, where some defaults may differ."""
        function: Callable[..., R] = partial(self.function, **defaults)
        other = Operator(self.__name__, function, namespace=namespace, renames=self._renames)
        other.allocate = self.allocate
        return other

    def __repr__(self) -> str:
        return f"<splitfuse.ascend operator {self.__name__}>"

    def schema_arguments(self) -> str:
        """The parameters as `torch.library` writes them."""
        entries: list[str] = []
        for index, parameter in enumerate(self.__signature__.parameters.values()):
            if index == len(self._positional):
                entries.append("*")
            entry = f"{_schema_type(parameter.annotation).format(f'a{index}')} {parameter.name}"
            if parameter.default is not parameter.empty:
                entry += f"={parameter.default!r}"
            entries.append(entry)
        return ", ".join(entries)

    def schema(self) -> str:
        returns = _schema_type(self.__signature__.return_annotation)
        return f"{self.__name__}({self.schema_arguments()}) -> {returns}"

    def _as_in_schema(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A direct call takes lengths in any container, but a schema names one."""
        given = {**dict(zip(self._positional[: len(args)], args, strict=True)), **kwargs}
        for name, value in given.items():
            if name in self._lists and isinstance(value, Tensor | np.ndarray):
                given[name] = value.tolist()
            elif name in self._tensors and value is not None and not isinstance(value, Tensor):
                given[name] = torch.tensor(value, dtype=torch.int32, device="cpu")
        return given

    def _check_arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        if len(args) > len(self._positional):
            raise OperatorError(f"{self.__name__}: only {self._positional} may go by position")
        given = dict(zip(self._positional, args, strict=False), **kwargs)
        if missing := [name for name in self._required if name not in given]:
            raise OperatorError(f"{self.__name__}: {', '.join(missing)} must be given")
        for name, value in given.items():
            types = self._types.get(name)
            if types is None:
                raise OperatorError(f"{self.__name__}: there is no argument {name}")
            if not isinstance(value, types):
                raise OperatorError(
                    f"{self.__name__}: {name} is of type {type(value).__name__}, "
                    f"but must be of type {types[0].__name__}"
                )


def operator(namespace: str, **renames: str) -> Callable[[Callable[P, R]], Operator[P, R]]:
    """Makes a function the operator of the same name in `torch.ops.<namespace>`."""
    return lambda function: Operator(
        function.__name__, function, namespace=namespace, renames=renames
    )
