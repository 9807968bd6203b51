"""The operators' paged cache shapes, each viewed as [blocks, block_size, ...]."""

from dataclasses import dataclass

import torch
from torch import Tensor

from splitfuse.ascend._fractal import fractal_width
from splitfuse.ascend._layouts import split_heads
from splitfuse.ascend._settings import current


@dataclass(frozen=True)
class Blocks:
    """A view of a cache as [blocks, block_size, heads, dim] or, if it is in FRACTAL_NZ, as
    [blocks, block_size, heads * dim / 16, 16], whose last two axes cannot be joined in place."""

    rows: Tensor
    fractal: bool = False

    @property
    def size(self) -> int:
        return self.rows.shape[1]

    @property
    def width(self) -> int:
        """The channels of one token, over all heads."""
        return self.rows.shape[-2] * self.rows.shape[-1]

    def gather(self, blocks: Tensor, heads: int) -> Tensor:
        """A copy of some blocks as [blocks, block_size, heads, dim]."""
        copy = self.rows.transpose(1, 2).index_select(0, blocks).transpose(1, 2)
        return copy.reshape(len(blocks), self.size, heads, self.width // heads)


def fractal_blocks(name: str, cache: Tensor) -> Blocks:
    """[blocks, heads * dim / 16, block_size, 16], or the same with an axis for the heads."""
    shape, width = list(cache.shape), fractal_width(cache.dtype)
    if len(shape) not in (4, 5) or shape[-1] != width:
        raise ValueError(
            f"{name} has shape {shape}, but a FRACTAL_NZ cache of {cache.dtype} is "
            f"[blocks, heads * dim / {width}, block_size, {width}]"
        )
    if len(shape) == 5:
        cache = cache.view(shape[0], shape[1] * shape[2], shape[3], width)
    return Blocks(cache.transpose(1, 2), fractal=True)


def heads_first_blocks(name: str, cache: Tensor, heads: int) -> Blocks:
    """A cache of the fused operators, whose rank gives its layout."""
    shape = list(cache.shape)
    if len(shape) == 3:
        return Blocks(split_heads(name, cache, "num_key_value_heads", heads))
    if len(shape) in (4, 5) and shape[1] == heads:
        return Blocks(cache.transpose(1, 2)) if len(shape) == 4 else fractal_blocks(name, cache)
    tokens_first = len(shape) == 4 and shape[2] == heads
    raise ValueError(
        f"{name} has shape {shape}, but with block_table and num_key_value_heads {heads} it must "
        f"be [blocks, block_size, {heads} * dim], [blocks, {heads}, block_size, dim] or FRACTAL_NZ "
        f"[blocks, {heads}, dim / 16, block_size, 16]"
        + (". Four axes are heads first: view this cache with three" if tokens_first else "")
    )


def tokens_first_blocks(name: str, cache: Tensor, heads: int, dim: int) -> Blocks:
    """A cache of the ATB operators. Its shape tells ND from NZ, or else the chip does."""
    shape, width = list(cache.shape), fractal_width(cache.dtype)
    if len(shape) == 3 and shape[2] == heads * dim:
        return Blocks(cache.unflatten(2, (heads, dim)))
    plain = shape[2:] == [heads, dim]
    fractal = len(shape) == 4 and shape[3] == width and shape[1] * width == heads * dim
    if fractal and (not plain or current.chip == "310P"):
        return fractal_blocks(name, cache)
    if plain:
        return Blocks(cache)
    raise ValueError(
        f"{name} has shape {shape}, but must be [blocks, block_size, {heads}, {dim}] or "
        f"FRACTAL_NZ [blocks, {heads * dim} / {width}, block_size, {width}]"
    )


def table_rows(name: str, table: Tensor, num_requests: int) -> Tensor:
    """The rows of a block table that belong to requests. Spare ones are padding."""
    if table.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} is {table.dtype}, but must be torch.int32 or torch.int64")
    if table.dim() != 2 or table.shape[0] < num_requests:
        raise ValueError(
            f"{name} has shape {list(table.shape)}, but must be [requests, blocks] with a row for "
            f"each of the {num_requests} requests"
        )
    return table[:num_requests]


def require_in_cache(name: str, blocks: Tensor, num_blocks: int) -> None:
    outside = blocks[(blocks < 0) | (blocks >= num_blocks)]
    if len(outside) > 0:
        raise ValueError(
            f"{name} names block {int(outside[0])}, but the cache has blocks 0 to {num_blocks - 1}"
        )
