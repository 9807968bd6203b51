"""What is refused always, and what only in strict mode."""

import pytest
import torch
from ascend_cases import COMPRESSED, Requests, int32

from splitfuse import ascend

score = ascend.npu_fused_infer_attention_score
ONE = torch.ones(1)
CAUSAL = {"sparse_mode": 3, "atten_mask": COMPRESSED}


def step(**options):
    return Requests([3, 5], [20, 9], **{"dim": 64} | options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actual_seq_lengths": [3, 5]}, r"per-request lengths, but must be cumulative.*\[3, 8\]"),
        ({"actual_seq_lengths": [5, 3]}, "per-request lengths, but must be cumulative"),
        ({"actual_seq_lengths": [3, 7]}, r"8 tokens, but the last end .* is 7.*query\[:7\]"),
        ({"actual_seq_lengths": [0, 3, 8]}, "no leading 0"),
        ({"actual_seq_lengths": None}, "actual_seq_lengths is required"),
        ({"actual_seq_lengths": [3.0, 8.0]}, "actual_seq_lengths .* integers"),
        ({"actual_seq_lengths_kv": [40, 49]}, "looks cumulative, but must be per-request"),
        ({"actual_seq_lengths_kv": [20, -1]}, "actual_seq_lengths_kv holds -1"),
        ({"actual_seq_lengths_kv": [20, 17]}, "block_table"),
        ({"block_table": int32([[1, 2]])}, "block_table has shape"),
        ({"block_size": 128}, "block_size is 128, but key has blocks of 16"),
        ({"key": torch.zeros(4, 16, 2, 64)}, "heads first"),
        ({"atten_mask": COMPRESSED[:8, :20]}, r"\[8, 20\], but must be the compressed mask"),
        ({"atten_mask": COMPRESSED.half()}, "atten_mask is torch.float16"),
        ({"atten_mask": None}, "sparse_mode 3 needs the compressed"),
        ({"sparse_mode": 0}, "takes no atten_mask in sparse_mode 0"),
        ({"sparse_mode": 6}, "sparse_mode is 6"),
        ({"sparse_mode": 9}, "sparse_mode 9 needs"),
        ({"sparse_mode": 4, "pre_tokens": 2, "next_tokens": -3}, "sum must not be negative"),
        ({"input_layout": "THD"}, "input_layout is 'THD'"),
        ({"num_heads": 0}, "num_heads is 0"),
        ({"num_heads": 2}, "4 heads in input_layout TND, but num_heads is 2"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ({"inner_precise": 4}, "inner_precise is 4"),
        ({"query": [1.0]}, "query is of type list"),
        (
            {"query_rope": torch.ones(8, 4, 8), "key_rope": torch.ones(4, 16, 32)},
            r"query_rope .* \[8, 4, 16\]",
        ),
        ({"softcap": 30.0}, "no argument softcap"),
        ({"antiquant_mode": 1}, "antiquant_mode must be"),
        ({"key_antiquant_mode": 1}, "key_antiquant_mode must be"),
        ({"antiquant_scale": torch.ones(2)}, "antiquant_scale needs an int8 key"),
        ({"actual_shared_prefix_len": [1]}, "actual_shared_prefix_len must be left out"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(RuntimeError, match=f"^npu_fused_infer_attention_score: .*{message}"):
        score(**step().fused("TND", "flat", **CAUSAL | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"atten_mask": torch.zeros(2, 1, 5, 19).bool()}, "atten_mask .* 5 queries, 20 keys"),
        ({"atten_mask": torch.zeros(1, 20).bool()}, "atten_mask .* 5 queries, 20 keys"),
        ({"pse_shift": torch.zeros(2, 3, 5, 20)}, "pse_shift .* 4 or 1 heads"),
        ({"actual_seq_lengths": [3, 8]}, "looks cumulative"),
        ({"actual_seq_lengths_kv": [20, 29]}, "looks cumulative"),
        ({"kv_padding_size": torch.tensor([1])}, "kv_padding_size is .* leaves 0"),
    ],
)
def test_a_mistake_in_a_batched_call_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        score(**step().fused("BSH", **changes))


def optional_arguments(operator, arguments):
    parameters = operator.__signature__.parameters.values()
    return [p.name for p in parameters if p.default is None and p.name not in arguments]


@pytest.mark.parametrize(
    ("operator", "build", "harmless"),
    [
        (score, Requests.fused, {"quant_scale2"}),
        (ascend.npu_fused_infer_attention_score_v2, Requests.fused_v2, {"quant_scale_out"}),
        (
            ascend.npu_fused_infer_attention_sink,
            Requests.fused_v2,
            {"quant_scale_out", "meta_data"},
        ),
    ],
)
def test_no_optional_argument_is_dropped(operator, build, harmless):
    arguments = build(step(), "TND", "flat", **CAUSAL)
    for name in set(optional_arguments(operator, arguments)) - harmless:
        with pytest.raises(RuntimeError, match=rf"\b{name}\b"):
            operator(**arguments, **{name: 1 if name.endswith("_dtype") else ONE})


def test_missing_and_surplus_arguments_are_named():
    with pytest.raises(RuntimeError, match="key, value must be given"):
        score(ONE)
    with pytest.raises(RuntimeError, match="'value'] may go by position"):
        score(ONE, ONE, ONE, None)


def test_errors_use_the_operators_own_names():
    with pytest.raises(RuntimeError, match="_v2: actual_seq_qlen is"):
        ascend.npu_fused_infer_attention_score_v2(**step().fused_v2("TND", actual_seq_qlen=[3, 5]))


def test_per_request_key_lengths_are_refused_without_paging():
    with pytest.raises(RuntimeError, match="actual_seq_lengths_kv .* must be cumulative"):
        score(**step().fused("TND", actual_seq_lengths_kv=[20, 9]))


def test_a_refused_call_leaves_out_alone():
    arguments = step().fused("TND", "flat", softmax_lse_flag=True)
    out = torch.ones_like(arguments["query"])
    with pytest.raises(RuntimeError, match=r"softmax_lse has shape \[1\]"):
        score.out(**arguments, out=[out, ONE])
    assert out.eq(1).all()


@pytest.mark.parametrize(
    "change",
    [
        {"keep_prob": 0.9},
        {"dropout_mask": ONE},
        {"padding_mask": ONE},
        {"prefix": [1]},
        {"sparse_mode": 5},
        {"softmax_layout": "TND"},
        {"actual_seq_qlen": [2]},
    ],
)
def test_fusion_attention_refuses_what_only_training_needs(change):
    with pytest.raises(RuntimeError, match=next(iter(change))):
        ascend.npu_fusion_attention(*torch.ones(3, 1, 2, 16), 1, "BSH", **change)


def test_there_is_no_backward_pass():
    tensors = [torch.ones(1, 2, 16, requires_grad=True)] * 3
    with pytest.raises(RuntimeError, match="grad"):
        ascend.npu_fusion_attention(*tensors, 1, "BSH")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("paged_attention_splitfuse", {"seq_len": int32([3, 8])}, "looks cumulative"),
        ("paged_attention_splitfuse", {"mask": torch.zeros(8, 19)}, r"must cover \[8, 20\]"),
        ("paged_attention_splitfuse", {"mask": COMPRESSED}, "takes no compressed mask"),
        ("paged_attention_splitfuse_v2", {"mask": COMPRESSED, "mask_type": 3}, "mask_type is 3"),
        ("flash_attention_qlens", {"mask": COMPRESSED}, r"\[128, 128\]"),
        ("flash_attention", {"mask": torch.zeros(4, 4)}, r"must cover \[5, 5\]"),
        ("flash_attention", {"mask": torch.full((5, 5), -torch.inf).bfloat16()}, "1 to hide"),
        ("flash_attention_v3", {"mask_type": 1}, "mask_type is 1"),
    ],
)
def test_a_mistake_in_an_atb_call_is_named(name, changes, message):
    paged = name not in ("flash_attention", "flash_attention_v3")
    arguments = step().atb(paged=paged, mask=torch.zeros(8, 20), seq_len=int32([3, 5]))
    with pytest.raises(RuntimeError, match=message):
        getattr(ascend, f"_npu_{name}")(**arguments | changes)


