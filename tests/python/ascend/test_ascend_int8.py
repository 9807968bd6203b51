"""int8 keys, values and outputs."""

import pytest
import torch
from ascend_cases import COMPRESSED, Requests, causal, in_layout, int32, padded, randn

from splitfuse import ascend

score = ascend.npu_fused_infer_attention_score

KV_LENS = [20, 7, 33]
# The mode, and the shape of a scale for 3 requests, 2 heads of 32, and 7 blocks of 16.
GRANULARITIES = {
    "tensor": (0, (1,)),
    "channel": (0, (64,)),
    "head and channel": (0, (1, 2, 1, 32)),
    "token": (1, (1, 3, 40)),
    "head": (2, (2,)),
    "token and head": (3, (3, 2, 40)),
    "slot": (4, (7, 16)),
    "slot and head": (5, (7, 2, 16)),
}


def int8_requests(q_lens=(1, 1, 1), **options):
    case = Requests(list(q_lens), KV_LENS, **options)
    case.k, case.v = (
        [torch.randint(-128, 128, part.shape, dtype=torch.int8) for part in parts]
        for parts in (case.k, case.v)
    )
    return case


def scales(shape, dtype=torch.float32):
    return (torch.rand(shape) / 100 + 0.005).to(dtype)


def dequantized(case, parts, mode, scale, offset=None):
    def spread(factor, request):
        factor, length = factor.double(), KV_LENS[request]
        if mode in (0, 2):
            return factor.reshape(min(2, factor.numel()), -1)
        if mode in (1, 3):
            return factor.reshape(3, -1, 40)[request, :, :length].T[..., None]
        return factor.reshape(7, -1, 16).transpose(1, 2).flatten(0, 1)[case.slots(request), :, None]

    return [
        (part + (0 if offset is None else spread(offset, request))) * spread(scale, request)
        for request, part in enumerate(parts)
    ]


@pytest.mark.parametrize("with_offsets", [False, True])
@pytest.mark.parametrize(
    ("granularity", "form"),
    [
        (granularity, form)
        for granularity in GRANULARITIES
        for form in (None, "flat", "nz")
        if form or "slot" not in granularity
    ],
)
def test_every_antiquant_mode(granularity, form, with_offsets):
    case, (mode, shape) = int8_requests(), GRANULARITIES[granularity]
    arguments = case.fused("BNSD", form)
    dtype, real = torch.bfloat16 if mode in (0, 2) else torch.float32, []
    for name, parts in (("key", case.k), ("value", case.v)):
        scale = scales(shape, dtype)
        offset = randn(*shape, dtype=dtype) * 20 if with_offsets else None
        arguments |= {
            f"{name}_antiquant_mode": mode,
            f"{name}_antiquant_scale": scale,
            f"{name}_antiquant_offset": offset,
        }
        real.append(dequantized(case, parts, mode, scale, offset))
    case.k, case.v = real
    case.check(score(**arguments, softmax_lse_flag=True), case.expect(), "BNSD")


@pytest.mark.parametrize("sign", [1, -1])
def test_keys_by_channel_with_values_by_token_under_the_newer_names(sign):
    case = int8_requests([5, 7, 2])
    key_scale, value_scale = sign * scales((2, 32), torch.bfloat16), scales((3, 40))
    result = ascend.npu_fused_infer_attention_score_v2(
        **case.fused_v2("BSH", "flat", sparse_mode=3, atten_mask=COMPRESSED),
        dequant_scale_key=key_scale,
        dequant_scale_value=value_scale,
        value_quant_mode=1,
    )
    case.k = dequantized(case, case.k, 0, key_scale)
    case.v = dequantized(case, case.v, 1, value_scale)
    case.check(result, case.expect(causal), "BSH")


@pytest.mark.parametrize(("mode", "shape"), [(0, (2,)), (0, (2, 2, 1, 32)), (1, (2, 3, 40))])
def test_combined_scales_hold_keys_then_values(mode, shape):
    case = int8_requests()
    scale, offset = scales(shape), torch.randn(shape) * 20
    arguments = case.fused("BSH", antiquant_scale=scale, antiquant_offset=offset)
    case.k = dequantized(case, case.k, mode, scale[0], offset[0])
    case.v = dequantized(case, case.v, mode, scale[1], offset[1])
    case.check(score(**arguments, antiquant_mode=mode), case.expect(), "BSH")


