"""The fused operators against the oracle, with visibility written out from the sparse modes."""

import numpy as np
import pytest
import torch
from ascend_cases import (
    COMPRESSED,
    Requests,
    band,
    causal,
    ends,
    everything,
    in_form,
    in_layout,
    int32,
    largest_scores,
    padded,
    poison,
    randn,
)
from torch.utils._python_dispatch import TorchDispatchMode

from oracle import assert_close, assert_lse_close, attend
from splitfuse import ascend

score = ascend.npu_fused_infer_attention_score
score_v2 = ascend.npu_fused_infer_attention_score_v2
with_sinks = ascend.npu_fused_infer_attention_sink

CAUSAL = {"sparse_mode": 3, "atten_mask": COMPRESSED}
FORMS = [None, "flat", "heads first", "nz"]
MODES = {
    "none": ({"pre_tokens": 1, "next_tokens": 0}, everything),
    "top left": ({"sparse_mode": 2, "pre_tokens": 1}, lambda i, j, p: j <= i),
    "causal": ({"sparse_mode": 3, "pre_tokens": 1, "next_tokens": 5}, causal),
    "window": ({"sparse_mode": 4, "pre_tokens": 7, "next_tokens": 0}, band(7, 0)),
    "band": ({"sparse_mode": 4, "pre_tokens": 3, "next_tokens": 2}, band(3, 2)),
    "band behind": ({"sparse_mode": 4, "pre_tokens": 9, "next_tokens": -4}, band(9, -4)),
    "band ahead": ({"sparse_mode": 4, "pre_tokens": -2, "next_tokens": 6}, band(-2, 6)),
    "open band": ({"sparse_mode": 4}, everything),
}


def mode_arguments(mode):
    arguments, sees = MODES[mode]
    return arguments | ({} if mode == "none" else {"atten_mask": COMPRESSED}), sees


def ragged(**options):
    """A chunk, a decode, more queries than keys, no queries, and no keys."""
    return Requests([21, 1, 9, 0, 2], [50, 33, 4, 5, 0], **options)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "layout",
    [
        *("BSH", "BSND", "BNSD", "TND", "NTD", "NSD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD"),
        *("NTD_TND", "TND_NTD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"),
    ],
)
def test_every_layout_and_cache_form(layout, form):
    case = Requests([5], [19]) if layout == "NSD" else ragged(value_dim=16, dtype=torch.float16)
    result = score(**case.fused(layout, form, **CAUSAL), softmax_lse_flag=True)
    assert result[0].is_contiguous()
    assert result[1].numel() > 0
    case.check(result, case.expect(causal), layout)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("layout", "form"), [("TND", None), ("TND", "nz"), ("BNSD", "flat")])
def test_sparse_modes(mode, layout, form):
    case, (arguments, sees) = ragged(), mode_arguments(mode)
    result = score(**case.fused(layout, form, **arguments), softmax_lse_flag=True)
    case.check(result, case.expect(sees), layout)


def test_a_window_shows_one_key_more_than_pre_tokens():
    ramp = torch.arange(8.0).view(8, 1, 1).expand(8, 1, 16)
    out, lse = score(
        *(ramp * 0, ramp, ramp),
        input_layout="TND",
        actual_seq_lengths=[8],
        actual_seq_lengths_kv=[8],
        atten_mask=COMPRESSED[None, None].bool(),
        sparse_mode=4,
        pre_tokens=4,
        next_tokens=0,
        softmax_lse_flag=True,
    )
    assert (out[7, 0, 0], lse[7, 0, 0]) == pytest.approx((5, np.log(5)))


@pytest.mark.parametrize("form", ["flat", "nz"])
def test_blocks_behind_the_window_may_be_gone(form):
    case = Requests([2], [70])
    arguments = case.fused("TND", form, **mode_arguments("window")[0])
    case.table[0, :3] = -1
    case.check(score(**arguments), case.expect(band(7, 0)))