def assert_only_strict_mode_refuses(call, message, chip="A2"):
    call()
    with ascend.settings(chip=chip, strict=True), pytest.raises(RuntimeError) as error:
        call()
    assert error.match(message)
    assert error.match("strict mode")


@pytest.mark.parametrize(
    ("sizes", "layout", "form", "changes", "message"),
    [
        ({"dtype": torch.float32}, "TND", None, {}, "query is torch.float32"),
        ({"dim": 32}, "TND", None, {}, r"\(32, 32\)"),
        ({"dim": 520}, "BSH", None, {}, "head size is 520"),
        ({"heads": 130}, "BSH", None, {}, "at most 64"),
        ({"block_size": 8}, "TND", "flat", {}, "a multiple of 16"),
        ({}, "BSH", "flat", {}, "a multiple of 128"),
        ({}, "TND", "flat", {"block_size": 0}, "block_size is 0"),
        ({"block_size": 128}, "BSH", "heads first", {}, "BNSD or TND"),
        ({}, "TND", None, CAUSAL | {"sparse_mode": 2}, "sparse_mode is 2"),
        ({"dim": 192}, "TND", None, CAUSAL | {"sparse_mode": 4}, "64 or 128"),
        ({}, "TND", None, CAUSAL | {"atten_mask": COMPRESSED.T}, "above the diagonal"),
        ({"block_size": 128}, "BSH", "flat", {"atten_mask": COMPRESSED[:5, :20]}, "at least 128"),
    ],
)
def test_fused_limits(sizes, layout, form, changes, message):
    arguments = step(**sizes).fused(layout, form, **changes)
    assert_only_strict_mode_refuses(lambda: score(**arguments), message)


