"""The names that signatures use. PyTorch is only imported by type checkers."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, TypeVar

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt
    import torch

Array: TypeAlias = "npt.NDArray[Any] | torch.Tensor"
ArrayT = TypeVar("ArrayT", bound=Array)

Indices: TypeAlias = "Array | Sequence[int]"
Table: TypeAlias = "Array | Sequence[Indices]"
Numbers: TypeAlias = "Array | float | Sequence[float] | Sequence[Sequence[float]]"
DType: TypeAlias = "str | torch.dtype | np.dtype[Any] | type[np.generic]"
Device: TypeAlias = "str | torch.device"
Causal: TypeAlias = "bool | Array | Sequence[bool]"
Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Window: TypeAlias = int | tuple[int | None, int | None]


class KernelStats(TypedDict):
    """One kernel's entry in `stats()`."""

    calls: int
    tokens: int
    bytes_read: int
    seconds: float
    slow_paths: dict[str, int]
