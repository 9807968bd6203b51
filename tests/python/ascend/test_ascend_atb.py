"""The flash, paged and splitfuse operators, and the masks that go with them."""

from types import SimpleNamespace

import pytest
import torch
from ascend_cases import COMPRESSED, Requests, causal, ends, everything, int32, randn

from splitfuse import ascend

HALF_TYPES = [torch.float16, torch.bfloat16]
POOLING = SimpleNamespace(runner_type="pooling")
GENERATING = SimpleNamespace(runner_type="generate")


def run(operator, order, arguments):
    """Calls by position, since the order differs from one operator to the next."""
    leading = [arguments[name] for name in order.split()]
    keywords = {name: value for name, value in arguments.items() if name not in order.split()}
    assert operator(*leading, **keywords) is None
    return arguments["out"]


def flash(case, mask, operator=ascend._npu_flash_attention):
    order = "query key value mask seq_len scale_value num_heads num_kv_heads"
    return run(operator, order, case.atb(paged=False, mask=mask, seq_len=int32(case.q_lens)))


def splitfuse(case, mask, operator=ascend._npu_paged_attention_splitfuse, nz=False):
    order = (
        "query key_cache value_cache block_table context_lens mask seq_len num_kv_heads num_heads "
        "scale_value"
    )
    return run(operator, order, case.atb(paged=True, nz=nz, mask=mask, seq_len=int32(case.q_lens)))


def prompts(**options):
    return Requests([21, 1, 0, 9], [21, 1, 0, 9], **options)


def chunks(**options):
    return Requests([21, 1, 9], [50, 33, 9], **options)


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_flash_attention_is_causal_only_if_its_mask_is(dtype):
    case = prompts(dtype=dtype, value_dim=16)
    mask = ascend.AttentionMaskBuilder("npu").get_attn_mask(30, dtype)
    case.check(flash(case, mask), case.expect(causal))
    case.check(flash(case, torch.zeros_like(mask)), case.expect(everything))


@pytest.mark.parametrize("nz", [False, True])
def test_a_float16_flash_mask_is_added(nz):
    case = prompts(dtype=torch.float16)
    mask = randn(4, 21, 21, dtype=torch.float16)
    mask[:, :, 3] = -10000
    given = torch.cat([ascend.nd_to_nz_2d(square) for square in mask]) if nz else mask
    case.check(flash(case, given), case.expect(bias=mask.__getitem__))


def test_a_bfloat16_flash_mask_hides_with_one():
    case = prompts()
    mask = (torch.rand(4, 21, 21) < 0.4).bfloat16()
    case.check(flash(case, mask), case.expect(hidden=mask.__getitem__))


@pytest.mark.parametrize("side", [128, 2048])
def test_flash_attention_v3_outgrows_its_triangle(side):
    case = Requests([150, 3], [150, 3], dtype=torch.float16)
    mask = ascend.nd_to_nz_2d(ascend.AttentionMaskBuilder().get_attn_mask(side, torch.float16))
    with ascend.settings(chip="310P", strict=True):
        out = flash(case, mask, ascend._npu_flash_attention_v3)
    case.check(out, case.expect(causal))


@pytest.mark.parametrize("nz", [False, True])
def test_flash_attention_v3_reads_its_mask(nz):
    case, v3 = prompts(), ascend._npu_flash_attention_v3
    mask = torch.zeros((1, 8, 128, 16) if nz else (128, 128), dtype=torch.float16)
    case.check(flash(case, mask, v3), case.expect())
    with ascend.settings(strict=True), pytest.raises(RuntimeError, match="above the diagonal"):
        flash(case, mask, v3)
    mask.view(-1)[-1] = -torch.inf
    with pytest.raises(RuntimeError, match="mask must be all zeros, or"):
        flash(case, mask, v3)


@pytest.mark.parametrize("kernel_type", [None, 0, 2])
def test_unpad_sees_the_whole_request(kernel_type):
    case = prompts()
    arguments = case.atb(paged=False, seq_len=int32(case.q_lens))
    order = "query key value seq_len scale_value num_heads num_kv_heads out"
    if kernel_type is None:
        run(ascend._npu_flash_attention_unpad, order, arguments)
    else:
        ascend._npu_flash_attention_unpad_v2(**arguments, kernel_type=kernel_type)
    case.check(arguments["out"], case.expect())
    with pytest.raises(RuntimeError, match="kernel_type is 1"):
        ascend._npu_flash_attention_unpad_v2(**arguments, kernel_type=1)


@pytest.mark.parametrize("flat", [False, True])
def test_qlens_is_causal_after_cached_blocks(flat):
    case = Requests([21, 3], [149, 3], block_size=128)
    mask = ascend.AttentionMaskBuilder().get_attn_mask(128, case.dtype)
    arguments = case.atb(paged=True, mask=mask, seq_len=int32(case.q_lens))
    for name in ("query", "key_cache", "value_cache") if flat else ():
        arguments[name] = arguments[name].flatten(-2)
    order = (
        "query key_cache value_cache block_table mask seq_len context_lens num_kv_heads num_heads "
        "scale_value out"
    )
    with ascend.settings(strict=True):
        out = run(ascend._npu_flash_attention_qlens, order, arguments)
    case.check(out, case.expect(causal))


