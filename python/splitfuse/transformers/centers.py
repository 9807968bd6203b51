"""Chooses what to subtract from a layer's keys before they are quantised, or sketched.

A bias in the hundreds, as Qwen2 has in a few channels, takes up all the levels of a small format.
But a centre is not free: the first token's key is nearly zero in many models, every query attends
to it, and subtracting the mean of the others makes it worse stored. So a head gets a centre where
that makes its keys far shorter, and none of them longer. With 4 bits every gain counts, so there
the mean of many tokens is taken too: on SmolLM2 it halves the KL divergence.

RoPE turns the bias as the context grows, and a few first tokens say little about the rest. So the
choice is reviewed each time the length doubles.
"""

import warnings

import numpy as np
import torch

from splitfuse._formats import QUANTIZED_FORMATS
from splitfuse.transformers.pages import Pages

# The tokens of each row that a review looks at.
_SAMPLE_SIZE = 256
# A channel whose mean is this many times the typical channel's size is an outlier.
_OUTLIER = 4
# A centre must divide the keys' mean square by this, which is worth a bit and a half.
_DOMINANCE = 8
# For these formats the mean of this many tokens is a centre too, if it divides that by a little.
_FOUR_BITS, _MANY_TOKENS, _WORTHWHILE = ("int4", "q4_0"), 100, 1.1
# Keys that stay this many times larger than their typical channel lose three bits.
_HARMFUL = 8


def is_review_due(start: int, end: int, window: int | None = None) -> bool:
    """Whether a layer that grows from `start` tokens to `end` should review its centre."""
    doubles = start.bit_length() != end.bit_length()
    # A window's keys are all replaced as it moves, and theirs are the only ones that count.
    period = None if window is None else max(window, _SAMPLE_SIZE)
    return doubles or (period is not None and start // period != end // period)


def review(pages: Pages, slots: np.ndarray, new: torch.Tensor) -> torch.Tensor | None:
    """The centre [heads, dim] from now on, which is the very one of `pages` if that should stay.

    `slots` [rows, tokens] are those of the earlier keys, and `new` is [rows, tokens, heads, dim].
    """
    current, num_held = pages.encoding.key_center, slots.shape[1]
    total = num_held + new.shape[1]
    # Evenly spread, with the first token and the last.
    chosen = np.linspace(0, total - 1, min(total, _SAMPLE_SIZE)).round().astype(np.int64)
    held = pages.keys_in(slots[:, chosen[chosen < num_held]].T.ravel())
    fresh = new.detach()[:, chosen[chosen >= num_held] - num_held].transpose(0, 1).flatten(0, 1)
    keys = torch.cat([held, fresh.float()])
    keys = _without_padding(keys, len(new))
    if len(keys) == 0:
        return current

    takes_mean = pages.encoding.dtype in _FOUR_BITS and len(keys) >= _MANY_TOKENS
    candidate = _worthwhile_mean(keys) if takes_mean else _dominant_mean(keys)
    before = torch.zeros_like(candidate) if current is None else current
    later = keys[len(keys) // 2 :]
    cost = _squares(later, before).mean(0)
    # A move rounds the held keys again. The new ones must repay that, and as many as come before
    # the next review.
    price = 1 + num_held / (total + new.shape[1])
    gains = cost > max(price, _WORTHWHILE) * _squares(later, candidate).mean(0)
    has_lapsed = before.any(1) & (cost > _squares(later, 0).mean(0))
    center = torch.where((gains | has_lapsed)[:, None], candidate, before)
    if pages.encoding.dtype in QUANTIZED_FORMATS:  # A poor sketch only skips nothing.
        _warn_of_outliers(keys - center)
    if torch.equal(center, before):
        return current
    return center if center.any() else None


def _without_padding(keys: torch.Tensor, num_rows: int) -> torch.Tensor:
    """`keys` has each token's rows in turn. Padding repeats one key, or may be no number at all."""
    numbers = keys.flatten(1)
    is_real = numbers.square().sum(1).isfinite()
    is_real[num_rows:] &= (numbers[num_rows:] != numbers[: len(keys) - num_rows]).any(1)
    return keys[is_real]


def _squares(keys: torch.Tensor, center: torch.Tensor | float) -> torch.Tensor:
    """[tokens, heads]"""
    return (keys - center).square().sum(2)


def _typical_size(keys: torch.Tensor) -> torch.Tensor:
    """[heads]: the root mean square of the median channel."""
    return keys.square().mean(0).median(1).values.sqrt()


def _dominant_mean(keys: torch.Tensor) -> torch.Tensor:
    """The mean of the outlier channels in the heads that they dominate, and elsewhere zero."""
    mean = keys.mean(0)
    mean = mean.where(mean.abs() > _OUTLIER * _typical_size(keys)[:, None], 0)
    plain, centered = _squares(keys, 0), _squares(keys, mean)
    dominates = plain.mean(0) > _DOMINANCE * centered.mean(0)
    return mean.where((dominates & (centered <= plain).all(0))[:, None], 0)


def _worthwhile_mean(keys: torch.Tensor) -> torch.Tensor:
    mean = keys.mean(0)
    gains = _squares(keys, 0).mean(0) > _WORTHWHILE * _squares(keys, mean).mean(0)
    return mean.where(gains[:, None], 0)


def _warn_of_outliers(keys: torch.Tensor) -> None:
    typical, overall = _typical_size(keys), keys.square().mean((0, 2)).sqrt()
    if len(keys) >= _SAMPLE_SIZE // 4 and ((overall > _HARMFUL * typical) & (typical > 0)).any():
        warnings.warn(
            "this model's keys have large outliers that vary along the context, so a quantised "
            'cache stores them poorly; keep the keys in "float16", and quantise only the values '
            "with value_dtype",
            RuntimeWarning,
            stacklevel=1,
        )
