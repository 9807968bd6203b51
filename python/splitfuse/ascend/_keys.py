"""The keys and values of one call, and the way from there to a `KVCache`."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from splitfuse import KVCache
from splitfuse.ascend._blocks import Blocks, require_in_cache


class Scope(Enum):
    """What an int8 scale varies with, and so its shape. A head or channel axis may be 1."""

    CHANNEL = auto()  # [heads, dim]
    POSITION = auto()  # [requests, heads, keys]
    SLOT = auto()  # [blocks, heads, block_size]


@dataclass(frozen=True)
class Dequantization:
    """x = (stored + offset) * scale, in float32."""

    scope: Scope
    scale: Tensor
    offset: Tensor | None

    def fits_core(self) -> bool:
        if self.scope is Scope.CHANNEL:
            return bool((self.scale > 0).all())
        return self.offset is None

    def apply(self, stored: Tensor) -> Tensor:
        def spread(factor: Tensor) -> Tensor:
            return factor if self.scope is Scope.CHANNEL else factor.transpose(1, 2)[..., None]

        values = stored.float()
        if self.offset is not None:
            values += spread(self.offset)
        return values.mul_(spread(self.scale))

    def gather(self, used: Tensor, blocks: Tensor, block_size: int) -> "Dequantization":
        """The factors for a copy of `blocks`, which are the `used` entries of the table."""

        def pick(factor: Tensor) -> Tensor:
            if self.scope is Scope.SLOT:
                return factor[blocks]
            by_position = pad(factor, (0, used.shape[1] * block_size - factor.shape[2]))
            return by_position.unflatten(2, (used.shape[1], block_size)).transpose(1, 2)[used]

        if self.scope is Scope.CHANNEL:
            return self
        offset = None if self.offset is None else pick(self.offset)
        return Dequantization(Scope.SLOT, pick(self.scale), offset)


@dataclass(frozen=True)
class Keys:
    """Without a table, each request is one block, or all are packed as [tokens, heads, dim]."""

    key: Blocks
    value: Blocks
    heads: int
    table: Tensor | None = None
    rope: Blocks | None = None
    dequantization: tuple[Dequantization, ...] = ()  # For keys and values, or empty.

    @property
    def head_dim(self) -> int:
        return self.key.width // self.heads

    @property
    def value_dim(self) -> int:
        return self.value.width // self.heads

    def open(self, first_keys: list[int], ends: list[int]) -> tuple[KVCache, Tensor | None]:
        """A cache and table in which request r can read its keys first_keys[r] to ends[r] - 1.

        The caller's memory is used in place unless the core cannot address or scale it.
        """
        in_core = all(part.fits_core() for part in self.dequantization) and not (
            self.dequantization and self.rope
        )
        addressable = not any(
            blocks.fractal for blocks in (self.key, self.value, self.rope) if blocks
        ) and not any(part.scope is Scope.POSITION for part in self.dequantization)
        keys = self
        if self.table is not None and not (in_core and addressable):
            keys = self._gather(self.table, first_keys, ends)

        key, value = keys.key.rows, keys.value.rows
        options: dict[str, Any] = {"key_rope": keys.rope.rows if keys.rope else None}
        if in_core:
            for name, part in zip(("key", "value"), keys.dequantization, strict=False):
                options[f"{name}_scale"], options[f"{name}_offset"] = part.scale, part.offset
        else:
            key, value = keys.dequantization[0].apply(key), keys.dequantization[1].apply(value)
            options["key_rope"] = keys.rope.rows.float() if keys.rope else None
        return KVCache.wrap(key, value, "NHD", **options), keys.table

    def _gather(self, table: Tensor, first_keys: list[int], ends: list[int]) -> "Keys":
        size = self.key.size
        starts = torch.arange(table.shape[1]) * size
        first, end = starts.new_tensor([first_keys, ends])[..., None]
        used = (starts < end) & (starts + size > first)
        blocks = table[used]
        require_in_cache("block_table", blocks, len(self.key.rows))
        return replace(
            self,
            key=Blocks(self.key.gather(blocks, self.heads)),
            value=Blocks(self.value.gather(blocks, self.heads)),
            rope=self.rope and Blocks(self.rope.gather(blocks, self.heads)),
            table=used.flatten().cumsum(0).view(used.shape) - 1,
            dequantization=tuple(part.gather(used, blocks, size) for part in self.dequantization),
        )
