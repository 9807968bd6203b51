"""What the file of a `PagedCache` holds. docs/cache-files.md describes it."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from functools import cache
from typing import Any, NamedTuple

import torch
import transformers
from transformers import cache_utils
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from splitfuse._types import Path
from splitfuse.transformers import tensor_file
from splitfuse.transformers.cache_layers import PagedLayer, Snapshot, replacement, stock_class
from splitfuse.transformers.page_table import PageTable
from splitfuse.transformers.pages import Encoding
from splitfuse.transformers.storage import Storage

_CONTENT, _VERSION = "splitfuse.PagedCache", 1
# These have no state but K and V, so their files do not depend on the release of Transformers.
_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)
# What a file with a right checksum and a wrong structure may cause.
_DAMAGE = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Contents(NamedTuple):
    layers: list[Any]
    empty_table: PageTable  # Both are for layers that the model adds.
    storage: Storage
    model_shape: Mapping[str, Any]
    metadata: Mapping[str, Any]


def save(path: Path, contents: Contents) -> None:
    saved = {
        "transformers": transformers.__version__,
        "model": dict(contents.model_shape),
        "metadata": dict(contents.metadata),
        "page_size": contents.empty_table.page_size,
        "max_rollback": contents.empty_table.max_rollback,
        "storage": _describe_storage(contents.storage),
        "layers": [_describe_layer(layer) for layer in contents.layers],
    }
    tensor_file.write(path, _CONTENT, _VERSION, saved)


def load(path: Path) -> Contents:
    structure, tensors = tensor_file.read(path, _CONTENT, _VERSION)
    try:
        saved = tensor_file.unpack(structure, tensors)
        table = cache(lambda window: PageTable(saved["page_size"], window, saved["max_rollback"]))
        layers = []
        while saved["layers"]:  # The file's copy of a layer is freed before the next is made.
            layers.append(_make_layer(saved["layers"].pop(0), table, saved["transformers"]))
        storage = Storage(**saved["storage"])
        return Contents(layers, table(None), storage, dict(saved["model"]), dict(saved["metadata"]))
    except _DAMAGE as error:
        cause = error if type(error) is ValueError else f"it is damaged: {error!r}"
        raise ValueError(f"cannot load {os.fsdecode(path)}: {cause}") from error


def _describe_storage(storage: Storage) -> dict[str, Any]:
    return {field.name: getattr(storage, field.name) for field in fields(storage)}


def _describe_layer(layer: Any) -> dict[str, Any]:
    if not isinstance(layer, PagedLayer):
        return {"class": type(layer).__name__, "state": vars(layer)}
    stock = stock_class(type(layer))
    entry: dict[str, Any] = {"class": stock.__name__, "window": layer.table.window}
    entry["storage"] = _describe_storage(layer.storage)
    if stock not in _PLAIN_LAYERS:
        entry["state"] = layer.stock_state()
    if (snapshot := layer.snapshot()) is not None:
        entry |= snapshot._asdict() | {"encoding": snapshot.encoding._asdict()}
    return entry


def _make_layer(
    entry: dict[str, Any], empty_table: Callable[[int | None], PageTable], release: str
) -> Any:
    stock = _stock_layer(entry, release)
    if "storage" not in entry:
        return stock
    layer = replacement(stock, empty_table(entry["window"]), Storage(**entry["storage"]))
    if "tokens" in entry:
        _require_same_tokens(entry["tokens"])
        entry["encoding"] = Encoding(**entry["encoding"])
        layer.restore(Snapshot(*(entry[name] for name in Snapshot._fields)))
    return layer


def _require_same_tokens(tokens: dict[str, torch.Tensor]) -> None:
    """Pages are then sized by bytes that are really there, and nothing is broadcast into them."""
    for name, array in tokens.items():
        if array.numel() == 0 or array.shape[:3] != tokens["keys"].shape[:3]:
            raise ValueError(f"it is damaged: the {name} of a layer have shape {list(array.shape)}")


def _stock_layer(entry: dict[str, Any], release: str) -> Any:
    name = entry["class"]
    stock: Any = next((each for each in _layer_classes() if each.__name__ == name), None)
    if stock in _PLAIN_LAYERS:
        return stock() if stock is DynamicLayer else stock(sliding_window=entry["window"])
    if release.split(".")[:2] != transformers.__version__.split(".")[:2]:
        raise ValueError(
            f"it holds the state of a {name} of Transformers {release}, which may mean something "
            f"else in {transformers.__version__}"
        )
    if stock is None:
        raise ValueError(f"it has a layer of the unknown class {name}; load its model first")
    layer = object.__new__(stock)
    vars(layer).update(entry["state"])
    return layer


def _layer_classes() -> Iterator[type]:
    """Those of Transformers, and those that imported models derive from them."""
    classes = [
        each
        for name, each in vars(cache_utils).items()
        if isinstance(each, type) and name.endswith("Layer")
    ]
    for each in classes:
        if not issubclass(each, PagedLayer):
            yield each
            classes += each.__subclasses__()