def test_int8_keys_with_a_rotary_part():
    case = int8_requests()
    scale = scales((2, 64))
    query_rope, key_rope = randn(3, 1, 4, 16), [randn(length, 2, 16) for length in KV_LENS]
    result = score(
        **case.fused("BSND", "flat", antiquant_scale=scale),
        query_rope=query_rope,
        key_rope=case.paged(key_rope).flatten(2),
    )
    keys = dequantized(case, case.k, 0, scale[0])
    case.q = [torch.cat(pair, -1) for pair in zip(case.q, query_rope, strict=True)]
    case.k = [torch.cat(pair, -1) for pair in zip(keys, key_rope, strict=True)]
    case.v = dequantized(case, case.v, 0, scale[1])
    case.check(result, case.expect(), "BSND")


def test_quantise_scatter_and_decode():
    case = Requests([1, 1, 1], KV_LENS, dtype=torch.float16)
    scale = scales((2, 64), torch.float16) * 4
    caches = torch.zeros(2, 7, 16, 64, dtype=torch.int8)
    slots = case.all_slots()
    indices = torch.stack([slots // 16, slots % 16], dim=1)
    stored = []
    for cache, parts, factor in zip(caches, (case.k, case.v), scale, strict=True):
        rows = ascend.npu_quantize(torch.cat(parts).flatten(1), factor, None, torch.qint8, -1, True)
        ascend.npu_scatter_nd_update_(cache, indices, rows)
        stored.append(dequantized(case, rows.view(-1, 2, 32).split(KV_LENS), 0, factor))
    out = ascend.npu_incre_flash_attention(
        in_layout(padded(case.q), "BSH"),
        *caches,
        num_key_value_heads=2,
        num_heads=4,
        actual_seq_lengths=int32(KV_LENS),
        scale_value=case.scale,
        block_size=16,
        block_table=case.table,
        antiquant_scale=scale,
    )
    case.k, case.v = stored
    case.check(out, case.expect(), "BSH")


@pytest.mark.parametrize("shape", [(1,), (1, 4, 1, 32)])
def test_int8_output(shape):
    case = Requests([4, 4], [9, 9], dtype=torch.float32)
    scale, offset = torch.rand(shape) * 50 + 100, torch.randn(shape) * 10
    out, _ = score(**case.fused("BNSD", quant_scale2=scale, quant_offset2=offset))
    exact = in_layout(torch.from_numpy(case.expect()[0]).view(2, 4, 4, 32), "BNSD") * scale + offset
    assert out.dtype == torch.int8
    assert exact.abs().max() > 130
    assert (out - exact.clamp(-128, 127)).abs().max() <= 0.501


def test_quantize_rounds_to_even_and_saturates():
    values = torch.tensor([[127, 0.6, -0.6, 1.9, 0.5, 1.5, 300, -300]])
    stored = ascend.npu_quantize(values, torch.ones(8), None, torch.qint8)
    assert stored.dtype == torch.int8
    assert stored.tolist() == [[127, 1, -1, 2, 0, 2, 127, -128]]


@pytest.mark.parametrize(
    ("dtype", "axis", "div_mode", "expected"),
    [
        (torch.quint8, 0, True, [[5, 0], [14, 18]]),
        (torch.int32, 1, True, [[5, 6], [9, 18]]),
        (torch.qint8, 0, False, [[17, -54], [33, 127]]),
        (torch.qint8, -2, False, [[17, -31], [74, 127]]),
    ],
)
def test_quantize_along_an_axis(dtype, axis, div_mode, expected):
    values, scale = torch.tensor([[8.0, -16], [16, 32]]), torch.tensor([2.0, 4])
    stored = ascend.npu_quantize(values, scale, int32([1, 10]), dtype, axis, div_mode)
    assert stored.tolist() == expected
