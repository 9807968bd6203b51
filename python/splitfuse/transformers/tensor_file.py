"""Nested Python values with tensors among them, as one file. Reading it runs no code from it."""

import json
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import torch

from splitfuse._core import load_tensors, save_tensors
from splitfuse._types import Path
from splitfuse.transformers.deferred import Deferred

# By their names in safetensors.
_TYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I16": torch.int16,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I32": torch.int32,
    "F32": torch.float32,
    "I64": torch.int64,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}


def write(path: Path, content: str, version: int, value: dict[str, Any]) -> None:
    """Each tensor is named after its place in `value`, as in "layers.0.keys"."""
    tensors: dict[str, torch.Tensor] = {}
    structure = json.dumps(_pack(value, "", tensors), separators=(",", ":"))
    outgoing = {
        name: (_TYPE_NAMES[tensor.dtype], tensor.shape, partial(_bytes_of, tensor))
        for name, tensor in tensors.items()
    }
    save_tensors(path, content, version, {"structure": structure}, outgoing)


def read(path: Path, content: str, version: int) -> tuple[str, dict[str, torch.Tensor]]:
    """The arguments of `unpack`, from a file whose sizes and checksum are right."""
    metadata, stored = load_tensors(path, content, version)
    tensors = {name: _tensor_of(*parts) for name, parts in stored.items()}
    return metadata.get("structure", ""), tensors


def unpack(structure: str, tensors: dict[str, torch.Tensor]) -> Any:
    """What `write` was given. It takes the tensors out of `tensors`."""

    def revive(entry: dict[str, Any]) -> Any:
        match list(entry.items()):
            case [("$tensor", name)]:
                return tensors.pop(name)
            case [("$dtype", name)]:
                return _TYPES[name]
            case [("$device", _)]:
                return torch.device("cpu")
            case [("$tuple", items)]:
                return tuple(items)
            case [("$dict", pairs)]:
                return dict(pairs)
            case [("$lists", pairs)]:
                return defaultdict(list, pairs)
        return entry

    return json.loads(structure, object_hook=revive)


def _pack(value: Any, place: str, tensors: dict[str, torch.Tensor]) -> Any:
    """Moves the tensors to `tensors`, and tags all that JSON has no form for."""

    def part(key: Any, item: Any) -> Any:
        return _pack(item, f"{place}.{key}" if place else key, tensors)

    def pairs() -> list[Any]:
        return [[part(key, key), part(key, item)] for key, item in value.items()]

    match value:
        case None | bool() | int() | float() | str():
            return value
        case torch.Tensor() if value.dtype in _TYPE_NAMES and place not in tensors:
            tensors[place] = value
            return {"$tensor": place}
        case torch.dtype() if value in _TYPE_NAMES:
            return {"$dtype": _TYPE_NAMES[value]}
        case torch.device():
            return {"$device": "cpu"}
        case list() | tuple():
            items = [part(index, item) for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"$tuple": items}
        case defaultdict() if value.default_factory is list:
            return {"$lists": pairs()}
        case dict() if type(value) is dict:
            if all(isinstance(key, str) and not key.startswith("$") for key in value):
                return {key: part(key, item) for key, item in value.items()}
            return {"$dict": pairs()}
    raise TypeError(f"{place} is a {type(value).__name__}, which a cache file cannot hold")


def _bytes_of(tensor: torch.Tensor) -> np.ndarray:
    if isinstance(tensor, Deferred):  # Not through `dense`, which would keep the copy.
        tensor = tensor.compute() if tensor.is_untouched else tensor.dense
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy() if len(flat) else np.empty(0, np.uint8)


def _tensor_of(dtype: str, shape: list[int], data: np.ndarray) -> torch.Tensor:
    if data.size == 0:
        return torch.empty(shape, dtype=_TYPES[dtype], device="cpu")
    return torch.from_numpy(data).view(_TYPES[dtype]).view(shape)