@pytest.mark.parametrize("layout", ["TND", "BSH"])
@pytest.mark.parametrize("form", [None, "flat", "nz"])
@pytest.mark.parametrize(("q_lens", "kv_lens"), [([0, 0], [3, 4]), ([2, 3], [0, 0])])
def test_no_queries_or_no_keys(layout, form, q_lens, kv_lens):
    case = Requests(q_lens, kv_lens)
    result = score(**case.fused(layout, form, **CAUSAL), softmax_lse_flag=True)
    case.check(result, case.expect(causal), layout)


@pytest.mark.parametrize(
    "convert", [int32, torch.tensor, lambda lengths: np.repeat(lengths, 2)[::2], tuple]
)
def test_lengths_of_any_kind(convert):
    case = ragged()
    arguments = case.fused("TND", "flat", **CAUSAL)
    for name in ("actual_seq_lengths", "actual_seq_lengths_kv"):
        arguments[name] = convert(arguments[name])
    out, lse = score(**arguments)
    assert (lse.shape, lse.dtype) == ((0,), torch.float32)
    case.check(out, case.expect(causal))


@pytest.mark.parametrize("lengths", [None, [6], [6, 6, 1]])
def test_batched_lengths_default_repeat_and_are_cut(lengths):
    case = Requests([6, 6], [6, 6])
    changes = {"actual_seq_lengths": lengths, "actual_seq_lengths_kv": lengths}
    case.check(score(**case.fused("BSH", **changes)), case.expect(), "BSH")


def test_defaults_are_one_head_and_a_scale_of_one():
    case = Requests([3], [5], heads=1, kv_heads=1, dtype=torch.float32)
    case.scale = 1.0
    tensors = (in_layout(padded(parts), "BSH") for parts in (case.q, case.k, case.v))
    case.check(score(*tensors), case.expect(), "BSH")


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (5,), (5, 1)])
@pytest.mark.parametrize(("mode", "dtype"), [(0, torch.bool), (1, torch.uint8)])
def test_full_masks(shape, mode, dtype):
    case = ragged()
    mask = (torch.rand(*shape, 24, 64) < 0.4).to(dtype)
    mask[..., 2, :] = 1
    arguments = case.fused("BSND", atten_mask=mask, sparse_mode=mode, pre_tokens=6, next_tokens=20)
    sees = everything if mode == 1 else lambda i, j, p: (i - 6 <= j) & (j <= i + 20)
    expected = case.expect(sees, hidden=lambda r: mask.reshape(-1, 24, 64).expand(5, -1, -1)[r])
    case.check(score(**arguments, softmax_lse_flag=True), expected, "BSND")


@pytest.mark.parametrize("requests", [1, 5])
def test_pse_shift_is_added_after_scaling(requests):
    case = ragged()
    bias = randn(requests, 4, 22, 64)
    expected = case.expect(causal, bias=lambda r: bias[r % requests].transpose(0, 1))
    case.check(score(**case.fused("BNSD", "flat", pse_shift=bias, **CAUSAL)), expected, "BNSD")


def test_single_token_takes_a_mask_row_per_request_and_no_query_lengths():
    case = Requests([1, 1, 1], [20, 7, 33])
    mask = torch.rand(3, 64) < 0.4
    arguments = case.fused("BSH", "flat", atten_mask=mask, actual_seq_lengths=[1, 2, 3])
    case.check(score(**arguments), case.expect(hidden=lambda r: mask[r, None]), "BSH")


@pytest.mark.parametrize(
    ("chip", "layout", "form", "sees"),
    [
        ("A2", "BSH", "flat", band(7 - 1, 0)),
        ("A2", "BSH", None, everything),
        ("A2", "BNSD", "flat", everything),
        ("310P", "BSH", "flat", everything),
        ("A2", "TND", "flat", band(7, 0)),
    ],
)
def test_which_single_token_calls_have_a_window(chip, layout, form, sees):
    case = Requests([1, 1, 1], [20, 5, 33])
    with ascend.settings(chip=chip):
        result = score(**case.fused(layout, form, **mode_arguments("window")[0]))
    case.check(result, case.expect(sees), layout)


