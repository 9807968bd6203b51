"""The operators around latent attention, against float64."""

import pytest
import torch
from ascend_cases import cos_and_sin, in_halves, randn, rms_norm, rotate_pairs, to_nz

from oracle import assert_close
from splitfuse import ascend

TYPES = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def angles(*shape):
    return 6 * torch.rand(shape, dtype=torch.float64)


def assert_rounded_once(result, exact):
    """Each element is the nearest of its type, but for float32's own error."""
    steps = (exact.to(result.dtype).double() - exact).abs()
    assert result.is_contiguous() and result.shape == exact.shape
    assert ((result.double() - exact).abs() <= steps + 2e-6 * exact.abs().max()).all()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("positions", [1, 5])
def test_interleave_rope_leaves_the_pairs_in_halves(dtype, positions):
    x, turn = (
        randn(2, 5, 3, 192, dtype=dtype).transpose(1, 2)[..., 128:],
        angles(2, 1, positions, 32),
    )
    out = ascend.npu_interleave_rope(x, *cos_and_sin(turn))
    assert out.dtype == dtype
    assert_rounded_once(out, in_halves(rotate_pairs(x, turn)))


@pytest.mark.parametrize("dtype", TYPES)
def test_rotary_mul(dtype):
    x, turn = randn(2, 5, 3, 64, dtype=dtype), angles(1, 5, 1, 32)
    cos, sin = cos_and_sin(turn)
    halves = torch.complex(*x.double().chunk(2, dim=-1)) * (1j * turn).exp()
    assert_rounded_once(ascend.npu_rotary_mul(x, cos, sin), in_halves(halves))

    cos, sin = (part[..., :32].repeat_interleave(2, dim=-1) for part in (cos, sin))
    neighbours = torch.view_as_real(rotate_pairs(x, turn)).flatten(-2)
    assert_rounded_once(ascend.npu_rotary_mul(x, cos, sin, "interleave"), neighbours)
    matrix = torch.block_diag(*[torch.tensor([[0, 1], [-1, 0]], dtype=dtype)] * 32)
    assert_rounded_once(ascend.npu_rotary_mul(x, cos, sin, rotate=matrix), neighbours)


@pytest.mark.parametrize("axes", [1, 2])
def test_rms_norm(axes):
    x = 1e-3 * randn(3, 4, 32)
    gamma = randn(*x.shape[-axes:])
    out, inverse = ascend.npu_rms_norm(x, gamma, 1e-6)
    rows = x.flatten(-axes)
    assert_rounded_once(out, rms_norm(rows, gamma.flatten(), 1e-6).view(x.shape))
    assert inverse.shape == (*x.shape[:-axes], *[1] * axes)
    assert_close(inverse.flatten(), (rows.double().square().mean(-1) + 1e-6).rsqrt().flatten())


class Latents:
    """Two requests of 20 tokens, with the rows that the caches should get."""

    def __init__(self):
        self.kv, self.gamma, turn = randn(2, 1, 20, 576), randn(512), angles(2, 1, 20, 32)
        self.cos, self.sin = cos_and_sin(turn)
        self.rows = [
            in_halves(rotate_pairs(self.kv[..., 512:], turn)),
            rms_norm(self.kv[..., :512], self.gamma, 0.25),
        ]

    def write(self, index, caches, **options):
        return ascend.npu_kv_rmsnorm_rope_cache(
            self.kv, self.gamma, self.cos, self.sin, index, *caches, epsilon=0.25, **options
        )


def paged_caches(dtype=torch.bfloat16):
    return [torch.full((5, 16, 1, width), 7, dtype=dtype) for width in (64, 512)]


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("mode", ["PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ"])
def test_latents_reach_their_slots(mode, int8):
    latents, caches = Latents(), paged_caches(torch.int8 if int8 else torch.bfloat16)
    if "BLK" in mode:
        index = torch.tensor([48, 0, -1, 32])
        slots = torch.tensor([*range(48, 64), *range(4), *[-1] * 16, *range(32, 36)])
    else:
        index = slots = torch.randperm(80)[:40].index_fill(0, torch.tensor([3, 39]), -1)
    scales = {"k_rope_scale": 90 * torch.rand(64), "c_kv_scale": 90 * torch.rand(512)}
    results = latents.write(
        index, caches, cache_mode=mode, is_output_kv=True, **(scales if int8 else {})
    )
    assert results[0] is caches[0] and results[1] is caches[1]
    for cache, rows, out, scale in zip(
        caches, latents.rows, results[2:], scales.values(), strict=True
    ):
        assert_rounded_once(out, rows)
        stored = (rows * scale).clamp(-128, 127) if int8 else rows
        expected = torch.full(cache.shape, 7.0, dtype=torch.float64)
        expected.flatten(0, 1)[slots[slots >= 0]] = stored.flatten(0, 2)[slots >= 0, None]
        if mode.endswith("NZ"):
            order = torch.arange(cache.numel()).view(cache.shape).flatten(2)
            order = torch.stack(order.split(32 if int8 else 16, dim=2), dim=1)
            expected = expected.flatten()[order].view(cache.shape)
        if int8:
            assert (cache - expected).abs().max() <= 0.5001
        else:
            assert_rounded_once(cache, expected)


