"""The operators around latent attention (MLA): rotary embeddings, the norm, the cache write and the
projection of the output. Each computes in float32, and rounds once."""

import math

import torch
from torch import Tensor

from splitfuse.ascend import _lengths, _limits
from splitfuse.ascend._blocks import Blocks, fractal_blocks
from splitfuse.ascend._cache_operators import write_tokens
from splitfuse.ascend._fractal import fractal_width
from splitfuse.ascend._layouts import require_shape
from splitfuse.ascend._operator import IntegerList, Output, operator, refuse_given
from splitfuse.ascend._quantization import saturate
from splitfuse.ascend._settings import current

_CACHE_MODES = ("Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ")
_IN_ORDER, _SWAPPED = [0, 1, 2], [1, 0, 2]


def _require_floats(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            raise TypeError(f"{name} is {tensor.dtype}, but must be float16, bfloat16 or float32")


def _require_angles(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    _require_floats(x=x, cos=cos, sin=sin)
    if x.dim() == 0 or x.shape[-1] % 2 != 0:
        raise ValueError(f"x has shape {list(x.shape)}, but must have an even number of channels")
    for name, angles in (("cos", cos), ("sin", sin)):
        sizes = zip(angles.shape, x.shape, strict=False)
        fits = angles.dim() == x.dim() and all(size in (wanted, 1) for size, wanted in sizes)
        if not fits or angles.shape[-1] != x.shape[-1]:
            raise ValueError(
                f"{name} has shape {list(angles.shape)}, but must have shape {list(x.shape)}, in "
                "which any axis but the last may be 1"
            )


def _turn_halves(x: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1)


def _turn_pairs(x: Tensor) -> Tensor:
    return torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)


def _interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    _require_angles(x, cos, sin)
    halves = torch.cat([x[..., ::2], x[..., 1::2]], dim=-1).float()
    return halves * cos.float() + _turn_halves(halves) * sin.float()


def _rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    exact = x.float()
    inverse = (exact.square().mean(list(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return exact * inverse * gamma.float(), inverse


@operator("npu", x="input", cos="r1", sin="r2")
def npu_rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """input * r1 + turned * r2, where `turned` is input with each pair (a, b) made (-b, a).

    A pair is one channel of each half, or with "interleave" two neighbours. A matrix `rotate` gives
    `turned` as input @ rotate instead.
    """
    if rotary_mode not in ("half", "interleave"):
        raise ValueError(f"rotary_mode is {rotary_mode!r}, but must be 'half' or 'interleave'")
    _require_angles(input, r1, r2)
    exact = input.float()
    if rotate is not None:
        require_shape("rotate", rotate, [input.shape[-1]] * 2)
        turned = exact @ rotate.float()
    else:
        turned = _turn_halves(exact) if rotary_mode == "half" else _turn_pairs(exact)
    return (exact * r1.float() + turned * r2.float()).to(input.dtype).contiguous()


@operator("npu")
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates neighbouring channels. The result has the even channels first, then the odd ones."""
    if x.dim() != 4:
        raise ValueError(f"x has shape {list(x.shape)}, but must be [B, N, S, D]")
    rotated = _interleave_rope(x, cos, sin)
    if current.strict:
        _limits.check_types(x, "x", cos=cos, sin=sin)
        _limits.check_size("the last axis of x", x.shape[-1], 64)
        for name, angles in (("cos", cos), ("sin", sin)):
            _limits.check_size(f"the first axis of {name}", angles.shape[0], x.shape[0])
            _limits.check_size(f"the second axis of {name}", angles.shape[1], 1)
    return rotated.to(x.dtype).contiguous()


@operator("npu")
def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Normalises the last axes, those of `gamma`. Also returns 1 / RMS, in float32."""
    _require_floats(input=input, gamma=gamma)
    require_shape("gamma", gamma, list(input.shape[-max(gamma.dim(), 1) :]))
    normed, inverse = _rms_norm(input, gamma, epsilon)
    return normed.to(input.dtype).contiguous(), inverse


def _cache_blocks(name: str, cache: Tensor, cache_mode: str, requests: int, width: int) -> Blocks:
    shape = list(cache.shape)
    if cache_mode == "Norm":
        fits, wanted = shape[:2] == [requests, 1], f"[{requests}, 1, positions, {width}]"
    else:
        fits, wanted = shape[2:3] == [1], f"[blocks, block_size, 1, {width}]"
    if not fits or shape[3:] != [width]:
        raise ValueError(f"{name} has shape {shape}, but cache_mode {cache_mode} needs {wanted}")
    if not cache_mode.endswith("NZ"):
        return Blocks(cache.transpose(1, 2) if cache_mode == "Norm" else cache)
    strip = fractal_width(cache.dtype)
    if width % strip != 0 or not cache[:1].is_contiguous():
        raise ValueError(
            f"in cache_mode {cache_mode}, {name} must have contiguous blocks and a multiple of "
            f"{strip} channels, but it has shape {shape} and strides {list(cache.stride())}"
        )
    return fractal_blocks(name, cache.view(shape[0], width // strip, shape[1], strip))


def _slots(index: Tensor, cache_mode: str, requests: int, tokens: int, block_size: int) -> Tensor:
    """The slot of each token, or a negative number."""
    if index.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"index is {index.dtype}, but must be torch.int64 or torch.int32")
    if cache_mode == "Norm":
        require_shape("index", index, [requests, tokens])
        if (index >= block_size).any():
            raise ValueError(
                f"index holds {int(index.max())}, but the caches have {block_size} positions"
            )
        firsts, offsets = index, torch.arange(requests)[:, None] * block_size
    elif "BLK" in cache_mode:
        blocks = -(-tokens // block_size)
        require_shape("index", index, [requests * blocks])
        if len(inside := index[(index >= 0) & (index % block_size != 0)]) > 0:
            raise ValueError(
                f"index holds {int(inside[0])}, but must hold the first slots of blocks, which are "
                f"multiples of {block_size}"
            )
        positions = torch.arange(tokens)
        firsts = index.reshape(requests, blocks)[:, positions // block_size]
        offsets = positions % block_size
    else:
        require_shape("index", index, [requests * tokens])
        return index
    return (firsts + offsets).masked_fill_(firsts < 0, -1).flatten()


def _as_stored(name: str, exact: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    if scale is None:
        return exact.to(dtype).flatten(0, 2)
    require_shape(name, scale, [exact.shape[-1]])
    return saturate(exact * scale.float(), torch.int8).flatten(0, 2)


def _require_latents(kv: Tensor, gamma: Tensor) -> None:
    _require_floats(kv=kv, gamma=gamma)
    if kv.dim() != 4 or kv.shape[1] != 1 or gamma.dim() != 1 or gamma.shape[0] >= kv.shape[3]:
        raise ValueError(
            f"kv has shape {list(kv.shape)} and gamma {list(gamma.shape)}, but they must be "
            "[B, 1, S, latent + rotary channels] and [latent channels]"
        )


@operator(
    "npu",
    x="the rotary part of kv",
    slots="index",
    key_cache="k_cache",
    value_cache="ckv_cache",
)
def npu_kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Output,
    ckv_cache: Output,
    *,
    k_rope_scale: Tensor | None = None,
    c_kv_scale: Tensor | None = None,
    k_rope_offset: Tensor | None = None,
    c_kv_offset: Tensor | None = None,
    v: Tensor | None = None,
    epsilon: float = 1e-5,
    cache_mode: str = "Norm",
    is_output_kv: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Normalises the latent channels of `kv` into `ckv_cache`, and rotates the rest into `k_cache`.

    Returns both caches, then the rotated and the normalised rows.
    """
    refuse_given("it is not supported", k_rope_offset=k_rope_offset, c_kv_offset=c_kv_offset, v=v)
    if cache_mode not in _CACHE_MODES:
        raise ValueError(f"cache_mode is {cache_mode!r}, but must be one of {_CACHE_MODES}")
    _require_latents(kv, gamma)
    if current.strict:
        _limits.check_types(kv, "kv", gamma=gamma, cos=cos, sin=sin)
        scales = {"k_rope_scale": k_rope_scale, "c_kv_scale": c_kv_scale}
        _limits.check_latent_cache(kv, gamma, index, **scales)
    requests, _, tokens, _ = kv.shape
    latent, _ = _rms_norm(kv[..., : len(gamma)], gamma, epsilon)
    rope = _interleave_rope(kv[..., len(gamma) :], cos, sin)

    rows, caches = [], []
    for name, cache, exact, scale_name, scale in (
        ("k_cache", k_cache, rope, "k_rope_scale", k_rope_scale),
        ("ckv_cache", ckv_cache, latent, "c_kv_scale", c_kv_scale),
    ):
        rows.append(_as_stored(scale_name, exact, scale, kv.dtype))
        if cache.dtype != rows[-1].dtype:
            raise TypeError(
                f"{name} is {cache.dtype}, but must be torch.int8 with {scale_name}, and "
                f"{kv.dtype} without it"
            )
        caches.append(_cache_blocks(name, cache, cache_mode, requests, exact.shape[-1]))
    slots = _slots(index, cache_mode, requests, tokens, caches[0].size)
    write_tokens(rows[0], rows[1], caches[0], caches[1], slots)

    if current.strict and (cache_mode == "Norm" or not is_output_kv):
        rope, latent = (torch.full_like(x, math.nan) for x in (rope, latent))  # Undefined there.
    return k_cache, ckv_cache, rope.to(kv.dtype).contiguous(), latent.to(kv.dtype).contiguous()


@npu_kv_rmsnorm_rope_cache.allocates
def _allocate_rows(
    kv: Tensor, gamma: Tensor, k_cache: Tensor, ckv_cache: Tensor, **others: object
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _require_latents(kv, gamma)
    *rows, width = kv.shape
    latent = gamma.shape[0]
    return k_cache, ckv_cache, kv.new_empty([*rows, width - latent]), kv.new_empty([*rows, latent])


def _permutation(name: str, given: IntegerList, *allowed: list[int]) -> list[int]:
    order = allowed[0] if given is None else _lengths.integers(name, given)
    if order not in allowed:
        raise ValueError(f"{name} is {order}, but must be {' or '.join(map(str, allowed))}")
    return order


@operator("npu")
def npu_transpose_batchmatmul(
    input: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    perm_x1: IntegerList = None,
    perm_x2: IntegerList = None,
    perm_y: IntegerList = None,
    batch_split_factor: int | None = 1,
) -> Tensor:
    """[B, M, K] times [B, K, N], as [M, B, N]. `perm_x1` [1, 0, 2] takes `input` as [M, B, K]."""
    refuse_given("it is not supported", bias=bias, scale=scale)
    order = _permutation("perm_x1", perm_x1, _IN_ORDER, _SWAPPED)
    _permutation("perm_x2", perm_x2, _IN_ORDER)
    _permutation("perm_y", perm_y, _SWAPPED)
    _require_floats(input=input)
    if weight.dtype != input.dtype:
        raise TypeError(f"weight is {weight.dtype}, but must match input, {input.dtype}")
    if input.dim() != 3 or weight.dim() != 3:
        raise ValueError(
            f"input has shape {list(input.shape)} and weight {list(weight.shape)}, but both must "
            "have 3 axes"
        )
    batches, rows, depth = input.permute(order).shape
    columns = weight.shape[2]
    require_shape("weight", weight, [batches, depth, columns])
    parts = 1 if batch_split_factor is None else batch_split_factor
    if parts < 1 or batches % parts != 0:
        raise ValueError(f"batch_split_factor is {parts}, but must divide the {batches} batches")
    product = torch.bmm(input.permute(order).float(), weight.float()).transpose(0, 1)
    if parts > 1:
        product = product.reshape(rows, parts, batches // parts * columns).transpose(0, 1)
    return product.to(input.dtype).contiguous()
