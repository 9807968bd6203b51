"""How the layers of a cache store their keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import torch

from splitfuse._formats import QUANTIZED_FORMATS, format_name

KeyCenters: TypeAlias = Literal["auto"] | torch.Tensor | Sequence[Any] | None

#: What `approximate=True` lets a decode skip.
SKIP_MASS = 0.02


@dataclass(frozen=True, eq=False)
class Storage:
    """The formats are names. None leaves the keys' to the model, and the values' to the keys."""

    dtype: str | None = None
    value_dtype: str | None = None
    rotate: bool = False
    chooses_center: bool = False
    key_center: torch.Tensor | None = None  # One layer's, if the caller gave it.
    skip_mass: float = 0.0  # Both are those of `Plan.run`.
    products: str = "exact"

    @staticmethod
    def chosen(
        dtype: Any,
        value_dtype: Any,
        rotate: bool | None,
        key_center: Any,
        approximate: bool = False,
    ) -> "Storage":
        """Checks a caller's arguments, and fills in what they leave open."""
        names = format_name("dtype", dtype), format_name("value_dtype", value_dtype)
        if not isinstance(rotate, bool | None):
            raise TypeError(f"rotate is {rotate!r}, but must be True, False or None")
        if not isinstance(approximate, bool):
            raise TypeError(f"approximate is {approximate!r}, but must be True or False")
        is_auto = isinstance(key_center, str) and key_center == "auto"
        if not is_auto and key_center is not None and not _is_list(key_center):
            raise ValueError(
                f'key_center is {key_center!r}, but must be "auto", None, or one for each layer'
            )
        if rotate is None:
            rotate = any(name in QUANTIZED_FORMATS for name in names)
        if approximate:  # The sketch is quantised, whatever the keys are.
            return Storage(*names, rotate, is_auto, skip_mass=SKIP_MASS, products="int8")
        return Storage(*names, rotate, is_auto and names[0] in QUANTIZED_FORMATS)

    @staticmethod
    def plain(dtype: torch.dtype | None) -> "Storage":
        """Without rotation or centre, as in older pickles."""
        return Storage(format_name("dtype", dtype))

    def by_layer(self, key_center: KeyCenters, num_layers: int) -> list["Storage"]:
        """With the caller's centres, if there are any."""
        if key_center is None or isinstance(key_center, str):
            return [self] * num_layers
        if len(key_center) != num_layers:
            raise ValueError(
                f"key_center has {len(key_center)} entries, but the model has {num_layers} layers"
            )
        return [
            self if center is None else replace(self, key_center=_float_copy(center))
            for center in key_center
        ]

    def approximations(self, has_sketch: bool) -> dict[str, Any]:
        """The keywords of `Plan.run`. An exact layer has none."""
        options: dict[str, Any] = {} if self.products == "exact" else {"products": self.products}
        return options | {"skip_mass": self.skip_mass} if self.skip_mass and has_sketch else options

    def formats(self, key_type: torch.dtype) -> tuple[str, str]:
        """Those of keys and values, for a model whose keys have this type."""
        dtype = self.dtype or str(format_name("the type of the keys", key_type))
        return dtype, self.value_dtype or dtype


def _is_list(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str)


def _float_copy(numbers: Any) -> torch.Tensor:
    return torch.as_tensor(numbers).detach().to("cpu", torch.float32, copy=True)