def test_the_single_token_window_needs_neither_mode_nor_mask():
    case = Requests([1, 1], [20, 5])
    case.check(score(**case.fused("BSH", "flat", pre_tokens=7)), case.expect(band(6, 0)), "BSH")


@pytest.mark.parametrize("layout", ["TND", "BSND"])
def test_tree_masks_cover_the_last_keys(layout):
    case = Requests([4, 1, 3], [20, 9, 3])
    squares = (torch.rand(3, 4, 4) < 0.5) & ~torch.eye(4, dtype=torch.bool)
    blocks = [square[:n, :n] for square, n in zip(squares, case.q_lens, strict=True)]
    mask = torch.cat([block.flatten() for block in blocks]) if layout == "TND" else squares

    def hidden(r):
        return torch.nn.functional.pad(blocks[r], (case.kv_lens[r] - case.q_lens[r], 0))

    result = score(**case.fused(layout, "flat", sparse_mode=9, atten_mask=mask))
    case.check(result, case.expect(hidden=hidden), layout)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", ["TND_NTD", "BNSD_NBSD"])
def test_latent_attention_with_rotary_parts(layout, form):
    case = Requests([2, 1], [40, 17], kv_heads=1, dim=576, value_dim=512)
    case.v = [k[..., :512] for k in case.k]
    expected = case.expect(causal)
    whole_q, whole_k, halves = case.q, case.k, []
    for channels in (slice(512), slice(512, None)):
        case.q, case.k = ([x[..., channels] for x in parts] for parts in (whole_q, whole_k))
        halves.append(case.fused(layout, form, **CAUSAL))
    arguments = halves[0] | {"value": halves[0]["key"]}
    result = score(**arguments, query_rope=halves[1]["query"], key_rope=halves[1]["key"])
    case.check(result, expected, layout)


@pytest.mark.parametrize("mode", ["none", "top left", "causal", "window", "mask"])
@pytest.mark.parametrize("kv_lens", [[12, 3, 0], [0, 0, 0]])
def test_shared_prefix_comes_before_each_request(mode, kv_lens):
    case = Requests([6, 5, 2], kv_lens)
    key, value, bias = randn(1, 13, 2, 32), randn(1, 13, 2, 32), randn(3, 4, 6, 25)
    mask = torch.rand(3, 6, 25) < 0.3
    masked = {"sparse_mode": 1, "atten_mask": mask}, everything
    changes, sees = masked if mode == "mask" else mode_arguments(mode)
    result = score(
        **case.fused("BNSD", **changes),
        key_shared_prefix=in_layout(key, "BNSD"),
        value_shared_prefix=in_layout(value, "BNSD"),
        actual_shared_prefix_len=[10],
        pse_shift=bias,
        softmax_lse_flag=True,
    )
    case.k = [torch.cat([key[0, :10], k]) for k in case.k]
    case.v = [torch.cat([value[0, :10], v]) for v in case.v]
    hidden = mask.__getitem__ if mode == "mask" else None
    expected = case.expect(sees, hidden=hidden, bias=lambda r: bias[r].transpose(0, 1))
    case.check(result, expected, "BNSD")


@pytest.mark.parametrize("mode", ["none", "top left", "causal", "band"])
def test_left_padding(mode):
    case, (changes, sees) = Requests([6, 2, 4], [15, 9, 3]), mode_arguments(mode)
    bias = randn(1, 4, 8, 20)
    result = score(
        **case.fused("BSND", **changes)
        | {
            "query": padded(case.q, 8, end=7),
            "key": padded(case.k, 20, end=17),
            "value": padded(case.v, 20, end=17),
        },
        query_padding_size=torch.tensor([1]),
        kv_padding_size=torch.tensor([3]),
        pse_shift=bias,
        softmax_lse_flag=True,
    )

    def own_bias(r):
        return bias[0, :, 7 - case.q_lens[r] :, 17 - case.kv_lens[r] :].transpose(0, 1)

    case.check(result, case.expect(sees, bias=own_bias), "BSND", end=7)


