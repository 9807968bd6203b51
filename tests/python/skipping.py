"""What `skip_mass` really leaves out of a decode, in float64."""

from typing import NamedTuple

import torch

import splitfuse as sf
from splitfuse._formats import sketch_shape

SKIP_MASS = 0.02
_KEYS_AT_A_TIME = 1024


class Losses(NamedTuple):
    """Each has an entry for each query head."""

    weight: torch.Tensor  # The true weight of the skipped keys.
    error: torch.Tensor  # The relative error of the output.
    keys: torch.Tensor  # The share of the keys that was skipped.


def losses(q, k, v):
    """Of one query [1, heads, dim] that sees all of `k` and `v` [keys, kv_heads, dim]."""
    length, kv_heads, dim = k.shape
    keys = torch.empty(1, kv_heads, length, dim)
    sketch = torch.zeros(sketch_shape(1, kv_heads, length, dim), dtype=torch.uint8)

    def attend(cache):
        return sf.attention(q, cache, sf.Batch([1], [length]), skip_mass=SKIP_MASS)[0].double()

    cache = sf.KVCache.wrap(keys, torch.empty(1, kv_heads, length, v.shape[2]), sketch=sketch)
    cache.write(k, v, torch.arange(length))
    # The choice of keys does not depend on the values, so one-hot values show each key's weight.
    ones = torch.zeros(2 * length, _KEYS_AT_A_TIME)
    ones[length:].diagonal().fill_(1)
    shown = []
    for first in range(0, length, _KEYS_AT_A_TIME):
        values = ones[length - first :][:length].expand(1, kv_heads, -1, -1)
        shown.append(attend(sf.KVCache.wrap(keys, values, sketch=sketch)))
    is_skipped = torch.cat(shown, 1)[:, :length] == 0

    scores = torch.einsum("hgd,khd->hgk", q[0].double().unflatten(0, (kv_heads, -1)), k.double())
    weights = (scores / dim**0.5).softmax(-1)
    exact = torch.einsum("hgk,khd->hgd", weights, v.double()).flatten(0, 1)
    return Losses(
        (weights.flatten(0, 1) * is_skipped).sum(1),
        (attend(cache) - exact).norm(dim=1) / exact.norm(dim=1),
        is_skipped.double().mean(1),
    )


def assert_within_bounds(layers):
    """The bounds that docs/sparse.md states, over the (q, k, v) of a model's layers."""
    weight, error, keys = map(torch.cat, zip(*(losses(*layer) for layer in layers), strict=True))
    print(
        f"{keys.mean():.1%} of the keys skipped, with a weight of {weight.mean():.4f} "
        f"(at most {weight.max():.4f}); row error {error.mean():.4f} (at most {error.max():.4f})"
    )
    assert keys.mean() > 0.3
    assert weight.mean() < SKIP_MASS
    assert weight.max() < 3 * SKIP_MASS
    assert error.mean() < 0.03
    assert error.max() < 0.25
