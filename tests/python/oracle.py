"""Attention in float64, as plainly as it can be written, and the accuracy promise."""

import numpy as np

EPSILON = {"float32": 2e-5, "float16": 2.0**-10, "bfloat16": 2.0**-7, "int8": 2.0**-7}


def to_float64(array):
    """From a NumPy array of any float type, a tensor or a list."""
    if hasattr(array, "detach"):
        array = array.detach().double().numpy()
    return np.asarray(array).astype(np.float64)


def _visible(distance, causal, window):
    """`distance` is the query's position less the key's."""
    left, right = window if isinstance(window, tuple | list) else (None, None)
    if window is not None and not isinstance(window, tuple | list):
        left, right = window - 1, 0
    visible = distance >= 0 if causal else np.ones(distance.shape, bool)
    if left is not None:
        visible &= distance <= left
    if right is not None:
        visible &= -distance <= right
    return visible


def _per_head(array):
    array = to_float64(array)
    return array[:, None, :] if array.ndim == 2 else array


def _scores(q, k, scale, softcap):
    """[queries, q_heads, keys]"""
    k = np.repeat(k, q.shape[1] // k.shape[1], axis=1)
    scores = scale * (q.transpose(1, 0, 2) @ k.transpose(1, 2, 0)).transpose(1, 0, 2)
    return scores if softcap is None else softcap * np.tanh(scores / softcap)


def _weighted_sum(weights, seen, v):
    """A value that a row does not see stays out of its sum, even if it is NaN."""
    v = np.repeat(v, weights.shape[1] // v.shape[1], axis=1).transpose(1, 0, 2)
    finite = np.isfinite(v)
    out = weights.transpose(1, 0, 2) @ np.where(finite, v, 0)
    if not finite.all():
        out[seen.transpose(1, 0, 2) @ ~finite] = np.nan
    return out.transpose(1, 0, 2)


@np.errstate(invalid="ignore", divide="ignore")
def attend(
    q,
    k,
    v,
    *,
    q_start=None,
    causal=True,
    window=None,
    scale=None,
    softcap=None,
    alibi_slopes=None,
    sink_keys=None,
    sink_values=None,
    sink_logits=None,
    mask=None,
    bias=None,
):
    """(out, lse) of one request: q [n, Hq, D], k [m, Hkv, D], v [m, Hkv, Dv].

    `mask` and `bias` are [n, m] or [n, Hq, m].
    """
    q, k, v = to_float64(q), to_float64(k), to_float64(v)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    q_start = len(k) - len(q) if q_start is None else int(q_start)
    distance = (q_start + np.arange(len(q)))[:, None, None] - np.arange(len(k))

    scores = _scores(q, k, scale, softcap)
    seen = np.broadcast_to(_visible(distance, causal, window), scores.shape)
    if alibi_slopes is not None:
        scores = scores - to_float64(alibi_slopes)[:, None] * np.abs(distance)
    if bias is not None:
        scores = scores + _per_head(bias)
        seen = seen & (_per_head(bias) != -np.inf)
    if mask is not None:
        seen = seen & (_per_head(mask) != 0)
    scores = np.where(seen, scores, -np.inf)

    if sink_keys is not None:
        sink_scores = _scores(q, to_float64(sink_keys), scale, softcap)
        scores = np.concatenate([sink_scores, scores], axis=-1)
        seen = np.concatenate([np.ones(sink_scores.shape, bool), seen], axis=-1)
        v = np.concatenate([to_float64(sink_values), v])

    lse = np.logaddexp.reduce(scores, axis=-1, initial=-np.inf)
    if sink_logits is not None:
        lse = np.logaddexp(lse, to_float64(sink_logits))
    weights = np.exp(scores - np.where(lse == -np.inf, 0, lse)[..., None])
    return _weighted_sum(weights, seen, v), lse


def epsilon(*dtypes):
    """The promise for the narrowest of these names, NumPy dtypes or torch dtypes."""
    names = (getattr(dtype, "__name__", str(dtype)).removeprefix("torch.") for dtype in dtypes)
    return max(EPSILON[name] for name in names)


def assert_close(out, expected, *dtypes):
    """Each row of each head has a relative L2 error within the promise for `dtypes`.

    Without `dtypes`, the type of `out` decides.
    """
    limit = epsilon(*(dtypes or [out.dtype]))
    out, expected = to_float64(out), to_float64(expected)
    assert out.shape == expected.shape
    error = np.linalg.norm(out - expected, axis=-1)
    size = np.linalg.norm(expected, axis=-1)
    wrong = ~(error <= limit * size)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} rows are beyond {limit:.2g}; the first is "
        f"{np.argwhere(wrong)[0]}, off by {error[wrong][0]:.3g} in a norm of {size[wrong][0]:.3g}"
    )


def assert_lse_close(lse, expected, *dtypes):
    """The promise for LSE, where -inf must be exact."""
    lse, expected = to_float64(lse), to_float64(expected)
    assert lse.shape == expected.shape
    np.testing.assert_allclose(lse, expected, rtol=1e-6, atol=epsilon(*dtypes), equal_nan=False)