@pytest.mark.parametrize("with_lse", [False, True])
def test_learnable_sink_joins_the_denominator_but_not_the_lse(with_lse):
    case = ragged()
    sink = randn(4) + 2
    arguments = case.fused_v2("TND", "flat", **CAUSAL)
    result = score_v2(**arguments, learnable_sink=sink, return_softmax_lse=with_lse)
    assert (result[1].numel() > 0) == with_lse
    case.check(result, (case.expect(causal, sink_logits=sink)[0], case.expect(causal)[1]))


@pytest.mark.parametrize(("layout", "form"), [("TND", None), ("TND", "nz"), ("BSH", "flat")])
@pytest.mark.parametrize("sinks", [5, 16, 100])
def test_the_window_never_hides_the_first_keys(layout, form, sinks):
    case = Requests([30, 1, 4, 2], [30, 70, 19, 3], value_dim=16)
    arguments = case.fused_v2(layout, form, **mode_arguments("window")[0])
    result = with_sinks(**arguments, sink_number=sinks, return_softmax_lse=True)
    expected = case.expect(lambda i, j, p: (j <= p) & ((j < sinks) | (j >= p - 7)))
    case.check(result, expected, layout)


def test_sink_rows_given_apart():
    case = Requests([5, 1], [20, 40], dim=48, value_dim=32)
    key, value = randn(3, 2, 48), randn(3, 2, 32)
    arguments = case.fused_v2("TND", **mode_arguments("window")[0])
    for name, tensor in (("query", arguments["query"]), ("key", arguments["key"])):
        arguments[name], arguments[f"{name}_rope"] = tensor.split([32, 16], dim=-1)
    result = with_sinks(
        **arguments,
        sink_number=3,
        key_sink=key[..., :32],
        key_rope_sink=key[..., 32:],
        value_sink=value,
    )
    case.check(result, case.expect(band(7, 0), sink_keys=key, sink_values=value))


@pytest.mark.parametrize("as_list", [True, False])
def test_out_fills_and_returns_the_callers_tensors(as_list):
    case = ragged()
    arguments = case.fused_v2("TND", "flat", return_softmax_lse=True, **CAUSAL)
    workspace = ascend._npu_fused_infer_attention_score_v2_get_max_workspace(**arguments)
    assert (workspace.dim(), workspace.dtype) == (1, case.dtype)
    out, lse = torch.empty_like(arguments["query"]), torch.empty(33, 4, 1)
    outputs = {"out": [out, lse]} if as_list else {"attention_out": out, "softmax_lse": lse}
    result = score_v2.out(**arguments, workspace=workspace, **outputs)
    assert result[0] is out and result[1] is lse
    case.check((out, lse), case.expect(causal))


def test_out_leaves_a_dummy_lse_alone():
    case = ragged()
    arguments = case.fused("TND", "flat", **CAUSAL)
    out, dummy = torch.empty_like(arguments["query"]), torch.ones(1, dtype=case.dtype)
    score.out(**arguments, out=[out, dummy])
    assert dummy == 1
    case.check(out, case.expect(causal))


def test_incre_flash_attention_counts_keys_and_returns_one_tensor():
    case = Requests([1, 1], [20, 7])
    out = ascend.npu_incre_flash_attention(
        in_layout(padded(case.q), "BNSD"),
        *(in_form(case.paged(parts), "heads first") for parts in (case.k, case.v)),
        actual_seq_lengths=case.kv_lens,
        block_table=case.table,
        block_size=16,
        num_heads=4,
        num_key_value_heads=2,
        scale_value=case.scale,
        input_layout="BNSD",
    )
    case.check(out, case.expect(), "BNSD")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_update_merges_strided_parts_and_knows_every_mark_of_an_empty_row(dtype):
    torch.manual_seed(0)
    outs, lses = randn(3, 5, 9, dtype=dtype), torch.randn(5, 3).T
    lses[0, :3], lses[:, 4] = torch.tensor([np.inf, -np.inf, -3.4e38]), np.inf
    empty = lses.abs() > 1e38
    outs[empty] = torch.nan
    parts = lses.unbind(), outs[..., :8].unbind()
    out, lse = ascend.npu_attention_update(*parts, 1)
    exact = lses.double().masked_fill(empty, -np.inf)
    weights = exact.softmax(0).nan_to_num(0)[..., None]
    assert out.dtype == dtype
    assert_close(out, (weights * outs[..., :8].double().nan_to_num(0)).sum(0))
    torch.testing.assert_close(lse, exact.logsumexp(0).float())
    assert ascend.npu_attention_update(*parts, 0)[1] is None