@pytest.mark.parametrize("nz", [False, True])
def test_paged_attention_leaves_the_row_of_a_request_without_keys(nz):
    case = Requests([1, 1, 1], [40, 0, 5], value_dim=16)
    arguments = case.atb(paged=True, nz=nz)
    arguments["out"][1] = 7
    workspace = ascend._npu_paged_attention_get_workspace(**arguments)
    assert (workspace.dim(), workspace.dtype) == (1, torch.uint8)
    order = (
        "query key_cache value_cache num_kv_heads num_heads scale_value block_table context_lens"
    )
    out = run(ascend._npu_paged_attention, order, arguments | {"workspace": workspace})
    expected = case.expect()
    expected[0][1] = 7
    case.check(out, expected)


@pytest.mark.parametrize("chip", ["A2", "310P"])
def test_the_chip_decides_when_a_shape_fits_both_formats(chip):
    case = Requests([1], [5], heads=2, kv_heads=2, dim=16, block_size=2)
    arguments = case.atb(paged=True, nz=chip == "310P")
    with ascend.settings(chip=chip):
        ascend._npu_paged_attention(**arguments)
    case.check(arguments["out"], case.expect())


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_splitfuse_with_a_row_of_mask_per_token(dtype):
    case = chunks(dtype=dtype)
    spans = zip(case.q_lens, case.kv_lens, strict=True)
    positions = torch.cat([torch.arange(kv_len - q_len, kv_len) for q_len, kv_len in spans])
    builder = ascend.AttentionMaskBuilder(64, dtype, "npu")
    mask = builder.get_splitfuse_attn_mask(int32(case.kv_lens), positions, dtype, "npu")
    assert mask.shape == (31, 50)
    assert mask.min() == (-torch.inf if dtype == torch.float16 else mask.new_tensor(-10000))
    case.check(splitfuse(case, mask), case.expect(causal))
    bias = randn(31, 64, dtype=dtype)
    case.check(splitfuse(case, bias), case.expect(bias=bias.split(case.q_lens).__getitem__))


@pytest.mark.parametrize("compressed", [False, True])
def test_splitfuse_on_the_310p(compressed):
    case = chunks(dtype=torch.float16, block_size=64)
    builder = ascend.AttentionMaskBuilder310
    step = SimpleNamespace(
        query_start_loc=int32([0, *ends(case.q_lens)]), seq_lens=int32(case.kv_lens)
    )
    mask, operator = builder.get_splitfuse_mask(step, "npu"), ascend._npu_paged_attention_splitfuse
    if compressed:
        mask = builder.get_compressed_splitfuse_mask("npu")
        operator = ascend._npu_paged_attention_splitfuse_v2
    with ascend.settings(chip="310P", strict=True):
        case.check(splitfuse(case, mask, operator, nz=True), case.expect(causal))


def test_fused_mask_builder():
    builder = ascend.AttentionMaskBuilder("npu")
    torch.testing.assert_close(builder.get_splitfuse_attn_mask(), COMPRESSED)
    torch.testing.assert_close(builder.get_attention_mask(True, GENERATING), COMPRESSED)
    torch.testing.assert_close(builder.get_attention_mask(POOLING), COMPRESSED.bool())
    assert builder.get_attention_mask(False, GENERATING) is None
    assert builder.get_attn_mask(2, torch.float16).tolist() == [[0, -torch.inf], [0, 0]]
    assert builder.get_attn_mask(2, torch.bfloat16).tolist() == [[0, 1], [0, 0]]
    with pytest.raises(ValueError, match="dtype is torch.float32"):
        builder.get_splitfuse_attn_mask([1], int32([0]), torch.float32)


def test_310p_mask_builder():
    assert ascend.is_compressed_mask_supported()
    builder = ascend.AttentionMaskBuilder310("npu", 100)
    mask = builder.get_attention_mask(True, GENERATING)
    assert torch.equal(mask == -torch.inf, ascend.nd_to_nz_2d(COMPRESSED).bool())
    assert not builder.get_attention_mask(False, POOLING).any()


@pytest.mark.parametrize("convert", [ascend.nd_to_nz_2d, ascend.nd_to_nz_spec])
def test_nz_conversion(convert):
    matrix = torch.arange(1, 1 + 18 * 35).view(18, 35)
    nz = convert(matrix)
    assert nz.shape == (1, 3, 32, 16)
    assert nz.is_contiguous() == (convert is ascend.nd_to_nz_2d)
    row, column = torch.meshgrid(torch.arange(18), torch.arange(35), indexing="ij")
    assert torch.equal(nz[0, column // 16, row, column % 16], matrix)
    assert nz.count_nonzero() == matrix.numel()
    assert torch.equal(ascend.npu_format_cast(nz, ascend.ACL_FORMAT_FRACTAL_NZ), nz)


def test_aligned_16_copies_only_to_grow():
    aligned = ascend.aligned_16(torch.ones(17, 2))
    assert aligned.sum(1).tolist() == [2] * 17 + [0] * 15
    assert ascend.aligned_16(aligned) is aligned
