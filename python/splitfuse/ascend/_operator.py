"""What all operators share: a schema, argument checks, and errors in the operator's own words."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Generic, ParamSpec, TypeVar, get_args, get_origin

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitfuse.ascend._streams import note_task

P = ParamSpec("P")
R = TypeVar("R")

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
        self._function = function
        self._renames = {"q": "query", "page_table": "block_table", **(renames or {})}
        parameters = self.__signature__.parameters.values()
        self._types = {p.name: _PYTHON_TYPES.get(p.annotation, (object,)) for p in parameters}
        self._required = [p.name for p in parameters if p.default is p.empty]
        self._positional = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        self._check_arguments(args, kwargs)
        try:
            if "workspace" not in self.__name__:  # A query launches nothing.
                note_task(self.__name__)
            # The hook behind the device name "npu" would otherwise run for every `.shape`.
            with torch._C.DisableTorchFunction():
                return self._function(*args, **kwargs)
        except (ValueError, TypeError) as error:
            message = re.sub(r"\w+", lambda word: self._renames.get(word[0], word[0]), str(error))
            raise OperatorError(f"{self.__name__}: {message}") from None

    def __repr__(self) -> str:
        return f"<splitfuse.ascend operator {self.__name__}>"

    def schema(self) -> str:
        """The signature as `torch.library` writes it."""
        entries: list[str] = []
        for index, parameter in enumerate(self.__signature__.parameters.values()):
            if index == len(self._positional):
                entries.append("*")
            entry = f"{_schema_type(parameter.annotation).format(f'a{index}')} {parameter.name}"
            if parameter.default is not parameter.empty:
                entry += f"={parameter.default!r}"
            entries.append(entry)
        returns = _schema_type(self.__signature__.return_annotation)
        return f"{self.__name__}({', '.join(entries)}) -> {returns}"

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