def fusion(case, layout, **options):
    join = torch.cat if layout == "TND" else padded
    tensors = [in_layout(join(parts), layout) for parts in (case.q, case.k, case.v)]
    return ascend.npu_fusion_attention(*tensors, 4, layout, scale=case.scale, **options)


@pytest.mark.parametrize("layout", ["BSH", "SBH", "BSND", "BNSD"])
def test_fusion_attention_scales_its_bias_too(layout):
    case = Requests([6, 6], [9, 9])
    pse, mask, sink = randn(2, 4, 1, 9), torch.rand(6, 9) < 0.3, torch.randn(4)
    out, largest, total, *rest = fusion(case, layout, pse=pse, atten_mask=mask, sink=sink)
    assert len(rest) == 4
    assert largest.shape == total.shape == (2, 4, 6, 8)
    expected = case.expect(
        hidden=lambda r: mask,
        bias=lambda r: pse[r].transpose(0, 1).double() * case.scale,
        sink_logits=sink,
    )
    case.check((out, (largest + total.log())[..., :1]), expected, layout)


@pytest.mark.parametrize(
    ("options", "sees"),
    [
        ({"sparse_mode": 3}, everything),
        ({"sparse_mode": 3, "atten_mask": COMPRESSED.bool()}, causal),
        ({"atten_mask": COMPRESSED[:6, :9].bool()}, lambda i, j, p: j <= i),
    ],
)
def test_packed_fusion_attention(options, sees):
    case = Requests([6, 3], [9, 5])
    options = options | {"actual_seq_qlen": [6, 9], "actual_seq_kvlen": [9, 14]}
    out, largest, total, *_ = fusion(case, "TND", softmax_layout="TND", **options)
    case.check((out, (largest + total.log())[..., :1]), case.expect(sees))
    assert_lse_close(largest[..., 0], largest_scores(case, lambda r, *at: sees(*at)), case.dtype)
    for heads_first, by_token in zip(
        fusion(case, "TND", **options)[1:3], (largest, total), strict=True
    ):
        assert torch.equal(heads_first[:6].reshape(4, 6, 8), by_token[:6].transpose(0, 1))


@pytest.mark.parametrize("size", [0, 1, 1000])
def test_fusion_attention_returns_the_largest_score(size):
    """Size 0 makes all scores equal, which is the worst case for finding the largest."""
    case = Requests([40], [700], dtype=torch.float32)
    case.q[0] *= size
    pse, sink, mask = size * torch.randn(1, 4, 40, 700), torch.randn(4), torch.rand(40, 700) < 0.3
    mask[3] = True
    options = {"pse": pse, "atten_mask": mask}
    exact = largest_scores(
        case, lambda *_: ~mask, lambda r: pse[r].transpose(0, 1).double() * case.scale
    )
    _, largest, total, *_ = fusion(case, "BSND", **options)
    assert_lse_close(largest[0, ..., 0].T, exact, case.dtype)
    assert not total[0, :, 3].any()
    if size == 0:
        torch.testing.assert_close(total[0, 0, :, 0], (~mask).sum(1).float(), rtol=2e-5, atol=0)
    largest = fusion(case, "BSND", sink=sink, **options)[1]
    assert_lse_close(largest[0, ..., 0].T, exact.maximum(sink), case.dtype)


def prompt(case, layout, **options):
    arguments = case.fused(layout, **options)
    return ascend.npu_prompt_flash_attention(scale_value=arguments.pop("scale"), **arguments)