def test_the_nz_bytes_are_those_that_attention_reads():
    latents, plain, tiled = Latents(), paged_caches(), paged_caches()
    latents.write(torch.arange(40), plain, cache_mode="PA")
    latents.write(torch.arange(40), tiled, cache_mode="PA_NZ")
    assert all(
        torch.equal(to_nz(a).flatten(), b.flatten()) for a, b in zip(plain, tiled, strict=True)
    )


def test_unpaged_caches_take_positions():
    latents = Latents()
    caches = [torch.zeros(2, 1, 30, width, dtype=torch.bfloat16) for width in (64, 512)]
    index = torch.stack([torch.arange(10, 30), torch.arange(-1, 19)])
    latents.write(index, caches)
    for cache, rows in zip(caches, latents.rows, strict=True):
        expected = torch.zeros(cache.shape, dtype=torch.float64)
        expected[0, :, 10:], expected[1, :, :19] = rows[0], rows[1, :, 1:]
        assert_rounded_once(cache, expected)
    with pytest.raises(RuntimeError, match="index holds 30, but the caches have 30 positions"):
        latents.write(index + 1, caches)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"index": torch.arange(41, 81)}, "index"),
        ({"index": torch.arange(39)}, r"index has shape \[39\]"),
        ({"cache_mode": "PA_BLK_BNSD", "index": torch.arange(4)}, "multiples of 16"),
        ({"cache_mode": "NZ"}, "cache_mode is 'NZ'"),
        ({"cache_mode": "Norm"}, "k_cache has shape"),
        ({"c_kv_scale": torch.ones(512)}, "ckv_cache is torch.bfloat16, but must be torch.int8"),
        ({"k_rope_offset": torch.ones(64)}, "k_rope_offset must be left out"),
        ({"c_kv_offset": torch.ones(512)}, "c_kv_offset must be left out"),
        ({"v": torch.ones(1)}, "v must be left out"),
    ],
)
def test_a_refused_write_leaves_both_caches_alone(changes, message):
    caches = paged_caches()
    with pytest.raises(RuntimeError, match=message):
        Latents().write(caches=caches, **{"index": torch.arange(40), "cache_mode": "PA"} | changes)
    assert all(cache.eq(7).all() for cache in caches)


def test_strict_mode_has_the_sizes_and_the_undefined_results_of_the_npu():
    latents = Latents()
    latents.cos, latents.sin = latents.cos.bfloat16(), latents.sin.bfloat16()
    with ascend.settings(strict=True):
        assert latents.write(torch.arange(40), paged_caches(), cache_mode="PA")[3].isnan().all()
        with pytest.raises(RuntimeError, match="index is torch.int32"):
            latents.write(torch.arange(40).int(), paged_caches(), cache_mode="PA")
        with pytest.raises(RuntimeError, match="last axis of x is 32"):
            ascend.npu_interleave_rope(*randn(3, 1, 1, 1, 32))


@pytest.mark.parametrize("dtype", [*TYPES, torch.float32])
@pytest.mark.parametrize(("swapped", "parts"), [(False, 1), (True, 1), (True, 2)])
def test_transpose_batchmatmul(dtype, swapped, parts):
    x, weight = randn(4, 3, 64, dtype=dtype), randn(4, 64, 16, dtype=dtype)
    expected = torch.einsum("bmk,bkn->mbn", x.double(), weight.double())
    if parts > 1:
        expected = torch.stack([expected[:, :2].flatten(1), expected[:, 2:].flatten(1)])
    out = ascend.npu_transpose_batchmatmul(
        x.transpose(0, 1) if swapped else x,
        weight,
        perm_x1=(1, 0, 2) if swapped else None,
        perm_y=(1, 0, 2),
        batch_split_factor=parts,
    )
    assert out.dtype == dtype
    assert_rounded_once(out, expected)


@pytest.mark.parametrize(
    "change",
    [
        {"bias": torch.ones(1)},
        {"scale": torch.ones(1)},
        {"perm_x1": [0, 2, 1]},
        {"perm_x2": [1, 0, 2]},
        {"perm_y": [0, 1, 2]},
        {"batch_split_factor": 3},
    ],
)
def test_transpose_batchmatmul_refuses_by_name(change):
    with pytest.raises(RuntimeError, match=next(iter(change))):
        ascend.npu_transpose_batchmatmul(*randn(2, 4, 4, 4), **change)


def test_angles_must_fit():
    x = randn(2, 3, 4, 64)
    with pytest.raises(RuntimeError, match=r"r2 has shape \[2, 1, 4, 32\]"):
        ascend.npu_rotary_mul(x, x, x[:, :1, :, :32])
    with pytest.raises(RuntimeError, match="rotary_mode is 'quarter'"):
        ascend.npu_rotary_mul(x, x, x, "quarter")
