"""Reads from a model's compiled code which names it uses, since Transformers declares none."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from types import CodeType
from typing import Any

from transformers import PreTrainedModel


def methods(layer: type) -> list[CodeType]:
    """Those of the class and of its bases."""
    return [code for base in _bases(layer) for code in _functions(vars(base).values())]


def eager_attentions(layer: type) -> list[CodeType]:
    """The reference functions in the files that define the class."""
    return _functions(value for name, value in _globals(layer) if "eager_attention" in name)


def whole_file(layer: type) -> list[CodeType]:
    """Every function and method in the files that define the class."""
    files = {base.__module__ for base in _bases(layer)}
    own = [
        value
        for _, value in _globals(layer)
        if (inspect.isfunction(value) or inspect.isclass(value)) and value.__module__ in files
    ]
    members = [member for value in own if inspect.isclass(value) for member in vars(value).values()]
    return _functions(own + members)


def spelled_out(codes: Iterable[CodeType]) -> frozenset[str]:
    """The strings in the code, among them the keywords of each call that it makes."""
    return frozenset(text for code in codes for text in _strings(code.co_consts))


@cache
def calls_attention_function(layer: type) -> bool:
    """Whether the class looks its attention up by name, and so can be given ours."""
    lookups = {"ALL_ATTENTION_FUNCTIONS", "get_interface"}
    return any(lookups.intersection(code.co_names) for code in methods(layer))


def _bases(layer: type) -> list[type]:
    return [base for base in layer.__mro__ if base not in PreTrainedModel.__mro__]


def _globals(layer: type) -> list[tuple[str, Any]]:
    files = (sys.modules.get(base.__module__) for base in _bases(layer))
    return [item for file in files if file is not None for item in vars(file).items()]


def _functions(values: Iterable[Any]) -> list[CodeType]:
    kinds = (staticmethod, classmethod)
    plain = (value.__func__ if isinstance(value, kinds) else value for value in values)
    unwrapped = (inspect.unwrap(value) for value in plain if inspect.isfunction(value))
    return [function.__code__ for function in unwrapped if inspect.isfunction(function)]


def _strings(constant: Any) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType):
        yield from _strings(constant.co_consts)
    elif isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from _strings(item)