def test_limits_of_the_optional_features():
    case = step()
    plain, packed = case.fused("BSND"), case.fused_v2("TND")
    int8 = plain | {"key": plain["key"].to(torch.int8), "value": plain["value"].to(torch.int8)}
    by_head = {f"{name}_antiquant_mode": 2 for name in ("key", "value")}
    by_head |= {f"{name}_antiquant_scale": torch.ones(2).bfloat16() for name in ("key", "value")}
    for call, message in (
        (lambda: score(**plain, query_rope=plain["query"], key_rope=plain["key"]), "128 or 512"),
        (lambda: score(**int8, antiquant_scale=torch.ones(2)), "antiquant_scale is torch.float32"),
        (lambda: score(**int8, **by_head), "modes 0 or 1"),
        (
            lambda: ascend.npu_fused_infer_attention_score_v2(
                **packed, learnable_sink=torch.ones(4)
            ),
            "learnable_sink is torch.float32",
        ),
        (lambda: ascend.npu_attention_update([ONE], [torch.ones(1, 4)], 0), "a multiple of 8"),
    ):
        assert_only_strict_mode_refuses(call, message)


@pytest.mark.parametrize(
    ("name", "chip", "sizes", "changes", "message"),
    [
        ("paged_attention_splitfuse", "310P", {}, {}, "needs FRACTAL_NZ"),
        ("paged_attention_splitfuse", "A2", {"value_dim": 32}, {}, "value_cache is 32"),
        ("paged_attention_splitfuse", "A2", {"block_size": 512}, {}, "at most 16384"),
        ("paged_attention_splitfuse", "A2", {}, {"seq_len": [3, 5]}, "seq_len is a list"),
        ("paged_attention_splitfuse_v2", "A2", {}, {"mask": COMPRESSED}, "310P only"),
        (
            "flash_attention_qlens",
            "A2",
            {"block_size": 128},
            {"mask": COMPRESSED[:128, :128]},
            "context_lens - seq_len is 17",
        ),
    ],
)
def test_atb_limits(name, chip, sizes, changes, message):
    mask = torch.zeros(8, 20).bfloat16()
    arguments = step(**sizes).atb(paged=True, mask=mask, seq_len=int32([3, 5])) | changes
    operator = getattr(ascend, f"_npu_{name}")
    assert_only_strict_mode_refuses(lambda: operator(**arguments), message, chip)


def test_an_unknown_chip_is_refused():
    with pytest.raises(ValueError, match="chip is 'B7'"), ascend.settings(chip="B7"):
        pass