def top_left(i, j, p):
    return j <= i


@pytest.mark.parametrize(
    ("layout", "options", "sees"),
    [
        ("BSH", {}, everything),
        ("BSND", {"atten_mask": torch.zeros(6, 9).bool()}, top_left),
        ("BSH", {"atten_mask": COMPRESSED[:6, :9], "sparse_mode": 1}, top_left),
        ("BNSD", {"atten_mask": COMPRESSED, "sparse_mode": 2}, top_left),
        ("BNSD_BSND", {"atten_mask": COMPRESSED, "sparse_mode": 3}, causal),
        ("BSH", {"atten_mask": COMPRESSED, "sparse_mode": 4, "pre_tokens": 2}, band(2, 0)),
        ("TND", {"atten_mask": COMPRESSED, "sparse_mode": 3}, causal),
    ],
)
@pytest.mark.parametrize("q_lens", [[6, 3], [1, 0]])
def test_prompt_flash_attention_has_no_rules_for_one_token(layout, options, sees, q_lens):
    case = Requests(q_lens, [9, 5])
    case.check(prompt(case, layout, **options), case.expect(sees), layout)


@pytest.mark.parametrize("name", ["padding_mask", "deq_scale1", "deq_scale2", "quant_scale1"])
def test_prompt_flash_attention_refuses_by_name(name):
    with pytest.raises(RuntimeError, match=f": {name} must be left out"):
        prompt(Requests([2], [2]), "BSH", **{name: torch.ones(1)})


@pytest.mark.parametrize("extras", [{}, {"softmax_lse_flag": True, "quant_scale2": torch.ones(1)}])
@pytest.mark.parametrize(
    ("layout", "form"),
    [("BSH", None), ("BNSD_NBSD", "heads first"), ("TND_NTD", "flat"), ("TND", "nz")],
)
def test_inferred_outputs_are_those_of_the_call(layout, form, extras):
    arguments = Requests([3, 2], [20, 9], value_dim=16).fused(layout, form, **extras)
    expected = [(x.shape, x.dtype) for x in score(**arguments)]
    first = ascend._npu_fused_infer_attention_score_infer_output
    given = {name: x for name, x in arguments.items() if name in first.__signature__.parameters}
    assert [(x.shape, x.dtype) for x in first(**given)] == expected
    names = {
        "num_heads": "num_query_heads",
        "softmax_lse_flag": "return_softmax_lse",
        "quant_scale2": "quant_scale_out",
    }
    second = ascend._npu_fused_infer_attention_score_v2_infer_output
    given = {names.get(name, name): x for name, x in given.items()}
    assert [(x.shape, x.dtype) for x in second(**given)] == expected
    with pytest.raises(RuntimeError, match="out_dtype must be left out"):
        second(**given, out_dtype=1)


def test_fusion_attention_skips_the_padding_that_a_last_zero_marks():
    case = Requests([6, 3], [6, 3])
    tensors = [torch.cat([*x, poison(x[0], 4, *x[0].shape[1:])]) for x in (case.q, case.k, case.v)]
    lengths = [*ends(case.q_lens), 0]
    out = ascend.npu_fusion_attention(
        *tensors, 4, "TND", scale=case.scale, actual_seq_qlen=lengths, actual_seq_kvlen=lengths
    )[0]
    case.check(out[:9], case.expect())
    assert not out[9:].any()


class LargestNewTensor(TorchDispatchMode):
    num_bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.num_bytes = max(self.num_bytes, result.nbytes)
        return result


def test_a_compressed_mask_is_never_expanded():
    case = Requests([64], [131072], heads=1, kv_heads=1, dim=16, block_size=128)
    arguments = case.fused("TND", "flat", **CAUSAL)
    with LargestNewTensor() as largest:
        out, _ = score(**arguments)
    assert largest.num_bytes == out.nbytes
    rows = slice(30, 32)
    expected, _ = attend(case.q[0][rows], *case.k, *case.v, q_start=131038, scale=case.scale)
    assert_close(out[rows], expected)
