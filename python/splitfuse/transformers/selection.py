"""Layers whose indexer chooses the keys that each query sees. The choice becomes `selected`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from splitfuse.transformers.deferred import Deferred, resolve
from splitfuse.transformers.patterns import Pattern

KEYWORDS = frozenset({"indices", "block_indices"})


class Choice(NamedTuple):
    """The numbers of keys, or of blocks of keys. A number that is out of range chooses nothing."""

    numbers: torch.Tensor  # [batch, groups of heads, queries, count]
    block_size: int = 1

    def kv_repeats(self, num_kv_heads: int) -> int:
        """How often to repeat each KV head, so that the query heads of one all choose alike."""
        return math.lcm(self.numbers.shape[1], num_kv_heads) // num_kv_heads

    def joined_with(self, pattern: Pattern, num_kv_heads: int) -> tuple[Pattern, dict[str, Any]]:
        """The keywords of `Plan.run`, and a pattern whose plans count keys as the numbers do."""
        numbers, block_size = self
        if pattern.ranges is not None:
            numbers = (numbers[..., None] * block_size + torch.arange(block_size)).flatten(-2)
            first, end = (torch.from_numpy(side)[:, None, :, None] for side in pattern.ranges)
            numbers, block_size = numbers.where((numbers >= first) & (numbers < end), -1), 1
            pattern = replace(pattern, ranges=None)
        if (keep := pattern.padding_mask) is not None:
            pattern = replace(pattern, padding_mask=None).with_mask(keep[:, None, None, :])
        num_blocks = -(-pattern.kv_len // block_size)
        numbers = numbers.where((numbers >= 0) & (numbers < num_blocks), -1)
        if 1 < (num_groups := numbers.shape[1]) < num_kv_heads:
            numbers = numbers.repeat_interleave(num_kv_heads // num_groups, 1)
        return pattern, {"selected": numbers.transpose(1, 2), "selected_block": block_size}


class ChoiceMask(Deferred):
    """The additive mask that shows the chosen keys to a model, and a `Choice` to our attention."""

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        choice: Choice,
        build: Callable[[], torch.Tensor],
    ) -> None:
        self.choice, self._build = choice, build

    @staticmethod
    @torch.compiler.disable
    def create(
        chosen: torch.Tensor, dtype: torch.dtype, kv_len: int, build: Callable[[], torch.Tensor]
    ) -> "ChoiceMask":
        numbers = _by_group(chosen)
        return ChoiceMask((*numbers.shape[:3], kv_len), dtype, Choice(numbers), build)

    def compute(self) -> torch.Tensor:
        return self._build()

    def stands_for(self, shape: tuple[int, int, int, int]) -> bool:
        """Whether the choice is all that it says to attention of [batch, heads, queries, keys]."""
        return self.is_untouched and self.shape in (shape, (shape[0], 1, *shape[2:]))

    def repeat_interleave(self, repeats: Any, dim: Any = None, **options: Any) -> torch.Tensor:
        """MiniMax-M3 chooses for groups of heads, and so spreads its mask over them."""
        if options or dim != 1 or not isinstance(repeats, int) or not self.is_untouched:
            return self.dense.repeat_interleave(repeats, dim, **options)
        shape = (self.shape[0], self.shape[1] * repeats, *self.shape[2:])
        return ChoiceMask(
            shape, self.dtype, self.choice, lambda: self._build().repeat_interleave(repeats, 1)
        )


def from_keyword(
    module: Any, name: str, chosen: Any, shape: tuple[int, int, int, int], has_mask: bool
) -> Choice:
    """`shape` is [batch, heads, queries, keys]. `chosen` may have an axis for groups of heads."""
    num_requests, num_heads, q_len, _ = shape
    indexer = getattr(module, "indexer", None)
    block_size = getattr(indexer, "block_size", None) if name == "block_indices" else 1
    problem = None
    if not hasattr(module, "indexer") or block_size is None:
        problem = "the layer has no indexer that says what it means"
    elif not (torch.is_tensor(chosen) and _fits(_by_group(chosen), num_requests, num_heads, q_len)):
        problem = "it is no tensor of integers with a list for each query"
    elif not has_mask:
        problem = "it comes without a mask that hides padding and later tokens"
    if problem is not None:
        raise ValueError(
            f"splitfuse does not take the keyword {name} of {type(module).__name__}: {problem}; "
            'use attn_implementation="eager"'
        )
    assert block_size is not None
    return Choice(_by_group(chosen), block_size)


def fill_blind_rows(
    out: torch.Tensor, lse: torch.Tensor, value: torch.Tensor, pattern: Pattern
) -> None:
    """Gives a row that sees no key the mean of V, as eager attention does.

    Some indexers score the padding too, so even its rows matter. `out` is [batch, queries, heads,
    dim], and `lse` has its rows.
    """
    lowest = torch.finfo(torch.float32 if pattern.bias is None else pattern.bias.dtype).min
    is_blind = lse.view(out.shape[:3]) < lowest / 2
    if is_blind.any():
        means = resolve(value).mean(2, dtype=torch.float32).to(out.dtype)
        means = means.repeat_interleave(out.shape[2] // means.shape[1], 1)
        out[is_blind] = means[:, None].expand_as(out)[is_blind]


def _by_group(chosen: torch.Tensor) -> torch.Tensor:
    return chosen[:, None] if chosen.ndim == 3 else chosen


def _fits(chosen: torch.Tensor, num_requests: int, num_heads: int, q_len: int) -> bool:
    return (
        chosen.dtype in (torch.int32, torch.int64)
        and chosen.ndim == 4
        and (chosen.shape[0], chosen.shape[2]) == (num_requests, q_len)
        and num_heads % chosen.shape[1] == 0
    )
