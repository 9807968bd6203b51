"""Views between the operators' layout strings and the core's [requests,] tokens, heads, dim."""

from dataclasses import dataclass

from torch import Tensor

INFERENCE_LAYOUTS = (
    *("BSH", "BSND", "BNSD", "TND", "NTD", "NSD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD"),
    *("NTD_TND", "TND_NTD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"),
)
TRAINING_LAYOUTS = ("BSH", "SBH", "BSND", "BNSD", "TND")


@dataclass(frozen=True)
class Layout:
    """The axes of a tensor, a letter each. H is N heads of D channels, flattened."""

    axes: str

    @property
    def packed(self) -> bool:
        return "T" in self.axes

    def rows(self, name: str, tensor: Tensor, heads_name: str, heads: int) -> Tensor:
        """A view of `tensor` as [T, N, D] or [B, S, N, D]."""
        shape, axes = list(tensor.shape), self.axes
        if len(shape) != len(axes):
            raise ValueError(
                f"{name} has shape {shape}, but input_layout {axes} needs {len(axes)} axes"
            )
        if "H" in axes:
            tensor, axes = split_heads(name, tensor, heads_name, heads), axes[:-1] + "ND"
        elif shape[axes.index("N")] != heads:
            raise ValueError(
                f"{name} has shape {shape}, which is {shape[axes.index('N')]} heads in "
                f"input_layout {axes}, but {heads_name} is {heads}"
            )
        if axes == "NSD":
            tensor, axes = tensor[None], "BNSD"
        order = "TND" if self.packed else "BSND"
        return tensor if axes == order else tensor.permute([axes.index(axis) for axis in order])

    def shape(self, *sizes: int) -> list[int]:
        """The shape of a tensor whose `rows` have these sizes."""
        by_axis = dict(zip("TND" if self.packed else "BSND", sizes, strict=True))
        by_axis["H"] = by_axis["N"] * by_axis["D"]
        return [by_axis[axis] for axis in self.axes]


def parse_layout(name: str, allowed: tuple[str, ...]) -> tuple[Layout, Layout]:
    """The layouts of the inputs and of the output."""
    if name not in allowed:
        raise ValueError(f"input_layout is {name!r}, but must be one of {', '.join(allowed)}")
    inputs, _, output = name.partition("_")
    return Layout(inputs), Layout(output or inputs)


def split_heads(name: str, tensor: Tensor, heads_name: str, heads: int) -> Tensor:
    """[..., heads * dim] as [..., heads, dim]."""
    width = tensor.shape[-1]
    if width % heads != 0:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but its last axis must be a multiple of "
            f"{heads_name} ({heads})"
        )
    return tensor.view(*tensor.shape[:-1], heads, width // heads)


def token_rows(name: str, tensor: Tensor, heads_name: str, heads: int) -> Tensor:
    """[T, N, D] or [T, N * D] as [T, N, D]."""
    if tensor.dim() == 2:
        return split_heads(name, tensor, heads_name, heads)
    if tensor.dim() != 3 or tensor.shape[1] != heads:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but must be [tokens, heads, dim] with "
            f"{heads_name} ({heads}) heads"
        )
    return tensor


def dense_rows(tensor: Tensor) -> Tensor:
    """`tensor`, copied only if its last axis is not contiguous."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def count_kv_heads(heads_name: str, heads: int, kv_heads_name: str, kv_heads: int) -> int:
    """Checks both head counts. Zero KV heads means as many as there are query heads."""
    if heads <= 0:
        raise ValueError(f"{heads_name} is {heads}, but must be positive")
    if kv_heads < 0 or heads % (kv_heads or heads) != 0:
        raise ValueError(
            f"{kv_heads_name} is {kv_heads}, but must be 0 or a divisor of {heads_name} ({heads})"
        )
    return kv_heads or heads


def require_shape(name: str, tensor: Tensor, shape: list[int]) -> None:
    if list(tensor.shape) != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have shape {shape}")
